"""Keeping typed text from becoming control tokens."""

import re
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, normalizers

_STAND_INS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # noncharacters: Unicode's room for internal use
_UNUSABLE = re.compile("[\ufdd0-\ufdef\ud800-\udfff]")  # with lone surrogates, which JSON lets through


class ControlTokenGuard:
    """Swaps the first character of a typed control token for a stand-in.

    The tokenizer looks for control tokens before it normalises, and its normaliser is taught to swap the
    character back. So the text is tokenised in place, as ordinary text, whatever processor calls it.
    """

    def __init__(self, tokenizer: Any, controls: Collection[str]) -> None:
        initials = sorted({token[0] for token in controls})
        self._stand_in = dict(zip(initials, _STAND_INS[: len(initials)], strict=True))
        self._typed = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._beginnings = {token[:end] for token in controls for end in range(1, len(token))}
        self._longest = max(map(len, controls), default=0)

        for token in tokenizer.get_added_tokens_decoder().values():
            if token.normalized and token.content in controls:  # it would be looked for after the swap back
                flags = {"lstrip": token.lstrip, "rstrip": token.rstrip, "special": True}
                tokenizer.add_special_tokens([AddedToken(token.content, normalized=False, **flags)])
        steps = [normalizers.Replace(stand_in, initial) for initial, stand_in in self._stand_in.items()]
        own = [tokenizer.normalizer] if tokenizer.normalizer is not None else []
        tokenizer.normalizer = normalizers.Sequence(steps + own)

    def disarm(self, text: str) -> str:
        text = _UNUSABLE.sub("\ufffd", text)
        while self._typed.search(text):  # more than once only where one control token holds another
            text = self._typed.sub(lambda match: self._swap(match[0]), text)
        # The next part, or the template, could complete a control token that this text begins.
        for start in range(max(0, len(text.rstrip()) - self._longest), len(text.rstrip())):
            if text[start:].rstrip() in self._beginnings:
                text = text[:start] + self._swap(text[start:])
        return text

    def _swap(self, token: str) -> str:
        return self._stand_in[token[0]] + token[1:]
