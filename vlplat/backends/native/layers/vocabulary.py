"""The tables that have a row for each token. Under tensor parallelism a rank has its own run of rows."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import torch
from torch.nn.functional import pad

from vlplat.backends.devices.collectives import RankGroup
from vlplat.placement.sharding import Shard


@runtime_checkable
class Table(Protocol):
    """A packed or quantised matrix, whose rows can be looked up."""

    def rows(self, ids: torch.Tensor, /) -> torch.Tensor: ...


class Embedding:
    """Rows are widened as they are looked up. A rank gives zeros for the tokens of the others."""

    def __init__(
        self, table: torch.Tensor | Table, vocabulary: int, dtype: torch.dtype, group: RankGroup
    ) -> None:
        self._table, self._dtype, self._group = table, dtype, group
        self._own = group.shard.of_width(vocabulary)

    def __call__(self, token_ids: torch.Tensor) -> torch.Tensor:
        if self._group.shard.count == 1:
            return self._rows(token_ids)
        places = token_ids - self._own.start
        own = places.clamp(0, len(self._own) - 1)
        return self._group.all_reduce(self._rows(own).masked_fill_((own != places)[:, None], 0))

    def _rows(self, ids: torch.Tensor) -> torch.Tensor:
        table = self._table
        return (table[ids] if isinstance(table, torch.Tensor) else table.rows(ids)).to(self._dtype)


class GatheredHead:
    """Every rank gets all the logits."""

    def __init__(
        self, head: Callable[[torch.Tensor], torch.Tensor], vocabulary: int, group: RankGroup
    ) -> None:
        self._head, self._group, count = head, group, group.shard.count
        self._widths = [len(Shard(rank, count).of_width(vocabulary)) for rank in range(count)]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        own = self._head(x)
        spare = max(self._widths) - own.shape[1]
        gathered = self._group.all_gather(pad(own, (0, spare)) if spare else own)
        return torch.cat([gathered[rank, :, :width] for rank, width in enumerate(self._widths)], 1)
