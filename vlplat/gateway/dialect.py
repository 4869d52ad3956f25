"""What an API must supply to be served. The rest is done once, in `chat.py` and the middleware."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

from pydantic import BaseModel

from vlplat.gateway.outputs import BoxOptions, ChoiceOutput
from vlplat.protocol.chat import ChatRequest, Delta
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.media import MediaFile

# It is given URLs, each after the place in the body that holds it, and gives the files by those places.
Fetch = Callable[[Iterable[tuple[str, str]]], Awaitable[dict[str, MediaFile]]]


class Dialect(Protocol):
    """One request, in one API's shapes. Each `stream_` method gives the text of any number of events."""

    body_type: ClassVar[type[BaseModel]]
    id_prefix: ClassVar[str]
    field_names: ClassVar[Mapping[str, str]] = {}  # its own, by chat's, which the replicas' errors use

    model: str
    is_streamed: bool
    n: int = 1
    boxes: BoxOptions | None = None
    spellings: Mapping[str, str] = {}  # as `field_names`, where this request had a choice of names

    def __init__(self, request_id: str, body: Any) -> None:
        """It sets the attributes above from the validated body."""

    async def translate(self, fetch: Fetch) -> ChatRequest:
        """Called once, when the model's queue has room."""

    def reply(self, outputs: Sequence[ChoiceOutput]) -> object: ...

    @staticmethod
    def error_body(error: VlplatError) -> object:
        """Also for errors that come before the route runs, such as a bad key."""

    def stream_start(self) -> str: ...

    def stream_delta(self, index: int, delta: Delta) -> str: ...

    def stream_choice_end(self, output: ChoiceOutput) -> str: ...

    def stream_end(self, outputs: Sequence[ChoiceOutput]) -> str: ...

    def stream_error(self, error: VlplatError) -> str:
        """It takes the place of `stream_end`."""


def in_own_words(error: VlplatError, dialect: Dialect | type[Dialect]) -> VlplatError:
    """The error, naming the field as this dialect's clients wrote it."""
    if error.param is None or not (own := {**dialect.field_names, **dialect.spellings}.get(error.param)):
        return error
    is_prose = error.param.isalpha()  # such as "messages"
    message = error.message if is_prose else error.message.replace(error.param, own)
    return VlplatError(message, error.status, error.code, own)


def sse_event(payload: Mapping[str, object]) -> str:
    """An event that is named after its data's `type`."""
    return f"event: {payload['type']}\n{sse_data(payload)}"


def sse_data(payload: object) -> str:
    # ASCII only: some clients' line readers also split at U+2028 and its kin.
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"
