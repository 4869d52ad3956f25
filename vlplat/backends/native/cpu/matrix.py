"""A linear layer, packed into the panels that formats.h and dots.h read."""

from ctypes import addressof, byref
from enum import IntEnum

import torch
from torch.nn.functional import pad

from vlplat.backends.native.cpu.huge_pages import HugePages
from vlplat.backends.native.cpu.library import Dot, Library, MatrixFields, address
from vlplat.models.weights.projection import ByteMatrix, Fp8Matrix, Int4Matrix, Int8Matrix, Weight
from vlplat.placement.limits import INT8_GROUP

_FINISHES = {None: 0, "tanh": 2, "none": 3}  # by torch's names for the two GELUs
_CHECKED_ROWS = 1024  # at once
_SLICE_WEIGHTS = 2**18  # that are in float32 at once: what a core's cache holds
_INT16_MOST, _INT4_BLOCK, _WHOLE_ROW = 2047, 32, 2**40  # the first two as in formats.h and chunks.h
_pages = HugePages()


class Format(IntEnum):
    FLOAT32, BFLOAT16, FLOAT16, INT16, INT8, INT8_WITH_ZEROS, INT8_QUADS, INT4, FP8 = range(9)


class Rounding(IntEnum):
    """The fewest bits that a matrix's inputs may be rounded to. Beside 4-bit weights, either means 8."""

    NONE, SHORTS, BYTES = 32, 16, 8


