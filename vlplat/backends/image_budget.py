"""Sharing a request's image tokens, so that what one picture leaves goes to the others."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from vlplat.backends.shots import Shot


class ImageBudget:
    """Only preprocessing tells what a picture takes, so the smallest go first, each with an even share."""

    def __init__(self, shots: Sequence[Shot], tokens: int | None) -> None:
        self._shots, self._left = shots, tokens

    def __iter__(self) -> Iterator[tuple[int, Shot]]:
        """Each beside its index. Call `spend` before taking the next."""
        if self._left is None:
            yield from enumerate(self._shots)
            return
        share = 0
        for done, (index, shot) in enumerate(sorted(enumerate(self._shots), key=lambda own: _need(own[1]))):
            if not (shot.place and shot.place.index):  # a video's steps all have one size
                share = max(1, self._left // (len(self._shots) - done))
            yield index, replace(shot, limit=min(shot.limit, share))

    def spend(self, tokens: int) -> None:
        if self._left is not None:
            self._left -= tokens


def _need(shot: Shot) -> tuple[int, float]:
    if shot.place:
        return shot.limit, math.inf
    sizing = shot.part.sizing
    pixels = max(math.prod(sizing.exact) if sizing.exact else shot.pixels, sizing.min_pixels or 0)
    return shot.limit, min(pixels, sizing.max_pixels or math.inf)
