"""Multiplying by 8-bit weights, integers or FP8, on any device. It saves memory, not time."""

import torch

from vlplat.backends.native.layers.int4 import multiply_in_slices, widened_at_once
from vlplat.models.weights.projection import ByteMatrix, Fp8Matrix


class Int8Linear:
    """Widens a slice of the outputs at a time, and multiplies as usual."""

    def __init__(self, matrix: ByteMatrix, bias: torch.Tensor | None, device: torch.device) -> None:
        self.matrix, self.bias = matrix.to(device), bias
        self._at_once = widened_at_once(device) // 4  # the weights and their scales, in float32

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        y = self._multiply(x if self.matrix.inputs is None else x.index_select(-1, self.matrix.inputs))
        return y if self.bias is None else y.add_(self.bias)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        return self.matrix.dense(ids)

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        return multiply_in_slices(x, self.matrix.outputs, self._at_once, self._widened)

    def _widened(self, outputs: slice, dtype: torch.dtype) -> torch.Tensor:
        return self.matrix.widened(outputs).to(dtype)


def random_matrix(
    kind: type[ByteMatrix], generator: torch.Generator, shape: tuple[int, int], group: int, has_zeros: bool
) -> ByteMatrix:
    """For checking a kernel. It turns inputs of about 1 into outputs of about 1."""
    groups = shape[0], -(-shape[1] // group)
    codes, zeros = (torch.randint(-128, 128, own, generator=generator).char() for own in (shape, groups))
    if kind is Fp8Matrix:
        codes[codes & 127 == 127] = 0  # its NaN
    scales = torch.rand(groups, generator=generator) / 64 / shape[1] ** 0.5
    return kind(codes, scales, group, zeros if has_zeros else None)
