"""The body of a chat request, from what a caller has in hand."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from vlplat.client.chat.schema import Schema, response_format
from vlplat.client.errors import InvalidRequestError
from vlplat.client.media import file_options
from vlplat.client.media.files import ImageSource, Kind, PilImage
from vlplat.client.media.parts import FilePart, file_part, file_parts, own_copy
from vlplat.protocol.chat import Json
from vlplat.protocol.errors import VlplatError

Prompt = str | Sequence[Mapping[str, Any]]

_PLACE = re.compile(r"(at )?messages\[(\d+)\]\.content\[(\d+)\](?:\[(\d+)\])?((?:\.\w+)*)")


@dataclass(frozen=True)
class RequestBody:
    model: str
    prompt: Prompt
    images: Sequence[ImageSource]
    for_files: Json
    system: str | None
    schema: Schema[Any] | None
    options: Json

    @classmethod
    def of(
        cls,
        model: str,
        prompt: Prompt,
        *,
        images: Sequence[ImageSource] = (),
        system: str | None = None,
        schema: Schema[Any] | None = None,
        **options: Any,
    ) -> Self:
        if schema is not None and options.get("response_format") is not None:
            raise InvalidRequestError("`schema` sets `response_format`. Give one of them.", param="schema")
        if "messages" in options:
            raise InvalidRequestError("`messages` would replace `prompt`. Give them as it.", param="messages")
        for older, newer in (("functions", "tools"), ("function_call", "tool_choice")):
            if options.get(older):
                raise InvalidRequestError(f"{older} is not supported. Use {newer} in its place.", param=older)
        for_files, fields = file_options.split(options)
        return cls(model, prompt, images, for_files, system, schema, fields)

    def as_json(self) -> Json:
        system = [{"role": "system", "content": self.system}] if self.system else []
        body = {"model": self.model, "messages": system + messages(self.prompt, self.images, self.for_files)}
        constraint = {} if self.schema is None else {"response_format": response_format(self.schema)}
        return body | self.options | constraint

    def name_files(self, error: VlplatError, body: Json) -> None:
        """The server knows a file or its option by a place in the request, and the caller by its name."""

        def named(place: re.Match[str]) -> str:
            try:
                part = FilePart.of(body["messages"][int(place[2])]["content"][int(place[3])])
                name = part and part.name(int(place[4]) if place[4] else None)
            except (LookupError, TypeError):  # it is no place of this request
                return place[0]
            field = ".".join(place[5].split(".")[2:])
            if part and field in self.for_files and part.get(field) == self.for_files[field]:
                error.param = field
                return field
            return place[0] if not name else f"{field} of {name}" if field else name

        error.message = _PLACE.sub(named, error.message)


def messages(prompt: Prompt, images: Sequence[ImageSource], for_files: Json) -> list[Json]:
    """With every local file read, and given the options that suit it."""
    turns = _turns(prompt, images)
    parts = list(file_parts(turns))
    for part in parts:
        part.inline()
    file_options.apply(for_files, parts)
    return turns


def kinds_in(prompt: Prompt, images: Sequence[ImageSource]) -> Iterator[Kind | None]:
    for part in file_parts(_turns(prompt, images)):
        yield part.kind


def beyond_text(options: Mapping[str, Any]) -> str | None:
    """An option whose result is not in the answer's text."""
    asked = {
        "n": options.get("n") not in (None, 1),
        "tools": bool(options.get("tools")) and options.get("tool_choice") != "none",
        "boxes": options.get("boxes") not in (None, False),
        "logprobs": bool(options.get("logprobs")),
        "stream_options": bool(options.get("stream_options")),
    }
    return next((name for name, is_asked in asked.items() if is_asked), None)


def _turns(prompt: Prompt, images: Sequence[ImageSource]) -> list[Json]:
    """The images go before the text of the last message."""
    if isinstance(images, str | bytes | os.PathLike | PilImage):
        raise InvalidRequestError("`images` takes a list. Write images=[image].", param="images")
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if not given or not all(isinstance(message, Mapping) for message in given):
        raise InvalidRequestError(
            "A prompt is a string or a list of OpenAI messages. For several prompts, call `chat_many`.",
            param="prompt",
        )
    turns = list(map(own_copy, given))
    if files := [file_part(image, f"images[{index}]") for index, image in enumerate(images)]:
        content = turns[-1].get("content") or []
        text = {"type": "text", "text": content} if isinstance(content, str) else content
        turns[-1]["content"] = [*files, *(text if isinstance(text, list) else [text])]
    return turns
