"""Whether the installed torch can use a GPU, and which one could."""

import platform
import re
import sys
from collections.abc import Sequence

from vlplat.placement.footprint import CudaBuild
from vlplat.protocol.placement import Device

_LEAST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
# The last torch whose usual build for Linux is for CUDA 12, and the oldest GPUs that it has code for.
_CUDA_12_TORCH, _CUDA_12_CAPABILITY = '"torch==2.10.*" "torchvision==0.25.*"', (7, 0)
_OLDEST_CAPABILITY = (5, 0)  # of torch's builds for CUDA 12.6
_NEWEST_FOR_CUDA_12_6 = (9, 0)


def gpu_faults(devices: Sequence[Device], driver_cuda: int | None, build: CudaBuild | None) -> dict[str, str]:
    """For each NVIDIA GPU that torch cannot use: why, and the remedy.

    `driver_cuda` is the newest major version of CUDA that the driver runs. Minor versions do not matter.
    """
    faults = {}
    for device in devices:
        if device.capability and (fault := _fault(device, device.capability, driver_cuda, build)):
            faults[device.name] = fault
    return faults


def _fault(
    device: Device, capability: tuple[int, int], driver_cuda: int | None, build: CudaBuild | None
) -> str | None:
    if build is None:
        return f"This torch is built without CUDA. Install one that has it: {_install_backend('auto')}"
    needed = int(build.version.partition(".")[0])
    if driver_cuda is not None and driver_cuda < needed:
        driver = f"driver {_LEAST_DRIVERS[needed]} or later" if needed in _LEAST_DRIVERS else "a newer driver"
        cause = f"torch is built for CUDA {build.version}, and NVIDIA's driver here runs CUDA {driver_cuda}."
        if driver_cuda < min(_LEAST_DRIVERS):
            return f"{cause} Install {driver}."
        return f"{cause} Install {driver}, or a torch for this one: {_install_cuda_12(capability)}"
    built = [_parse(name) for name in build.architectures]
    if not built or any(_runs(capability, *code) for code in built):
        return None
    cause = (
        f"{device.name} ({device.label}) has compute capability {capability[0]}.{capability[1]}, and this "
        f"torch has code for {' '.join(build.architectures)} alone."
    )
    if capability < _OLDEST_CAPABILITY:
        return f"{cause} No torch that vlplat runs on supports it."
    is_old = capability < min(version for _, version, _ in built)
    command = _install_cuda_12(capability) if is_old else _install_backend("auto")
    return f"{cause} Install one that supports it: {command}"


def _parse(architecture: str) -> tuple[str, tuple[int, int], str]:
    """`sm_90a` is of the kind `sm`, for 9.0, with the suffix `a`."""
    kind, number, suffix = re.split(r"_(\d+)", architecture)
    return kind, divmod(int(number), 10), suffix


def _runs(capability: tuple[int, int], kind: str, version: tuple[int, int], suffix: str) -> bool:
    """Machine code runs on later GPUs of its major version, and plain PTX on all later ones."""
    if suffix == "a":
        return capability == version
    return capability >= version and (capability[0] == version[0] or (kind == "compute" and not suffix))


def _install_cuda_12(capability: tuple[int, int]) -> str:
    if sys.platform == "linux" and platform.machine() == "x86_64" and capability >= _CUDA_12_CAPABILITY:
        return f"`{sys.executable} -m pip install {_CUDA_12_TORCH}`."
    return _install_backend("cu126" if capability <= _NEWEST_FOR_CUDA_12_6 else "cu128")


def _install_backend(backend: str) -> str:
    """uv comes with vlplat, and knows where each of torch's builds is kept."""
    again = "--reinstall-package torch --reinstall-package torchvision"
    return f"`{sys.executable} -m uv pip install --torch-backend {backend} {again} torch torchvision`."
