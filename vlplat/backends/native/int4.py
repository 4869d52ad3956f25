"""Multiplying by 4-bit weights that stay packed. Each class is a function from inputs to outputs."""

import torch

from vlplat.models.weights.projection import Int4Matrix
from vlplat.placement.limits import WIDENED_WEIGHTS

_TILE_WEIGHTS = {"cpu": 2**19}  # how many are widened at once: what a core's cache holds


class Widening:
    """Widens a few groups at a time, and multiplies as usual. For any device and dtype."""

    def __init__(self, matrix: Int4Matrix, device: torch.device, dtype: torch.dtype) -> None:
        self._groups, self._size, self._outputs = matrix.codes.shape
        self._tile = max(1, _TILE_WEIGHTS.get(device.type, WIDENED_WEIGHTS) // matrix.codes[0].numel())
        self.codes = self._pack(matrix.codes[..., ::2] | matrix.codes[..., 1::2] << 4).to(device)
        self.zeros, self.scales = matrix.zeros.to(device), matrix.scales.to(device)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        y = x.new_zeros(len(x), self._outputs, dtype=torch.float32)  # the tiles' sums would round in 16 bits
        for first in range(0, self._groups, self._tile):
            groups = slice(first, first + self._tile)
            weights = self._widen(self.codes[groups], x.dtype)
            weights.sub_(self.zeros[groups, None].to(x.dtype)).mul_(self.scales[groups, None].to(x.dtype))
            y += x[:, first * self._size : (first + self._tile) * self._size] @ weights.flatten(0, 1)
        return y.to(x.dtype)

    def _pack(self, pairs: torch.Tensor) -> torch.Tensor:
        return pairs

    def _widen(self, pairs: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).to(dtype)


class Bagged(Widening):
    """float32 on a CPU, where torch's int4 matmul is scalar code and its 4-bit embedding bag is vectorised.

    A group is a bag of rows, each weighted by its input, so one call gives every group's sum of codes.
    """

    _FEW_ROWS = 4  # for more, widening once is quicker

    def __init__(self, matrix: Int4Matrix, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(matrix, device, dtype)
        self._sum_bags = torch.ops.quantized.embedding_bag_4bit_rowwise_offsets

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if len(x) > self._FEW_ROWS:
            return super().__call__(x)
        rows = torch.arange(x.shape[1], dtype=torch.int32).repeat(len(x))
        starts = torch.arange(0, x.numel(), self._size, dtype=torch.int32)
        sums: torch.Tensor = self._sum_bags(
            self.codes.flatten(0, 1), rows, starts, per_sample_weights=x.flatten()
        )
        sums = sums.view(len(x), self._groups, -1)
        sums.addcmul_(x.unflatten(1, (self._groups, -1)).sum(-1, True), self.zeros.float(), value=-1)
        return sums.mul_(self.scales.float()).sum(1)

    def _pack(self, pairs: torch.Tensor) -> torch.Tensor:
        unscaled = torch.tensor([1.0, 0.0], dtype=torch.float16).view(torch.uint8)  # a row ends in these
        return torch.cat([pairs, unscaled.expand(*pairs.shape[:2], -1)], -1)

    def _widen(self, pairs: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        each = torch.arange(len(pairs) * self._size, dtype=torch.int32)
        codes: torch.Tensor = self._sum_bags(pairs.flatten(0, 1), each, each)
        return codes.view(len(pairs), self._size, -1)


class Int4Pack:
    """torch's int4 matmul, for bfloat16. It takes weight = (code - 8) * scale + offset."""

    def __init__(self, matrix: Int4Matrix, device: torch.device, dtype: torch.dtype) -> None:
        self._size, codes = matrix.codes.shape[1], matrix.codes.flatten(0, 1).T.contiguous()
        if device.type == "cpu":
            self.codes = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        else:
            self.codes = torch._convert_weight_to_int4pack(
                (codes[:, ::2] << 4 | codes[:, 1::2]).to(device), 8
            )
        scales = matrix.scales.float()
        self.scales = torch.stack([scales, (8 - matrix.zeros.float()) * scales], -1).to(device, dtype)

    @staticmethod
    def takes(matrix: Int4Matrix) -> bool:
        groups, size, outputs = matrix.codes.shape
        return size in (32, 64, 128, 256) and groups * size % 128 == 0 and outputs % 16 == 0

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        multiply = torch._weight_int4pack_mm_for_cpu if x.device.type == "cpu" else torch._weight_int4pack_mm
        return multiply(x.contiguous(), self.codes, self._size, self.scales)


Kernel = type[Widening] | type[Int4Pack]


class Int4Linear:
    def __init__(
        self,
        kernel: Kernel,
        matrix: Int4Matrix,
        bias: torch.Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.multiply, self.bias = kernel(matrix, device, dtype), bias
        self.inputs = None if matrix.inputs is None else matrix.inputs.to(device, torch.int32)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        y = self.multiply(x if self.inputs is None else x.index_select(1, self.inputs))
        return y if self.bias is None else y.add_(self.bias)


def check(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)
    codes, zeros = (
        torch.randint(16, shape, generator=generator, dtype=torch.uint8) for shape in ((4, 64, 80), (4, 80))
    )
    matrix = Int4Matrix(codes, zeros, (torch.rand(4, 80, generator=generator) / 100).half())
    for rows in (1, 3, 19):
        x = torch.randn(rows, 256, generator=generator).to(dtype)
        y = kernel(matrix, device, dtype)(x.to(device)).float().cpu()
        tolerance = 5e-5 if dtype == torch.float32 else 0.05
        torch.testing.assert_close(y, x.float() @ matrix.dense().T, atol=tolerance, rtol=0)
