"""Trying torch on each device, as a launch would."""

from collections.abc import Sequence
from typing import Any

import torch
import torchvision
import transformers.processing_utils  # noqa: F401 (every launch needs it to import)

from vlplat.backends.devices import hardware
from vlplat.backends.devices.audit import check_copies
from vlplat.backends.native.cuda.kernels import CudaKernels
from vlplat.backends.native.cuda.linear import LEAST_CAPABILITY
from vlplat.backends.native.layers.kernels import Kernels
from vlplat.backends.native.selection import choose_kernels
from vlplat.models.loader.device_spec import DeviceSpec
from vlplat.models.specs import AttentionSpec, RopeSpec
from vlplat.models.weights.projection import Int4Matrix
from vlplat.placement.compatibility import gpu_faults
from vlplat.placement.layout import usual_dtype
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.placement import HOST, Device


def probe_devices(devices: Sequence[Device], driver_cuda: int | None) -> dict[str, Any]:
    torchvision.ops.nms(torch.zeros(1, 4), torch.zeros(1), 0.5)  # it fails beside a torch of another build
    faults = gpu_faults(devices, driver_cuda, hardware.cuda_build())
    kernels, problems, working = {}, list(dict.fromkeys(faults.values())), []
    for name, dtype in ((d.name, usual_dtype([d])) for d in devices if d.name not in faults):
        device_spec = DeviceSpec(torch.device(name), getattr(torch, dtype), exact=name != HOST)
        try:
            chosen = _try_kernels(device_spec)
        except (RuntimeError, AssertionError, VlplatError) as error:
            cause = "".join(str(error).splitlines()[:1])
            problems.append(
                f"torch cannot use {name} ({cause}). Install a build that suits it and its driver."
            )
            continue
        kernels[name] = f"{chosen} ({dtype})"
        problems += [f"On {name}: {notice}" for notice in chosen.notices]
        working.append(device_spec.device)
    try:
        check_copies(working)
    except VlplatError as error:
        problems.append(error.message)
    if torch.cuda.device_count() and not any(device.uuid for device in devices):
        problems.append("torch sees a GPU that NVIDIA's NVML does not report, so vlplat cannot plan for it.")
    build = {"cuda": torch.version.cuda, "cpu": torch.backends.cpu.get_cpu_capability()}
    return {"build": build | {"threads": torch.get_num_threads()}, "kernels": kernels, "problems": problems}


def _try_kernels(device_spec: DeviceSpec) -> Kernels:
    kernels, ones = choose_kernels(device_spec), torch.ones(16, 128)
    codes = torch.ones(1, 128, 16, dtype=torch.uint8)
    for weight in (ones, Int4Matrix(codes, codes[:, 0] * 0, torch.ones(1, 16))):
        if kernels.linear(weight)(device_spec.take(ones)).ne(128).any():
            raise RuntimeError("a multiplication gave a wrong result")
    device = device_spec.device
    if isinstance(kernels, CudaKernels) and torch.cuda.get_device_capability(device) >= LEAST_CAPABILITY:
        kernels.has_triton(AttentionSpec(4, 2, 64, RopeSpec(torch.zeros(0), [])))
    return kernels
