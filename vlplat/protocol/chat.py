"""A chat request as a replica sees it, and the events that answer it."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal, Self

from vlplat.protocol.errors import VlplatError

Role = Literal["system", "user", "assistant"]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class ImagePart:
    """An image file, still compressed. `param` says where the request held it, for errors."""

    data: bytes = field(repr=False)
    digest: str
    low_detail: bool
    param: str

    @classmethod
    def of(cls, data: bytes, low_detail: bool = False, param: str = "image") -> Self:
        return cls(data, hashlib.sha256(data).hexdigest(), low_detail, param)


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[str | ImagePart, ...]


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. None takes the checkpoint's generation config."""

    seed: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


@dataclass(frozen=True)
class ChatRequest:
    id: str
    messages: tuple[Message, ...]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    max_image_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None: no logprobs; 0: the chosen token's alone
    generated: tuple["Token", ...] = ()  # by a replica that was lost; the answer goes on from them

    @property
    def images(self) -> list[ImagePart]:
        return [part for message in self.messages for part in message.parts if isinstance(part, ImagePart)]


@dataclass(frozen=True)
class Token:
    """A generated token. All but `id` are filled only when the request asks for logprobs."""

    id: int
    data: bytes = b""
    logprob: float | None = None
    alternatives: tuple["Token", ...] = ()


@dataclass(frozen=True)
class Delta:
    """More of the answer: whole characters only, and the tokens that they came from."""

    text: str
    tokens: tuple[Token, ...]
    generated: tuple[Token, ...] = ()  # since the last delta, those whose text is still held back included


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    prompt_tokens: int
    image_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Failed:
    error: VlplatError


Event = Delta | Finished | Failed
Events = list[tuple[str, Event]]  # each beside its request's id
