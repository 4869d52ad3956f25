"""The prompts of Qwen3-VL-Embedding and Qwen3-VL-Reranker, as their makers' scripts build them."""

import re
import unicodedata
from collections.abc import Sequence

from vlplat.models.pooling import PoolingFormat
from vlplat.protocol.chat import Message, Pooling
from vlplat.protocol.launch import Task
from vlplat.protocol.media import MediaPart

_REPRESENT = "Represent the user's input."
_RETRIEVE = "Given a search query, retrieve relevant candidates that answer the query."
_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)


class QwenVLPooling(PoolingFormat):
    model_types = ("qwen3_vl",)

    def messages(self, given: Sequence[Message], pooling: Pooling) -> tuple[Message, ...]:
        if pooling.task == "rerank":
            query, document = map(_content, given)
            instruction = f"<Instruct>: {pooling.instruction or _RETRIEVE}"
            pair = Message("user", (instruction, "<Query>:", *query, "\n<Document>:", *document))
            return Message("system", (_JUDGE,)), pair
        *system, last = given
        instruction = (pooling.instruction or "").strip() or _REPRESENT
        if not unicodedata.category(instruction[-1]).startswith("P"):
            instruction += "."
        return *(system or [Message("system", (instruction,))]), Message("user", _content(last))

    def task_by_name(self, name: str) -> Task | None:
        found = re.search(r"qwen3[-_]vl[-_](?:(embedding)|reranker)", name, re.IGNORECASE)
        return None if not found else "embed" if found[1] else "rerank"


def _content(message: Message) -> tuple[str | MediaPart, ...]:
    return tuple(part for part in message.parts if part) or ("NULL",)
