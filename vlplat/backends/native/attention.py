"""Attention over the paged KV cache, in plain torch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from vlplat.backends.native.scheduler import Chunk

_GROUP_SLOTS = 32_768  # bounds what one group gathers
_FREE_PADDING = 256  # slots of padding that cost less than another call would


def attention_order(chunks: Sequence[Chunk]) -> list[Chunk]:
    """Single tokens first, longest context first, so that neighbours can share a call."""
    return sorted(chunks, key=lambda chunk: (chunk.end - chunk.start > 1, -chunk.end))


class PagedAttention:
    """Where one step's tokens write to and read from the cache. Worked out once, used by every layer.

    A layer's cache is [slots, 2 * kv_heads, head_dim]: a token's keys, then its values.
    """

    def __init__(self, chunks: Sequence[Chunk], block_size: int, device: torch.device, dtype: torch.dtype):
        offsets = np.arange(block_size)
        slots = [(np.array(c.sequence.blocks)[:, None] * block_size + offsets).ravel()[: c.end] for c in chunks]
        written = np.concatenate([own[chunk.start :] for own, chunk in zip(slots, chunks, strict=True)])
        self._written = torch.from_numpy(written).to(device)
        # Each group: its rows of the batch, how many sequences, the slots that it reads, and its mask.
        self._groups: list[tuple[slice, int, torch.Tensor, torch.Tensor | None]] = []
        row = 0
        for members in _grouped(chunks):
            first = chunks[members[0]]
            width, tokens = first.end, first.end - first.start
            # Padding repeats the sequence's own last slot: unwritten memory may hold NaN, which no mask hides.
            read = np.concatenate([slots[i].take(np.arange(width), mode="clip") for i in members])
            last_visible = torch.tensor([chunks[i].start for i in members])[:, None] + torch.arange(tokens)
            mask = None
            if first.start > 0 and int(last_visible.min()) < width - 1:
                hidden = torch.arange(width) > last_visible[:, None, :, None]
                mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf).to(device)
            rows = slice(row, row := row + tokens * len(members))
            self._groups.append((rows, len(members), torch.from_numpy(read).to(device), mask))

    def __call__(self, queries: torch.Tensor, keys_values: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        cache.index_copy_(0, self._written, keys_values)
        _, heads, head_dim = queries.shape
        outputs = []
        for rows, sequences, read, mask in self._groups:
            context = cache.index_select(0, read).view(sequences, -1, 2, cache.shape[1] // 2, head_dim)
            keys, values = context.permute(2, 0, 3, 1, 4).unbind()
            if rows.stop - rows.start == sequences:
                # The heads that share a key stand in the place of query positions, so the key is read once.
                shared = queries[rows].view(sequences, keys.shape[1], -1, head_dim)
                output = scaled_dot_product_attention(shared, keys, values, mask)
            else:
                own = queries[None, rows].transpose(1, 2)
                output = scaled_dot_product_attention(
                    own, keys, values, mask, is_causal=mask is None, enable_gqa=True
                ).transpose(1, 2)
            outputs.append(output.reshape(-1, heads * head_dim))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _grouped(chunks: Sequence[Chunk]) -> list[list[int]]:
    """Single tokens with contexts of a like length share a padded call; a longer chunk has its own."""
    groups: list[list[int]] = []
    for index, chunk in enumerate(chunks):
        if groups and chunk.end - chunk.start == 1:
            width = chunks[groups[-1][0]].end
            alike = width - chunk.end <= _FREE_PADDING
            if alike and width * (len(groups[-1]) + 1) <= _GROUP_SLOTS:
                groups[-1].append(index)
                continue
        groups.append([index])
    return groups
