"""Trying torch on each device, as a launch would."""

from collections.abc import Mapping
from typing import Any

import torch
import torchvision
import transformers.processing_utils  # noqa: F401 (every launch needs it to import)

from vlplat.backends.audit import check_copies
from vlplat.backends.native.kernels import Kernels
from vlplat.backends.native.selection import choose_kernels
from vlplat.models.sites import Site
from vlplat.models.weights.projection import Int4Matrix
from vlplat.protocol.errors import VlplatError


def probe_devices(dtypes: Mapping[str, str]) -> dict[str, Any]:
    """`dtypes` has each device's name, with the dtype that a launch would take there."""
    torchvision.ops.nms(torch.zeros(1, 4), torch.zeros(1), 0.5)  # it fails beside a torch of another build
    kernels, problems, working = {}, [], []
    for name, dtype in dtypes.items():
        site = Site(torch.device(name), getattr(torch, dtype))
        try:
            chosen = _try_kernels(site)
        except (RuntimeError, AssertionError) as error:
            cause = "".join(str(error).splitlines()[:1])
            problems.append(
                f"torch cannot use {name} ({cause}). Install a build that suits it and its driver."
            )
            continue
        kernels[name] = f"{chosen} ({dtype})"
        problems += [f"On {name}: {notice}" for notice in chosen.notices]
        working.append(site.device)
    try:
        check_copies(working)
    except VlplatError as error:
        problems.append(error.message)
    if torch.cuda.device_count() and not any(name.startswith("cuda") for name in dtypes):
        problems.append("torch sees a card that NVIDIA's NVML does not report, so vlplat cannot plan for it.")
    build = {"cuda": torch.version.cuda, "cpu": torch.backends.cpu.get_cpu_capability()}
    return {"build": build | {"threads": torch.get_num_threads()}, "kernels": kernels, "problems": problems}


def _try_kernels(site: Site) -> Kernels:
    kernels, ones = choose_kernels(site), torch.ones(16, 128)
    codes = torch.ones(1, 128, 16, dtype=torch.uint8)
    for weight in (ones, Int4Matrix(codes, codes[:, 0] * 0, torch.ones(1, 16))):
        if kernels.linear(weight)(site.take(ones)).ne(128).any():
            raise RuntimeError("a multiplication gave a wrong result")
    return kernels
