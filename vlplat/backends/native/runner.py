"""Turning a scheduled step into one pass through the decoder."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from vlplat.backends.native.attention import attention_order
from vlplat.backends.native.batch import Batch
from vlplat.backends.native.decoder import Decoder
from vlplat.backends.native.request import Request
from vlplat.backends.native.scheduler import Chunk


class Runner:
    def __init__(self, decoder: Decoder, blocks: int, block_size: int) -> None:
        self._decoder, self._block_size = decoder, block_size
        self.spec = decoder.spec
        self._caches = decoder.new_cache(blocks * block_size)

    def run(self, chunks: Sequence[Chunk], requests: Mapping[str, Request]) -> dict[str, torch.Tensor]:
        """The float32 logits, on the CPU, of each sequence that reached its last token."""
        chunks = attention_order(chunks)
        logits = self._decoder(self._batch(chunks, requests), self._caches).float().cpu()
        return dict(zip((chunk.sequence.id for chunk in chunks if chunk.gives_token), logits, strict=True))

    def _batch(self, chunks: Sequence[Chunk], requests: Mapping[str, Request]) -> Batch:
        token_ids: list[int] = []
        positions, logit_rows, image_rows, features = [], [], [], []
        for chunk in chunks:
            request = requests[chunk.sequence.id]
            for rows, image_features in request.image_features(chunk.start, chunk.end):
                image_rows.append(rows + len(token_ids))
                features.append(image_features)
            token_ids += chunk.sequence.tokens[chunk.start : chunk.end]
            positions.append(request.positions(chunk.start, chunk.end))
            if chunk.gives_token:
                logit_rows.append(len(token_ids) - 1)
        ids = torch.tensor(token_ids)
        if image_rows:  # a placeholder's id may lie past the embedding table
            ids[torch.cat(image_rows)] = 0
        stretch = None
        if any(chunk.sequence.base_stretch(chunk.end - 1) != 1 for chunk in chunks):
            each = [chunk.sequence.base_stretch(i) for chunk in chunks for i in range(chunk.start, chunk.end)]
            stretch = torch.tensor(each)
        return Batch(
            ids,
            torch.from_numpy(np.concatenate(positions)),
            self._decoder.attention(chunks, self._block_size),
            torch.tensor(logit_rows, dtype=torch.long),
            torch.cat(image_rows) if image_rows else None,
            torch.cat(features) if features else None,
            stretch,
            max(chunk.end for chunk in chunks),
        )
