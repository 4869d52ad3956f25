"""The bytes that each token stands for."""

import json
import re
from collections.abc import Collection
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """Bytes, not text, because a token can hold part of a character."""

    def __init__(self, tokenizer: Any, hidden: Collection[str], stop_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._added = {id_: token.content for id_, token in tokenizer.get_added_tokens_decoder().items()}
        self._hidden = frozenset(id_ for id_, content in self._added.items() if content in hidden)
        self.stop_ids = frozenset(stop_ids)
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        kinds = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._byte_level, self._word_piece = "ByteLevel" in kinds, "WordPiece" in kinds

    def is_hidden(self, token_id: int) -> bool:
        """Control tokens are no part of an answer's text."""
        return token_id in self._hidden

    def token_bytes(self, token_id: int) -> bytes:
        if token_id in self._added:
            return str(self._added[token_id]).encode()
        piece: str = self._tokenizer.id_to_token(token_id) or ""  # embedding tables have spare rows
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[c]]) if c in _BYTE_OF else c.encode() for c in piece)
        if self._word_piece:
            return (piece[2:] if piece.startswith("##") else f" {piece}").encode()
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("▁", " ").encode()
