"""Compiles the kernels, once for each kind of processor. The installer runs it, with no package of ours."""

import hashlib
import os
import platform
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
_SOURCES = FOLDER / "csrc"
_FLAGS = "-O3 -std=c++17 -shared -fPIC -fopenmp -ffp-contract=fast -fno-math-errno -fvisibility=hidden -s"
_AVX2 = "-mavx2 -mfma -mf16c"
_AVX512 = f"{_AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512"
_VNNI = f"{_AVX512} -mavx512vnni"
_X86 = {
    "avx2": _AVX2,
    "avx2-vnni": f"{_AVX2} -mavxvnni",
    "avx512": _AVX512,
    "avx512-vnni": _VNNI,
    "avx512-bf16": f"{_VNNI} -mavx512bf16",
}
_ARM = {"arm-dot": "-march=armv8.2-a+dotprod", "arm-bf16": "-march=armv8.2-a+dotprod+bf16"}
# From the slowest to the fastest. processor.h knows their names.
VARIANTS = {"portable": ""} | {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM}.get(
    platform.machine().lower(), {}
)


class BuildError(Exception):
    pass


def library_path(variant: str) -> Path:
    """Named for its sources, so that a build of other ones is never loaded."""
    sources = sorted(_SOURCES.iterdir())
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    return FOLDER / f"kernels-{variant}-{digest}.so"


def build() -> list[Path]:
    """All the variants whose instructions the compiler knows, since an image may run on another machine."""
    for stale in set(FOLDER.glob("kernels-*.so")) - set(map(library_path, VARIANTS)):
        stale.unlink()
    wanted = {library_path(variant): flags for variant, flags in VARIANTS.items() if _takes(variant, flags)}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_compile, wanted, wanted.values()))
    return list(wanted)


def _takes(variant: str, flags: str) -> bool:
    if flags and not library_path(variant).exists():
        try:
            _run_compiler(*flags.split(), "-fsyntax-only", "-x", "c++", os.devnull)
        except BuildError:
            return False  # a launch on a processor that has them says so
    return True


def _compile(target: Path, flags: str) -> None:
    if not target.exists():
        partial = target.with_suffix(f".{os.getpid()}")
        _run_compiler(*_FLAGS.split(), *flags.split(), "-o", str(partial), str(_SOURCES / "kernels.cpp"))
        partial.replace(target)


def _run_compiler(*arguments: str) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    try:
        subprocess.run([*compiler, *arguments], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(
            "The CPU kernels need a C++17 compiler with OpenMP, such as g++. Install one, or name it in CXX. "
            f"{compiler[0]} gave: {getattr(error, 'stderr', error)}"
        ) from error


if __name__ == "__main__":
    try:
        print(*build(), sep="\n")
    except BuildError as failure:
        raise SystemExit(str(failure)) from None
