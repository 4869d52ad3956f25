"""A linear layer on its way from a file to a kernel: in floating point, in 8 bits or in 4.

Quantised weights may be on a GPU already. Their order of inputs, a bias and an adapter are still on the host.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, ClassVar, NamedTuple, Self

import torch

from vlplat.models.weights.files import WeightFiles
from vlplat.models.weights.low_rank import LowRank
from vlplat.placement.limits import INT8_GROUP
from vlplat.placement.sharding import split_groups
from vlplat.protocol.errors import launch_error

CPU = torch.device("cpu")


class _Regrouping(NamedTuple):
    """How the codes of some of a matrix's inputs become groups of their own."""

    kept: torch.Tensor  # those codes, in a row of the matrix
    places: torch.Tensor  # where each goes. The places between are padding.
    sources: torch.Tensor  # for each new group, the one whose scale it has
    size: int
    inputs: torch.Tensor  # that each place multiplies

    @classmethod
    def of(cls, wanted: torch.Tensor, order: torch.Tensor | None, width: int, group: int) -> Self:
        numbers = torch.full((width,), -1).index_copy_(0, wanted, torch.arange(len(wanted)))
        if order is not None:  # a short group's padding repeats its last input
            is_padding = (order == order.roll(1)) & (torch.arange(len(order)) % group > 0)
            numbers = numbers[order].masked_fill_(is_padding, -1)
        kept = (numbers >= 0).nonzero()[:, 0]
        groups, counts = (kept // group).unique_consecutive(return_counts=True)
        size, count = split_groups(counts.tolist())
        pieces = -(-counts // size)
        spare = pieces * size - counts
        places = torch.arange(len(kept)) + (spare.cumsum(0) - spare).repeat_interleave(counts)
        pieces[-1] += count - pieces.sum()
        inputs = kept.new_zeros(count * size).index_copy_(0, places, numbers[kept])
        return cls(kept, places, groups.repeat_interleave(pieces), size, inputs)


def is_in_order(numbers: torch.Tensor, count: int) -> bool:
    return torch.equal(numbers, torch.arange(count))


@dataclass(frozen=True)
class Int4Matrix:
    """weight = (code - zero) * scale. Here a code takes a byte; a kernel packs them in its own way."""

    codes: torch.Tensor  # [groups, group size, outputs]
    zeros: torch.Tensor  # [groups, outputs]
    scales: torch.Tensor  # [groups, outputs]
    inputs: torch.Tensor | None = None  # the input that each code multiplies, where they are not in order

    output_axis: ClassVar[int] = -1

    @property
    def outputs(self) -> int:
        return self.scales.shape[1]

    @property
    def by_output(self) -> dict[str, torch.Tensor]:
        return {"codes": self.codes, "zeros": self.zeros, "scales": self.scales}

    @property
    def layout(self) -> tuple[object, ...]:
        """Matrices with the same one can be joined along their outputs."""
        return type(self), self.codes.shape[:2], _key(self.inputs)

    @property
    def width(self) -> int:
        return (
            self.codes.shape[0] * self.codes.shape[1] if self.inputs is None else int(self.inputs.max()) + 1
        )

    def to(self, device: torch.device) -> Self:
        codes, zeros, scales = (part.to(device) for part in (self.codes, self.zeros, self.scales))
        inputs = None if self.inputs is None else self.inputs.to(device, torch.int32)
        return replace(self, codes=codes, zeros=zeros, scales=scales, inputs=inputs)

    def scales_with_zeros(self) -> torch.Tensor:
        """Each scale's float32 bits, but for the last four, which no 16-bit scale uses and its zero takes."""
        return self.scales.float().view(torch.int32) & ~15 | self.zeros

    def dense(self) -> torch.Tensor:
        weights = ((self.codes.float() - self.zeros[:, None]) * self.scales[:, None]).flatten(0, 1)
        if self.inputs is not None:
            in_order = weights.new_zeros(self.width, weights.shape[1])
            weights = in_order.index_add_(0, self.inputs, weights)
        return weights.T.contiguous()

    def of_inputs(self, wanted: torch.Tensor) -> Self:
        new = _Regrouping.of(wanted, self.inputs, self.width, self.codes.shape[1])
        zeros = self.zeros[new.sources]
        codes = zeros.repeat_interleave(new.size, 0)
        codes[new.places] = self.codes.flatten(0, 1)[new.kept]
        inputs = None if is_in_order(new.inputs, len(wanted)) else new.inputs
        return type(self)(codes.unflatten(0, (-1, new.size)), zeros, self.scales[new.sources], inputs)


@dataclass(frozen=True)
class ByteMatrix:
    """weight = (the code's value - zero) * scale. A row has those for each `group` codes, or part of it."""

    codes: torch.Tensor  # [outputs, inputs], as int8 whatever they mean: not every device has a type for FP8
    scales: torch.Tensor  # [outputs, groups], in float32
    group: int = INT8_GROUP
    zeros: torch.Tensor | None = None  # [outputs, groups], in int8
    inputs: torch.Tensor | None = None  # the input that each code multiplies, where they are not in order

    output_axis: ClassVar[int] = 0
    name: ClassVar[str]

    @property
    def outputs(self) -> int:
        return len(self.codes)

    @property
    def by_output(self) -> dict[str, torch.Tensor]:
        zeros = {} if self.zeros is None else {"zeros": self.zeros}
        return {"codes": self.codes, "scales": self.scales, **zeros}

    @property
    def layout(self) -> tuple[object, ...]:
        return type(self), self.codes.shape[1], self.group, self.zeros is None, _key(self.inputs)

    @property
    def width(self) -> int:
        return self.codes.shape[1] if self.inputs is None else int(self.inputs.max()) + 1

    def to(self, device: torch.device) -> Self:
        codes, scales = (part.contiguous().to(device) for part in (self.codes, self.scales))
        zeros = None if self.zeros is None else self.zeros.contiguous().to(device)
        inputs = None if self.inputs is None else self.inputs.to(device, torch.int32)
        return replace(self, codes=codes, scales=scales, zeros=zeros, inputs=inputs)

    def widened(self, outputs: slice | torch.Tensor = slice(None)) -> torch.Tensor:
        """In float32, and in the order of the codes."""
        weights, depth = self._values(self.codes[outputs]), self.codes.shape[1]
        if self.zeros is not None:
            weights -= self.zeros[outputs].repeat_interleave(self.group, 1)[:, :depth]
        return weights.mul_(self.scales[outputs].repeat_interleave(self.group, 1)[:, :depth])

    def dense(self, outputs: slice | torch.Tensor = slice(None)) -> torch.Tensor:
        weights = self.widened(outputs)
        if self.inputs is None:
            return weights
        return weights.new_zeros(len(weights), self.width).index_add_(1, self.inputs, weights)

    def of_inputs(self, wanted: torch.Tensor) -> Self:
        new = _Regrouping.of(wanted, self.inputs, self.width, self.group)
        scales, zeros = (
            self.scales[:, new.sources],
            None if self.zeros is None else self.zeros[:, new.sources],
        )
        if is_in_order(new.places, len(wanted)) and is_in_order(new.inputs[: len(wanted)], len(wanted)):
            codes, inputs = self.codes[:, new.kept], None  # its last group may be short
        else:
            padding = torch.zeros_like(scales, dtype=torch.int8) if zeros is None else zeros
            codes, inputs = padding.repeat_interleave(new.size, 1), new.inputs
            codes[:, new.places] = self.codes[:, new.kept]
        return replace(self, codes=codes, scales=scales, group=new.size, zeros=zeros, inputs=inputs)

    @staticmethod
    def _values(codes: torch.Tensor) -> torch.Tensor:
        return codes.float()


@dataclass(frozen=True)
class Int8Matrix(ByteMatrix):
    name = "int8"


@dataclass(frozen=True)
class Fp8Matrix(ByteMatrix):
    """Its codes are the bits of float8_e4m3fn, and never its NaN. It has no zeros."""

    name = "fp8"

    @staticmethod
    def _values(codes: torch.Tensor) -> torch.Tensor:
        """Moved into a float16, whose exponent has one more bit and a bias that is 8 more."""
        return (codes.short() << 7 & ~0x4000).view(torch.float16).float().mul_(256)


Quantised = Int4Matrix | ByteMatrix
Weight = torch.Tensor | Quantised


def _key(inputs: torch.Tensor | None) -> bytes | None:
    return None if inputs is None else inputs.numpy().tobytes()


def _with_outputs(matrix: Quantised, tensors: dict[str, Any]) -> Quantised:
    return replace(matrix, **tensors)


@dataclass(frozen=True)
class Projection:
    weight: Weight
    bias: torch.Tensor | None = None
    low_rank: LowRank | None = None  # only beside a quantised weight; `fuse` takes none
    is_partial: bool = False  # it has a rank's share of the inputs, so the ranks' products must be added
    is_spared: bool = False  # by --quantize
    name: str = ""  # within its layer, where it is a stored matrix or some of one's rows

    @property
    def outputs(self) -> int:
        return len(self.weight) if isinstance(self.weight, torch.Tensor) else self.weight.outputs

    def dense(self) -> torch.Tensor:
        """On the host, since the plan leaves a GPU no room for it."""
        weight = self.weight if isinstance(self.weight, torch.Tensor) else self.weight.to(CPU).dense()
        return self.low_rank.merged(weight) if self.low_rank else weight

    def select(self, outputs: torch.Tensor) -> Projection:
        weight, bias = self.weight, None if self.bias is None else self.bias[outputs]
        if isinstance(weight, torch.Tensor):
            return Projection(weight[outputs], bias, name=self.name)
        places = outputs.to(weight.codes.device)
        parts = {name: own.index_select(weight.output_axis, places) for name, own in weight.by_output.items()}
        return Projection(_with_outputs(weight, parts), bias, self.low_rank and self.low_rank.select(outputs))


def fuse(parts: Sequence[Projection]) -> Sequence[Projection]:
    """The same outputs in fewer projections: neighbours that are stored alike become one."""
    alike = groupby(
        parts, lambda own: own.is_spared if isinstance(own.weight, torch.Tensor) else own.weight.layout
    )
    return [_join(list(neighbours)) for _, neighbours in alike]


def _join(parts: Sequence[Projection]) -> Projection:
    if len(parts) == 1:
        return parts[0]
    bias = None
    if any(part.bias is not None for part in parts):
        bias = torch.cat([torch.zeros(part.outputs) if part.bias is None else part.bias for part in parts])
    packed = [part.weight for part in parts if not isinstance(part.weight, torch.Tensor)]
    if not packed:
        weight = torch.cat([part.weight for part in parts if torch.is_tensor(part.weight)])
        return Projection(weight, bias, is_spared=parts[0].is_spared)
    first = packed[0]
    joined = {
        name: torch.cat([own.by_output[name] for own in packed], first.output_axis)
        for name in first.by_output
    }
    return Projection(_with_outputs(first, joined), bias)


def read_float(files: WeightFiles, name: str, *runs: range) -> torch.Tensor:
    """`runs` cut its first axes."""
    tensor = files.read(name, tuple(slice(run.start, run.stop) for run in runs))
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise launch_error(
            f"The weight {name} is stored as {tensor.dtype}, by a quantisation that config.json does not "
            "name. Launch an unquantised checkpoint, or one in FP8, AWQ, GPTQ, W8A8 or W4A16."
        )
    return tensor
