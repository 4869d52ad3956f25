"""Compiles the CPU kernels into the package. Without them it still installs, and runs on plain torch."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        script = runpy.run_path(str(Path(self.root, "vlplat/backends/native/cpu/build.py")))
        try:
            built = script["build"]()
        except script["BuildError"] as error:
            self.app.display_warning(f"{error}\nvlplat is installed without them.")
            return
        build_data["artifacts"] += [path.relative_to(self.root).as_posix() for path in built]
        # They are loaded through ctypes, so they suit any Python.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}
