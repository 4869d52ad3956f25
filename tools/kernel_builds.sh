#!/usr/bin/env bash
# Runs the CPU kernels' property tests on builds that this machine would not otherwise run.
#
#   tools/kernel_builds.sh sanitized   # under AddressSanitizer and UBSan
#   tools/kernel_builds.sh x86         # AVX-512, VNNI and bf16, with SIMDe 0.8 (in SIMDE) for the instructions
#   tools/kernel_builds.sh arm         # under qemu-user, with ARM_PYTHON, an aarch64 Python that has vlplat's
#                                      # dependencies and pytest, and with aarch64-linux-gnu-g++
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
kind=${1:?give sanitized, x86 or arm}
shift
python=("${PYTHON:-$root/.venv/bin/python}")
copy=$(mktemp -d)
trap 'rm -r "$copy"' EXIT
cp -r "$root/vlplat" "$root/tests/backends/native/cpu/test_cpu_kernels.py" "$copy"
cd "$copy"
kernels=vlplat/backends/native/cpu
rm -f $kernels/*.so

# Its argument is Python that may change `variants`, which has each one's flags.
build() {
    "${python[@]}" - <<EOF
import runpy
script = runpy.run_path("$kernels/build.py")
variants = script["VARIANTS"]
$1
script["build"]()
EOF
}

case $kind in
sanitized)
    # Weights that lay side by side would hide a read past one's end.
    sed -i 's/^_KERNEL_HAS_THEM = .*/_KERNEL_HAS_THEM = False/' $kernels/huge_pages.py
    runnable=$(cd "$root" && "${python[@]}" -c "from vlplat.backends.native.cpu import library as l
print(l.best_library().runnable_variants)")
    CXX="c++ -fsanitize=address,undefined -fno-sanitize-recover=all" build \
        "for name in set(variants) - set($runnable): del variants[name]
for name in variants: variants[name] += ' -O1'"
    export LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
    export ASAN_OPTIONS=detect_leaks=0  # Python's own
    ;;
x86)
    CXX="c++ -Wno-psabi -I${SIMDE:-/usr/include} -include $root/tools/emulated_x86.h" build \
        "for name, flags in variants.items():
    emulated = [flag[2:].upper() for flag in flags.split() if flag.startswith(('-mavx5', '-mavxv'))]
    variants[name] = ' '.join(['-O1 -mavx2 -mfma -mf16c', *(f'-DEMULATED_{own}' for own in emulated)])"
    set -- -k "avx512 or vnni" "$@"
    ;;
arm)
    CXX=aarch64-linux-gnu-g++ build "variants.clear(); variants.update({'portable': ''} | script['_ARM'])"
    python=(qemu-aarch64 -cpu max,sve=off -L /usr/aarch64-linux-gnu "${ARM_PYTHON:?name an aarch64 Python}")
    ;;
*)
    echo "give sanitized, x86 or arm" >&2
    exit 2
    ;;
esac
"${python[@]}" -m pytest -p no:cacheprovider --capture=no test_cpu_kernels.py "$@"
