"""Quantising a matrix as it is loaded: each weight goes to the nearest step of its group."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.nn.functional import pad

from vlplat.models.weights.formats.codes import Coding, whole_parts
from vlplat.models.weights.projection import Int4Matrix, Int8Matrix, Quantised
from vlplat.placement.limits import INT4_GROUP, INT8_GROUP, ROUNDED_WEIGHTS
from vlplat.placement.sharding import Cut
from vlplat.protocol.models import Quantize

GROUPS = {"int8": INT8_GROUP, "int4": INT4_GROUP}

_HOST_SLICE_WEIGHTS = 2**18  # that are in float32 at once: what a core's cache holds
_INT4_SPANS = (1.0, 0.92, 0.84)  # of a group's range. Clipping its ends often serves the rest better.


def round_to(quantize: Quantize, weight: torch.Tensor, device: torch.device) -> Quantised:
    """The weights go to the device a slice at a time, and are rounded there."""
    return round_to_int8(weight, device=device) if quantize == "int8" else round_to_int4(weight, device)


def split_bytes(outputs: int, inputs: range) -> int:
    """The most that those inputs of a rounded matrix take beyond their share, for groups that are split."""

    def beyond(bits: int, group: int) -> int:
        held = Coding(bits, group, 0, False, False).held_bytes((outputs, 0), Cut(inputs=inputs))
        return held - int(outputs * len(inputs) * (bits / 8 + 4 / group))

    return max(beyond(8, INT8_GROUP), beyond(4, INT4_GROUP))


def round_to_int8(weight: torch.Tensor, device: torch.device | None = None, bits: int = 8) -> Int8Matrix:
    """Each scale is a bfloat16, rounded up, so that a kernel can use the rest of its word."""
    (outputs, width), most = weight.shape, 2 ** (bits - 1) - 1
    codes = weight.new_empty(outputs, width, dtype=torch.int8, device=device)
    scales = codes.new_empty(outputs, whole_parts(width, INT8_GROUP), dtype=torch.float32)
    for rows, groups in _in_groups(weight, INT8_GROUP, codes.device):
        step = _step(groups.abs().amax(-1, True), most)
        scale = (step.view(torch.int32) + 0xFFFF & ~0xFFFF).view(torch.float32)
        codes[rows], scales[rows] = (groups / scale).round_().flatten(1)[:, :width], scale[..., 0]
    return Int8Matrix(codes, scales)


def round_to_int4(
    weight: torch.Tensor,
    device: torch.device | None = None,
    importance: torch.Tensor | None = None,
    spans: Sequence[float] = _INT4_SPANS,
) -> Int4Matrix:
    """`importance` weighs each input's errors, and the padding's, in the choice of a group's span."""
    outputs, width = weight.shape
    zeros = weight.new_empty(outputs, whole_parts(width, INT4_GROUP), dtype=torch.uint8, device=device)
    codes, scales = zeros.new_empty(*zeros.shape, INT4_GROUP), torch.empty_like(zeros, dtype=torch.bfloat16)
    for rows, groups in _in_groups(weight, INT4_GROUP, codes.device):
        codes[rows], zeros[rows], scales[rows] = _int4_groups(groups, importance, spans)
    return Int4Matrix(codes.permute(1, 2, 0), zeros.T, scales.T, _padded_inputs(width))


def pack_int4(name: str, matrix: Int4Matrix) -> dict[str, torch.Tensor]:
    """A rounded matrix as tensors on the host, with two codes in a byte."""
    low, high = matrix.codes.chunk(2, 1)
    parts = matrix.by_output | {"codes": low | high << 4}
    return {f"{name}.{part}": tensor.contiguous().cpu() for part, tensor in parts.items()}


def unpack_int4(
    name: str, packed: Mapping[str, torch.Tensor], width: int, device: torch.device
) -> Int4Matrix:
    pairs, zeros, scales = (packed[f"{name}.{part}"].to(device) for part in ("codes", "zeros", "scales"))
    return Int4Matrix(torch.cat([pairs & 15, pairs >> 4], 1), zeros, scales, _padded_inputs(width))


def _padded_inputs(width: int) -> torch.Tensor | None:
    return torch.arange(width + -width % INT4_GROUP).clamp_(max=width - 1) if width % INT4_GROUP else None


def _in_groups(weight: torch.Tensor, size: int, device: torch.device) -> Iterator[tuple[slice, torch.Tensor]]:
    outputs, width = weight.shape
    count = max(1, (_HOST_SLICE_WEIGHTS if device.type == "cpu" else ROUNDED_WEIGHTS) // width)
    for first in range(0, outputs, count):
        rows = slice(first, first + count)
        yield rows, pad(weight[rows].to(device).float(), (0, -width % size)).unflatten(1, (-1, size))


def _step(span: torch.Tensor, steps: int) -> torch.Tensor:
    """CUDA would multiply by a plain number's reciprocal, and so break ties otherwise than the host."""
    return (span / span.new_full((), steps)).clamp_(min=1e-30)


def _int4_groups(
    groups: torch.Tensor, importance: torch.Tensor | None, spans: Sequence[float]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    least, most = groups.amin(-1, True).clamp_(max=0), groups.amax(-1, True).clamp_(min=0)
    whole = _step(most - least, 15)
    zeros = (-least / whole).round_()

    def codes_at(scales: torch.Tensor) -> torch.Tensor:
        return (groups / scales).round_().add_(zeros).clamp_(0, 15)

    def error_at(scales: torch.Tensor) -> torch.Tensor:
        squares = codes_at(scales).sub_(zeros).mul_(scales).sub_(groups).square_()
        return (squares if importance is None else squares.mul_(importance.view(-1, INT4_GROUP))).sum(
            -1, True
        )

    tried = torch.stack([(whole * span).bfloat16().float() for span in spans])
    scales = tried.gather(0, torch.stack(list(map(error_at, tried))).min(0, True).indices)[0]
    return codes_at(scales).byte(), zeros[..., 0].byte(), scales[..., 0].bfloat16()
