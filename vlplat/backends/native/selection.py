"""Which kernels a device gets."""

import torch

from vlplat.backends.native.cpu.kernels import cpu_kernels
from vlplat.backends.native.cuda.kernels import CudaKernels
from vlplat.backends.native.kernels import Kernels
from vlplat.models.sites import Site
from vlplat.protocol.models import Quantize


def choose_kernels(site: Site, quantize: Quantize | None = None) -> Kernels:
    if site.device.type == "cpu" and site.dtype == torch.float32:
        return cpu_kernels(site, quantize)
    return (CudaKernels if site.device.type == "cuda" else Kernels)(site, quantize)
