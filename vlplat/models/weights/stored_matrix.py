"""A matrix that stays in its file until the kernels pack it, so that loading never holds many at once."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType

import torch

from vlplat.models.weights.projection import CPU, Int8Matrix
from vlplat.models.weights.rounding import round_to_int8
from vlplat.placement.limits import READ_WEIGHTS


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    read_rows: Callable[[range], torch.Tensor]
    rows: range  # of the stored tensor
    width: int
    is_computed: bool = False  # as by an adapter, so that a slice can cost as much as the whole

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, device: torch.device = CPU, widest: torch.dtype = torch.float32) -> torch.Tensor:
        whole = None
        for rows, part in self._slices():
            if len(part := narrowed(part, device, widest)) == len(self):
                return part
            if whole is None:
                whole = part.new_empty(len(self), self.width)
            whole[rows] = part
        assert whole is not None
        return whole

    def select(self, ids: torch.Tensor) -> torch.Tensor:
        """Those rows, in float32."""
        selected = torch.empty(len(ids), self.width)
        for rows, part in self._slices():
            within = (ids >= rows.start) & (ids < rows.stop)
            selected[within] = part[ids[within] - rows.start].float()
        return selected

    def in_int8(self, device: torch.device) -> Int8Matrix:
        codes = scales = None
        for rows, part in self._slices():
            own = round_to_int8(part, device=device)
            if codes is None or scales is None:
                codes, scales = (like.new_empty(len(self), like.shape[1]) for like in (own.codes, own.scales))
            codes[rows], scales[rows] = own.codes, own.scales
        assert codes is not None and scales is not None
        return Int8Matrix(codes, scales)

    def _slices(self) -> Iterator[tuple[slice, torch.Tensor]]:
        count = len(self) if self.is_computed else max(1, READ_WEIGHTS // self.width)
        for first in range(0, len(self), count):
            rows = slice(first, first + count)
            yield rows, self.read_rows(self.rows[rows])


Matrix = torch.Tensor | StoredMatrix
Unread = Mapping[torch.nn.Linear, StoredMatrix]  # an encoder's layers that are still empty
ALL_READ: Unread = MappingProxyType({})


def narrowed(matrix: Matrix, device: torch.device = CPU, widest: torch.dtype = torch.float32) -> torch.Tensor:
    """In that dtype, or in the one that it is stored in where that is narrower."""
    if isinstance(matrix, StoredMatrix):
        return matrix.read(device, widest)
    return matrix.to(device, min(widest, matrix.dtype, key=lambda dtype: dtype.itemsize))
