"""OpenAI's chat request, translated to ours."""

import asyncio
import secrets
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from vlplat.gateway.validation import Body
from vlplat.media.fetch import Fetcher
from vlplat.protocol.chat import ChatRequest, ImagePart, Message, Sampling
from vlplat.protocol.errors import VlplatError

MAX_IMAGES = 256
_FETCHES_AT_ONCE = 8


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class Part(Body):
    ignored = frozenset({"cache_control"})

    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, data: Any) -> Any:
        if isinstance(data, str):
            return {"type": "text", "text": data}
        if isinstance(data, dict) and data.get("type") == "image" and "image" in data:  # Qwen's
            data = {**data, "type": "image_url", "image_url": data["image"], "image": None}
        if isinstance(data, dict) and isinstance(data.get("image_url"), str):
            data = {**data, "image_url": {"url": data["image_url"]}}
        return cls._drop_idle_fields(data)  # type: ignore[operator]

    @model_validator(mode="after")
    def _holds_what_it_says(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f'a part of type "{self.type}" must have the field "{self.type}", and no other')
        return self


class ChatMessage(Body):
    ignored = frozenset({"name", "annotations", "refusal", "parsed"})
    neutral: ClassVar = {"tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: list[Part] = Field(default_factory=list)

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value


class StreamOptions(Body):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False


class ChatBody(Body):
    ignored = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"}
        | {"prompt_cache_key", "prompt_cache_retention"}
    )
    neutral: ClassVar = {
        "n": (1,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "logit_bias": ({},),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "chat_template_kwargs": ({},),
    }

    model: str
    messages: list[ChatMessage] = Field(min_length=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    max_image_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(
        default_factory=list, max_length=64
    )
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value


async def translate(body: ChatBody, request_id: str, fetcher: Fetcher) -> ChatRequest:
    if body.top_logprobs and not body.logprobs:
        raise VlplatError('top_logprobs needs "logprobs": true.', param="top_logprobs")
    images = await _fetch_images(body, fetcher)
    messages = tuple(
        Message(
            "system" if message.role == "developer" else message.role,
            tuple(images[m, p] if part.text is None else part.text for p, part in enumerate(message.content)),
        )
        for m, message in enumerate(body.messages)
    )
    sampling = Sampling(
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
    )
    return ChatRequest(
        id=request_id,
        messages=messages,
        sampling=sampling,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        max_image_tokens=body.max_image_tokens,
        stop=tuple(body.stop),
        ignore_eos=body.ignore_eos,
        top_logprobs=body.top_logprobs if body.logprobs else None,
    )


async def _fetch_images(body: ChatBody, fetcher: Fetcher) -> dict[tuple[int, int], ImagePart]:
    sources = {
        (m, p): part.image_url
        for m, message in enumerate(body.messages)
        for p, part in enumerate(message.content)
        if part.image_url
    }
    if len(sources) > MAX_IMAGES:
        raise VlplatError(
            f"The request has {len(sources):,} images. Send at most {MAX_IMAGES}.", param="messages"
        )
    turn = asyncio.Semaphore(_FETCHES_AT_ONCE)

    async def fetch(place: tuple[int, int], source: ImageUrl) -> ImagePart:
        param = "messages[{}].content[{}]".format(*place)
        async with turn:
            data = await fetcher.fetch(source.url, param)
        return await asyncio.to_thread(ImagePart.of, data, source.detail == "low", param)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = {place: group.create_task(fetch(place, source)) for place, source in sources.items()}
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return {place: task.result() for place, task in tasks.items()}
