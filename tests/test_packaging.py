import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def test_wheel_holds_the_whole_package_and_works_outside_the_checkout(tmp_path):
    def python(*arguments, **options):
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True, **options)

    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    [wheel], target = tmp_path.glob("*.whl"), tmp_path / "installed"
    python("-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", target, wheel)

    def files(root):
        paths = (root / "vlplat").rglob("*.*")
        return {path.relative_to(root) for path in paths if "__pycache__" not in path.parts}

    assert files(target) == files(ROOT)
    environment = os.environ | {"PYTHONPATH": str(target)}
    assert python("-c", "import vlplat; print(vlplat.__file__)", env=environment).startswith(str(target))
    assert "Qwen/Qwen3-VL-2B-Instruct" in python(target / "bin" / "vlplat", "models", env=environment)
