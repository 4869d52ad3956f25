"""Attention over the paged KV cache, in plain torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from vlplat.backends.native.step import StepChunk
from vlplat.placement.limits import GROUP_SLOTS

_FREE_PADDING = 256  # slots of padding that cost less than another call would


@dataclass(frozen=True)
class _Group:
    """Chunks that attend in one call: one long chunk, or single tokens padded to the longest context."""

    sequences: int
    tokens: int  # of each sequence
    slots: torch.Tensor | slice  # a slice where they lie side by side, and are read without a copy
    mask: torch.Tensor | None

    def attend(self, queries: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        context = cache[self.slots] if isinstance(self.slots, slice) else cache.index_select(0, self.slots)
        context, (_, both, head_dim) = context.to(queries.dtype), cache.shape
        keys, values = context.view(self.sequences, -1, both, head_dim).transpose(1, 2).chunk(2, 1)
        if self.tokens == 1:
            # The heads that share a key stand in the place of query positions, so the key is read once.
            queries = queries.view(self.sequences, both // 2, -1, head_dim)
            return scaled_dot_product_attention(queries, keys, values, self.mask).flatten(1)
        # Each key head is a batch entry, repeated without a copy. `enable_gqa` with a mask can send CUDA to a
        # kernel that holds every score in memory.
        queries = queries.view(self.tokens, both // 2, -1, head_dim).permute(1, 2, 0, 3)
        keys, values = (part.transpose(0, 1).expand(-1, queries.shape[1], -1, -1) for part in (keys, values))
        output = scaled_dot_product_attention(queries, keys, values, self.mask, is_causal=self.mask is None)
        return output.permute(2, 0, 1, 3).flatten(1)


class PagedAttention:
    """Where one step's tokens write to and read from the cache. Worked out once, used by every layer.

    A layer's cache has a row for each slot: a token's keys, then its values.
    """

    def __init__(
        self,
        chunks: Sequence[StepChunk],
        block_size: int,
        device: torch.device,
        dtype: torch.dtype,
        window: int | None = None,
    ) -> None:
        self._block_size, self._device, self._dtype = block_size, device, dtype
        self._window = window or 2**31
        written = [self._slots(chunk, np.arange(chunk.start, chunk.end)) for chunk in chunks]
        self._written = torch.from_numpy(np.concatenate(written)).to(device)
        self._groups = [self._group(members) for members in self._grouped(chunks)]
        self._rows = [group.sequences * group.tokens for group in self._groups]

    def __call__(
        self, queries: torch.Tensor, keys_values: torch.Tensor | None, cache: torch.Tensor
    ) -> torch.Tensor:
        """With no keys and values, the cache is only read."""
        cache = cache.view(len(cache), -1, queries.shape[-1])
        if keys_values is not None:
            if cache.dtype != keys_values.dtype:  # an infinity would spoil every later token
                most = torch.finfo(cache.dtype).max
                keys_values = keys_values.clamp(-most, most).to(cache.dtype)
            cache.index_copy_(0, self._written, keys_values)
        if len(self._groups) == 1:
            return self._groups[0].attend(queries, cache)
        parts = zip(self._groups, queries.split_with_sizes(self._rows), strict=True)
        return torch.cat([group.attend(rows, cache) for group, rows in parts])

    def _slots(self, chunk: StepChunk, tokens: np.ndarray) -> np.ndarray:
        block, offset = np.divmod(tokens, self._block_size)
        return np.array(chunk.blocks)[block] * self._block_size + offset  # type: ignore[no-any-return]

    def _context(self, chunk: StepChunk) -> range:
        return range(max(0, chunk.start + 1 - self._window), chunk.end)

    def _group(self, chunks: list[StepChunk]) -> _Group:
        contexts = list(map(self._context, chunks))
        width, tokens = len(contexts[0]), chunks[0].end - chunks[0].start
        keys = np.array([own.start for own in contexts])[:, None] + np.arange(width)
        # Padding repeats the sequence's own last slot: unwritten memory may hold NaN, which no mask hides.
        padded = zip(chunks, keys, strict=True)
        read = np.concatenate([self._slots(chunk, own.clip(max=chunk.end - 1)) for chunk, own in padded])
        adjacent = bool((np.diff(read) == 1).all())
        slots = (
            slice(int(read[0]), int(read[-1]) + 1) if adjacent else torch.from_numpy(read).to(self._device)
        )
        is_causal = width == tokens <= self._window and not chunks[0].whole_spans
        if is_causal or (tokens == 1 and len(contexts[-1]) == width):
            return _Group(len(chunks), tokens, slots, None)
        positions = np.array([chunk.start for chunk in chunks])[:, None] + np.arange(tokens)
        ends, keys = np.array([chunk.visible_ends() for chunk in chunks]), keys[:, None]
        hidden = torch.from_numpy((keys >= ends[..., None]) | (keys <= positions[..., None] - self._window))
        mask = torch.zeros(hidden.shape, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
        return _Group(len(chunks), tokens, slots, mask[:, None].to(self._device))

    def _grouped(self, chunks: Sequence[StepChunk]) -> list[list[StepChunk]]:
        groups: list[list[StepChunk]] = []
        width = shortest = 0  # of the last group's contexts, while it is of single tokens
        for chunk in chunks:
            length, is_single = len(self._context(chunk)), chunk.end - chunk.start == 1
            alike = is_single and width - _FREE_PADDING <= length <= shortest
            if alike and width * (len(groups[-1]) + 1) <= GROUP_SLOTS:
                groups[-1].append(chunk)
            else:
                groups.append([chunk])
                width = length
            shortest = length * is_single
        return groups
