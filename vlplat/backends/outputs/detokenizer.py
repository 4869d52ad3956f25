"""Tokens in, text that is safe to send out."""

import codecs
from collections import deque
from collections.abc import Callable, Sequence

from vlplat.protocol.chat import Delta, Token


class Detokenizer:
    """Holds back the bytes of an unfinished character, and text that may yet become a stop string.

    A token is released with the last of its text, so that logprobs leak no stop string either.
    """

    def __init__(
        self,
        stops: Sequence[str],
        content_of: Callable[[str, bool], str] = lambda text, _: text,
        keeps_first_space: bool = False,
    ) -> None:
        """`content_of` takes each text, and whether it is the last. Stop strings count in its result."""
        self.stop_string: str | None = None  # once one has matched
        self.may_stop = True  # until then, a stop string is text like any other
        self._content_of = content_of
        self._stops, self._stop_starts = stops, {stop[:1] for stop in stops}
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._started = keeps_first_space
        self._held = ""
        self._released = 0
        self._tokens: deque[tuple[int, Token]] = deque()  # each with where its text ends in the answer

    @property
    def is_within_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def add(self, token: Token, data: bytes) -> Delta:
        return Delta(*self.release((token,), data))

    def release(self, tokens: tuple[Token, ...], data: bytes) -> tuple[str, tuple[Token, ...]]:
        """As `add`, for a caller that makes its own `Delta`. Tokens that come together leave together."""
        if data and not self._started:  # the space between "Assistant:" and the answer belongs to neither
            data, self._started = data.removeprefix(b" "), True
        text = self._content_of(self._decoder.decode(data), False)
        is_within_character = self.is_within_character
        if not (self._held or self._tokens or is_within_character) and self._stop_starts.isdisjoint(text):
            self._released += len(text)
            return text, tokens
        self._held += text
        end = self._released + len(self._held) + is_within_character
        self._tokens.extend((end, token) for token in tokens)
        return self._release_held(final=False)

    def finish(self) -> Delta:
        if self.stop_string:
            return Delta("", ())
        self._held += self._content_of(self._decoder.decode(b"", final=True), True)
        return Delta(*self._release_held(final=True))

    def _release_held(self, final: bool) -> tuple[str, tuple[Token, ...]]:
        # Of several matches, the one that ends first: the result must not depend on where tokens split.
        stops = self._stops if self.may_stop else ()
        found = [(at + len(stop), at, stop) for stop in stops if (at := self._held.find(stop)) >= 0]
        if found:
            _, end, self.stop_string = min(found)
        else:
            end = len(self._held) if final else self._safe_length()
        text, self._held = self._held[:end], self._held[end:]
        self._released += end
        tokens = []
        while self._tokens and (self._tokens[0][0] <= self._released or (final and not found)):
            tokens.append(self._tokens.popleft()[1])
        return text, tuple(tokens)

    def _safe_length(self) -> int:
        starts = (
            i for i in range(len(self._held)) if any(s[:-1].startswith(self._held[i:]) for s in self._stops)
        )
        return next(starts, len(self._held))