class PackedMatrix:
    """A function from float32 rows to float32 rows. Without `rounding`, nothing of the weights is lost."""

    def __init__(
        self,
        library: Library,
        weight: Weight,
        bias: torch.Tensor | None,
        gelu: str | None = None,
        rounding: Rounding = Rounding.NONE,
    ) -> None:
        self._library, self._panel, self._finish = library, library.panel, _FINISHES[gelu]
        self._scales: torch.Tensor | None = None
        self._order: torch.Tensor | None = None
        rounds = rounding != Rounding.NONE
        if isinstance(weight, torch.Tensor):
            self.outputs, self.inputs = weight.shape
            self.format, self._group = self._pack_floats(weight, rounds)
            rounds &= self.format != Format.BFLOAT16 or Dot.BFLOAT16 in library.dots
        else:
            self.outputs, self.inputs = weight.outputs, weight.width
            if isinstance(weight, Int4Matrix):
                self.format, self._group = Format.INT4, self._pack_int4(weight)
                rounds &= self._group % _INT4_BLOCK == 0
            elif rounding == Rounding.BYTES and _suits_byte_dot(weight, library.dots):
                self.format, self._group = self._pack_quads(weight), INT8_GROUP
            else:
                self.format, self._group = self._pack_bytes(weight)
        self._bias = None if bias is None else pad(bias.float(), (0, self._panel))
        depth = self.inputs + -self.inputs % 4 if self._order is None else len(self._order)
        tensors = (address(part, None) for part in (self._weights, self._scales, self._bias, self._order))
        amx = addressof(library.amx) if library.amx and rounds and self.format == Format.BFLOAT16 else None
        self.fields = MatrixFields(*tensors, amx, self.format, rounds, self.outputs, depth, self._group)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[-1] != self.inputs:
            raise ValueError(f"a layer of {self.inputs} inputs was given {x.shape[-1]}")
        x, y = x.contiguous(), x.new_empty(*x.shape[:-1], self.outputs)
        if rows := x.numel() // self.inputs:
            threads = torch.get_num_threads()
            self._library.linear(
                byref(self.fields), address(x), rows, self.inputs, self._finish, address(y), threads
            )
        return y

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """Those outputs' weights in float32, so that a tied head serves as the embedding table too."""
        if self._order is not None or self.format in (Format.INT8_WITH_ZEROS, Format.INT4, Format.FP8):
            raise ValueError(f"rows cannot be read back from {self.format.name}, or out of order")
        panels, lanes = ids // self._panel, ids % self._panel
        values = self._weights[panels, :, lanes].flatten(1)[:, : self.inputs].float()
        if self._scales is None:
            return values
        scales = self._scales[panels, :, lanes, 0]
        if self.format == Format.INT8_QUADS:
            scales = (scales & ~0xFFFF).view(torch.float32)
        return values.mul_(scales.repeat_interleave(self._group, 1)[:, : self.inputs])

    def _in_panels(self, values: torch.Tensor, together: int = 1, multiple: int = 4) -> torch.Tensor:
        """From [outputs, inputs] to a view of [panel, inputs / together, output, together]."""
        if any(padding := (0, -values.shape[1] % multiple, 0, -len(values) % self._panel)):
            values = pad(values, padding)
        return values.reshape(-1, self._panel, values.shape[1] // together, together).transpose(1, 2)

    def _pack_floats(self, weight: torch.Tensor, rounds: bool) -> tuple[Format, int]:
        """Gives the size of a group too."""
        dots = self._library.dots
        if rounds and Dot.SHORTS in dots and Dot.BFLOAT16 not in dots:
            return self._pack_int16(weight)
        dtype = weight.dtype if weight.itemsize == 2 else _narrowest(weight := weight.float())
        if rounds and (dtype == torch.float32 or (dtype == torch.float16 and Dot.SHORTS in dots)):
            return self._pack_int16(weight)
        self._weights = _pages.contiguous(self._in_panels(weight, 1 + (dtype == torch.bfloat16)), dtype)
        formats = {torch.bfloat16: Format.BFLOAT16, torch.float16: Format.FLOAT16}
        return formats.get(dtype, Format.FLOAT32), _WHOLE_ROW

    def _pack_int16(self, weight: torch.Tensor) -> tuple[Format, int]:
        """With 12 bits, so that a group's sum fits 32. In all, that errs less than bfloat16 does."""
        panels, depth = -(-self.outputs // self._panel), self.inputs + -self.inputs % 4
        self._weights = _pages.empty((panels, depth // 2, self._panel, 2), torch.int16)
        self._scales = _pages.empty((panels, -(-depth // INT8_GROUP), self._panel, 1), torch.float32)
        count = max(1, _SLICE_WEIGHTS // (depth * self._panel))
        parts = weight.split(count * self._panel), self._weights.split(count), self._scales.split(count)
        for rows, codes, scales in zip(*parts, strict=True):
            groups = pad(rows.float(), (0, -self.inputs % INT8_GROUP)).unflatten(1, (-1, INT8_GROUP))
            steps = groups.abs().amax(-1, True).div_(_INT16_MOST).clamp_(min=1e-30)
            rounded = (groups / steps).round_().flatten(1)[:, :depth].short()
            codes.view(torch.int32).copy_(self._in_panels(rounded, 2).view(torch.int32))
            scales.copy_(self._in_panels(steps[..., 0], multiple=1))
        return Format.INT16, INT8_GROUP

    def _pack_bytes(self, weight: ByteMatrix) -> tuple[Format, int]:
        codes, order, size, groups = weight.codes, weight.inputs, weight.group, weight.scales.shape[1]
        spare, is_fp8 = -size % 4, isinstance(weight, Fp8Matrix)
        if order is not None or (spare and groups > 1):  # each group is filled with weights of zero
            order = torch.arange(codes.shape[1]) if order is None else order
            places = torch.arange(len(order))
            places += places // size * spare
            zeros = codes.new_zeros(len(codes), groups) if weight.zeros is None else weight.zeros
            codes = zeros.repeat_interleave(size + spare, 1).index_copy_(1, places, codes)
            self._order = torch.zeros(codes.shape[1], dtype=torch.int32).index_copy_(0, places, order.int())
        self._weights = _pages.contiguous(self._in_panels(codes, 1 if is_fp8 else 2))
        scales = self._in_panels(weight.scales, multiple=1)
        if weight.zeros is None:
            self._scales = _pages.contiguous(scales)
            return Format.FP8 if is_fp8 else Format.INT8, size + spare
        zeros = self._in_panels(weight.zeros.short().repeat_interleave(2, 1), 2, 1).contiguous()
        self._scales = _pages.contiguous(torch.stack([scales.view(torch.int32), zeros.view(torch.int32)], 2))
        return Format.INT8_WITH_ZEROS, size + spare

    def _pack_quads(self, weight: ByteMatrix) -> Format:
        self._weights = _pages.contiguous(self._in_panels(weight.codes, 4))
        sums = torch.stack(
            [group.sum(1, dtype=torch.int32) for group in weight.codes.split(INT8_GROUP, 1)], 1
        )
        both = weight.scales.view(torch.int32) | sums & 0xFFFF
        self._scales = _pages.contiguous(self._in_panels(both, multiple=1))
        return Format.INT8_QUADS

    def _pack_int4(self, weight: Int4Matrix) -> int:
        """Gives the size of a group."""
        (groups, size, _), codes, order = weight.codes.shape, weight.codes, weight.inputs
        if spare := -size % 4:  # filled with weights of zero
            codes = torch.cat([codes, weight.zeros[:, None].expand(-1, spare, -1)], 1)
            order = torch.arange(groups * size) if order is None else order
            order = pad(order.view(groups, size), (0, spare)).flatten()
        self._order = None if order is None else order.int()
        left, right = self._in_panels(codes.flatten(0, 1).T, 4).chunk(2, 2)
        self._weights = _pages.contiguous(left | right << 4)
        self._scales = _pages.contiguous(self._in_panels(weight.scales_with_zeros().T, multiple=1))
        return size + spare


def _suits_byte_dot(weight: ByteMatrix, dots: Dot) -> bool:
    plain = isinstance(weight, Int8Matrix) and weight.zeros is None and weight.inputs is None
    return (
        Dot.BYTES in dots
        and plain
        and weight.group == INT8_GROUP
        and torch.equal(weight.scales.bfloat16().float(), weight.scales)
        and (Dot.WIDE_BYTE_SUMS in dots or -64 < int(weight.codes.min()) <= int(weight.codes.max()) < 64)
    )


def _narrowest(weight: torch.Tensor) -> torch.dtype:
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(rows.to(dtype).float(), rows) for rows in weight.split(_CHECKED_ROWS)):
            return dtype
    return torch.float32
