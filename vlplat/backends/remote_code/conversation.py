"""Messages in the shape that bundled `chat` methods take: a system text, pairs of turns, and a question."""

import re
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from vlplat.models.prompter import Prompter
from vlplat.protocol.chat import ImagePart, Message
from vlplat.protocol.errors import VlplatError

# Bundled tokenizers read control tokens in any text, and one opens the path between two of them. This
# character, which has no width, breaks a typed one up.
_ZERO_WIDTH_SPACE = "\u200b"


def check_order(messages: Sequence[Message]) -> None:
    roles = " ".join(role for role, _ in groupby(message.role for message in messages))
    pictured = any(isinstance(part, ImagePart) for m in messages if m.role == "system" for part in m.parts)
    if pictured or not re.fullmatch("(system )?(user assistant )*user", roles):
        raise VlplatError(
            "The checkpoint's own code takes a system text, then user and assistant turns that begin and end "
            "with the user's. Send the messages in that order.",
            param="messages",
        )


def conversation(prompter: Prompter, messages: Sequence[Message]) -> dict[str, Any]:
    """A turn is a list of texts, with None for each image. Neighbours of one role become one turn."""
    restore = prompter.tokenizer.guard.restore
    turns = []
    for _, neighbours in groupby(prompter.turns(messages), key=itemgetter(0)):
        parts = [part for _, given in neighbours for part in ("\n", *given)][1:]
        turns.append([None if part is None else restore(part, _ZERO_WIDTH_SPACE) for part in parts])
    system = "".join(map(str, turns.pop(0))) if messages[0].role == "system" else None
    history = list(zip(turns[:-1:2], turns[1::2], strict=True))
    return {"system": system, "history": history, "question": turns[-1]}
