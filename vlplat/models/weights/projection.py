"""A linear layer on its way from a file to a kernel: in floating point, or in 4 bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from vlplat.models.weights.files import WeightFiles
from vlplat.models.weights.quantization import Scheme
from vlplat.placement.limits import INT8_GROUP
from vlplat.protocol.errors import launch_error

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in an int32 each of eight outputs lies


@dataclass(frozen=True)
class Int4Matrix:
    """weight = (code - zero) * scale. Here a code takes a byte; a kernel packs them in its own way."""

    codes: torch.Tensor  # [groups, group size, outputs]
    zeros: torch.Tensor  # [groups, outputs]
    scales: torch.Tensor  # [groups, outputs]
    inputs: torch.Tensor | None = None  # the input that each code multiplies, where they are not in order

    @property
    def width(self) -> int:
        return (
            self.codes.shape[0] * self.codes.shape[1] if self.inputs is None else int(self.inputs.max()) + 1
        )

    def dense(self) -> torch.Tensor:
        weights = ((self.codes.float() - self.zeros[:, None]) * self.scales[:, None]).flatten(0, 1)
        if self.inputs is not None:
            in_order = weights.new_zeros(self.width, weights.shape[1])
            weights = in_order.index_add_(0, self.inputs, weights)
        return weights.T.contiguous()


@dataclass(frozen=True)
class Int8Matrix:
    """weight = code * scale, with a scale for each INT8_GROUP inputs."""

    codes: torch.Tensor  # [outputs, inputs]
    scales: torch.Tensor  # [outputs, groups]
    rounds_inputs: bool = False  # its codes have 7 bits, for a kernel that multiplies integers

    def dense(self, outputs: slice = slice(None)) -> torch.Tensor:
        scales = self.scales[outputs].repeat_interleave(INT8_GROUP, 1)
        return scales[:, : self.codes.shape[1]].mul_(self.codes[outputs])


Weight = torch.Tensor | Int4Matrix | Int8Matrix


@dataclass(frozen=True)
class Projection:
    weight: torch.Tensor | Int4Matrix
    bias: torch.Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.weight.scales.shape[1] if isinstance(self.weight, Int4Matrix) else len(self.weight)

    def select(self, outputs: torch.Tensor) -> Projection:
        weight, bias = self.weight, None if self.bias is None else self.bias[outputs]
        if not isinstance(weight, Int4Matrix):
            return Projection(weight[outputs], bias)
        codes, zeros, scales = (part[..., outputs] for part in (weight.codes, weight.zeros, weight.scales))
        return Projection(Int4Matrix(codes, zeros, scales, weight.inputs), bias)


def fuse(parts: Sequence[Projection]) -> Sequence[Projection]:
    """One projection with the outputs of all; or the same parts, where they are not stored alike."""
    if len(parts) == 1:
        return parts
    bias = None
    if any(part.bias is not None for part in parts):
        bias = torch.cat([torch.zeros(part.outputs) if part.bias is None else part.bias for part in parts])
    packed = [part.weight for part in parts if isinstance(part.weight, Int4Matrix)]
    if not packed:
        return [Projection(torch.cat([part.weight for part in parts if torch.is_tensor(part.weight)]), bias)]
    if len(packed) < len(parts) or len({_grouping(matrix) for matrix in packed}) > 1:
        return parts
    columns = zip(*((matrix.codes, matrix.zeros, matrix.scales) for matrix in packed), strict=True)
    codes, zeros, scales = (torch.cat(tensors, -1) for tensors in columns)
    return [Projection(Int4Matrix(codes, zeros, scales, packed[0].inputs), bias)]


def _grouping(matrix: Int4Matrix) -> tuple[object, ...]:
    return matrix.codes.shape[:2], matrix.inputs is not None and matrix.inputs.numpy().tobytes()


def read_projection(files: WeightFiles, name: str, scheme: Scheme | None) -> Projection:
    bias = files.read(f"{name}.bias") if f"{name}.bias" in files.shapes else None
    if scheme and f"{name}.qweight" in files.shapes:
        return Projection(read_int4(files, name, scheme), bias)
    return Projection(read_float(files, f"{name}.weight"), bias)


def read_float(files: WeightFiles, name: str) -> torch.Tensor:
    tensor = files.read(name)
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise launch_error(
            f"The weight {name} is stored as {tensor.dtype}, by a quantisation that config.json does not "
            "name. Launch an unquantised checkpoint, or one in 4-bit AWQ or GPTQ."
        )
    return tensor


def read_int4(files: WeightFiles, name: str, scheme: Scheme) -> Int4Matrix:
    codes, zeros = (_nibbles(files.read(f"{name}.{part}")) for part in ("qweight", "qzeros"))
    if scheme.method == "awq":
        codes, zeros = (nibbles[..., _AWQ_NIBBLES].flatten(1) for nibbles in (codes, zeros))
    else:
        codes, zeros = codes.transpose(1, 2).flatten(0, 1), zeros.flatten(1)
        if scheme.layout == "gptq":  # the first version stores each zero less one
            zeros = (zeros + 1) & 15
    scales = files.read(f"{name}.scales")

    size = len(codes) // len(scales)
    in_order = torch.arange(len(codes)) // (size if size * len(scales) == len(codes) else scheme.group_size)
    group_of = files.read(f"{name}.g_idx").long() if f"{name}.g_idx" in files.shapes else in_order
    if group_of.min() < 0 or group_of.max() >= len(scales):
        raise launch_error(f"{name} names a group that it has no scale for. Fetch the checkpoint again.")
    if size * len(scales) == len(codes) and torch.equal(group_of, in_order):
        return Int4Matrix(codes.unflatten(0, (-1, size)), zeros, scales)

    # Act-order scatters a group's inputs, and the last group can be short: gather each, padded with zeros.
    counts = group_of.bincount(minlength=len(scales))[:, None]
    slots = torch.arange(int(counts.max()))
    places = (counts.cumsum(0) - counts + slots).clamp_(max=len(codes) - 1)
    inputs = group_of.argsort(stable=True)[places]
    grouped = torch.where((slots < counts)[..., None], codes[inputs], zeros[:, None])
    return Int4Matrix(grouped, zeros, scales, inputs.flatten())


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """A new last axis with each int32's eight nibbles, the lowest first."""
    octets = words.contiguous().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], -1).view(*words.shape, 8)
