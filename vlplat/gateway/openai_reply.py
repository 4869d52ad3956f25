"""Our events, in the shapes of OpenAI's replies."""

import time
from collections.abc import Iterable
from typing import Any

from vlplat.protocol.chat import Delta, Finished, Token

Json = dict[str, Any]


class ReplyShapes:
    def __init__(self, request_id: str, model: str, with_logprobs: bool) -> None:
        self._head = {"id": request_id, "created": int(time.time()), "model": model}
        self._with_logprobs = with_logprobs

    def completion(self, deltas: list[Delta], end: Finished) -> Json:
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": "".join(delta.text for delta in deltas)},
            "logprobs": self._logprobs(token for delta in deltas for token in delta.tokens),
            "finish_reason": end.reason,
        }
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(end)}

    def opening_chunk(self) -> Json:
        return self._chunk({"role": "assistant", "content": ""})

    def text_chunk(self, delta: Delta) -> Json:
        return self._chunk({"content": delta.text}, logprobs=self._logprobs(delta.tokens))

    def closing_chunk(self, end: Finished) -> Json:
        return self._chunk({}, finish_reason=end.reason)

    def usage_chunk(self, end: Finished) -> Json:
        return self._chunk({}) | {"choices": [], "usage": _usage(end)}

    def _chunk(self, delta: Json, **fields: object) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None} | fields
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def _logprobs(self, tokens: Iterable[Token]) -> Json | None:
        if not self._with_logprobs:
            return None
        return {"content": [_token(t) | {"top_logprobs": list(map(_token, t.alternatives))} for t in tokens]}


def _token(token: Token) -> Json:
    return {"token": token.data.decode(errors="replace"), "logprob": token.logprob, "bytes": list(token.data)}


def _usage(end: Finished) -> Json:
    return {
        "prompt_tokens": end.prompt_tokens,
        "completion_tokens": end.completion_tokens,
        "total_tokens": end.prompt_tokens + end.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": end.cached_tokens, "image_tokens": end.image_tokens},
    }
