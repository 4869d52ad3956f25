"""What Triton needs of a machine. It builds a small C extension before its first launch."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path


def missing_build_tools() -> str | None:
    """Looked for where Triton looks."""
    if sys.platform == "win32":  # its port to Windows brings a compiler
        return None
    faults = []
    if named := os.environ.get("CC"):
        if not shutil.which(named):
            faults.append(f"{named!r}, which CC names: mend or unset the variable")
    elif not (shutil.which("gcc") or shutil.which("clang")):
        faults.append("C compiler: install one, as with `apt install gcc`")
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file():
        package = f"python{sysconfig.get_python_version()}-dev"
        faults.append(f"Python.h: install Python's headers, as with `apt install {package}`")
    return f"Triton finds no {'; and no '.join(faults)}" if faults else None
