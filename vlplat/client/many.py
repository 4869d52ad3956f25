"""The requests of `chat_many`."""

from collections.abc import Iterable, Mapping
from typing import Any

from vlplat.client.errors import InvalidRequestError
from vlplat.client.question import Prompt, Question

Request = Prompt | Mapping[str, Any]  # a prompt, or the arguments of `chat`

CONCURRENCY = 16


def questions(
    model: str, requests: Iterable[Request], concurrency: int, shared: Mapping[str, Any]
) -> list[Question]:
    if isinstance(requests, str | Mapping):
        raise InvalidRequestError("`requests` takes a list. For one request, call `chat`.", param="requests")
    if concurrency < 1:
        raise InvalidRequestError("`concurrency` must be 1 or more.", param="concurrency")
    made = []
    for index, request in enumerate(requests):
        arguments = {
            "model": model,
            **shared,
            **(request if isinstance(request, Mapping) else {"prompt": request}),
        }
        if "prompt" not in arguments:
            raise InvalidRequestError(f'requests[{index}] has no "prompt". Add one.', param="requests")
        made.append(Question.of(**arguments))
    return made
