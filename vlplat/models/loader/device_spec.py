"""A plan's device map in torch's terms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from vlplat.protocol.placement import EMBEDDINGS, HEAD, VISION, Plan


@dataclass(frozen=True)
class DeviceSpec:
    device: torch.device
    dtype: torch.dtype
    exact: bool = True  # if not, kernels may round to less than `dtype`: on a CPU, under --dtype auto

    @property
    def kv_dtype(self) -> torch.dtype:
        return self.dtype if self.exact else torch.float16

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)


@dataclass(frozen=True)
class DeviceSpecs:
    vision: DeviceSpec
    embeddings: DeviceSpec
    layers: Sequence[DeviceSpec]
    head: DeviceSpec

    @classmethod
    def of(cls, plan: Plan, rank: int = 0) -> Self:
        """Under tensor parallelism, a rank has its part of every module on its own device."""
        device_specs = {
            use.name: DeviceSpec(torch.device(use.name), getattr(torch, use.dtype), use.exact)
            for use in plan.devices
        }
        placed = {
            module: device_specs[plan.ranks[rank] if plan.ranks else device]
            for module, device in plan.device_map.items()
        }
        vision, embeddings, head = (placed.pop(module) for module in (VISION, EMBEDDINGS, HEAD))
        if plan.vision_dtype:
            vision = replace(vision, dtype=getattr(torch, plan.vision_dtype))
        return cls(vision, embeddings, list(placed.values()), head)

    @property
    def distinct(self) -> list[DeviceSpec]:
        return list(dict.fromkeys([self.vision, self.embeddings, *self.layers, self.head]))

    @property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys(device_spec.device for device_spec in self.distinct))
