"""Keeping tokens out of an answer: its end before `min_tokens`, and what would complete a bad word."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache

import numpy as np

from vlplat.backends.sampling.thinking_budget import Mask
from vlplat.protocol.errors import VlplatError


class BannedTokens:
    """As `ThinkingBudget`, it works through the grammar's mask, and replaying the answer restores it."""

    def __init__(
        self,
        min_tokens: int,
        stop_ids: Collection[int],
        bad_words: Sequence[str],
        encode: Callable[[str], list[int]],
    ) -> None:
        self._lacking, self._stop_ids = min_tokens, stop_ids
        self._endings = _endings(tuple(bad_words), encode) if bad_words else {}
        self._lengths = set(map(len, self._endings))
        self._recent = deque[int](maxlen=max(self._lengths, default=0))

    def record(self, token_id: int) -> None:
        self._lacking -= 1
        self._recent.append(token_id)

    def restrict(self, allowed: Mask | None, size: int) -> Mask | None:
        recent = tuple(self._recent)
        starts = (recent[len(recent) - length :] for length in self._lengths if length <= len(recent))
        if endings := [id_ for start in starts for id_ in self._endings.get(start, ())]:
            allowed = _without(allowed, endings, size)
            if not allowed.any():
                raise VlplatError(
                    "bad_words rules out every token that the answer's format allows next. Make them agree.",
                    param="bad_words",
                )
        if self._lacking > 0 and (going_on := _without(allowed, self._stop_ids, size)).any():
            return going_on
        return allowed  # a grammar that is complete can only end


@lru_cache(4)  # a request's choices share it, and a pipeline sends the same words each time
def _endings(
    words: tuple[str, ...], encode: Callable[[str], list[int]]
) -> Mapping[tuple[int, ...], list[int]]:
    """Each word's last token, by the tokens that come before it."""
    endings = defaultdict[tuple[int, ...], list[int]](list)
    for word in words:
        for spelling in (word.lstrip(" "), " " + word.lstrip(" ")):
            if ids := encode(spelling):
                endings[tuple(ids[:-1])].append(ids[-1])
    return endings


def _without(allowed: Mask | None, ids: Collection[int], size: int) -> Mask:
    mask = np.ones(size, np.bool_) if allowed is None else allowed.copy()
    mask[[id_ for id_ in ids if id_ < size]] = False
    return mask
