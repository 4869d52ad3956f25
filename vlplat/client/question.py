"""The body of a chat request, from what a caller has in hand."""

import base64
import io
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

from vlplat.client.errors import InvalidRequestError
from vlplat.client.schema import Schema, response_format
from vlplat.protocol.chat import Json
from vlplat.protocol.errors import VlplatError


@runtime_checkable
class Picture(Protocol):
    """A PIL image."""

    def save(self, fp: Any, format: str | None = None, **params: Any) -> None: ...

    def getexif(self) -> Any: ...


ImageSource = str | os.PathLike[str] | bytes | Picture
Prompt = str | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Question:
    model: str
    prompt: Prompt
    images: Sequence[ImageSource]
    detail: str | None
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
        detail: str | None = None,
        system: str | None = None,
        schema: Schema[Any] | None = None,
        **options: Any,
    ) -> Self:
        if schema is not None and options.get("response_format") is not None:
            raise InvalidRequestError("`schema` sets `response_format`. Give one of them.", param="schema")
        return cls(model, prompt, images, detail, system, schema, options)

    def body(self) -> Json:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        body = {"model": self.model, "messages": opening + messages(self.prompt, self.images, self.detail)}
        held = {} if self.schema is None else {"response_format": response_format(self.schema)}
        return body | self.options | held


def messages(prompt: Prompt, images: Sequence[ImageSource], detail: str | None) -> list[Json]:
    """The images go before the text of the last message."""
    if isinstance(images, str | bytes | os.PathLike | Picture):
        raise InvalidRequestError("`images` takes a list. Write images=[image].", param="images")
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if not given or not all(isinstance(message, Mapping) for message in given):
        raise InvalidRequestError(
            "A prompt is a string or a list of OpenAI messages. For several questions, call `chat_many`.",
            param="prompt",
        )
    turns: list[Json] = [dict(message) for message in given]
    if files := [file_part(image, detail) for image in images]:
        content = turns[-1].get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        turns[-1]["content"] = [*files, *parts]
    return turns


def is_url(image: str) -> bool:
    return bool(re.match(r"https?://|data:", image, re.IGNORECASE))


def local_path(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for a name like ~draft.png)


def file_part(image: ImageSource, detail: str | None = None) -> Json:
    """It takes a PDF or a video too."""
    file = {"detail": detail} if detail else {}
    if isinstance(image, str) and is_url(image):
        return {"type": "file", "file": file | {"file_data": image}}
    if isinstance(image, str | os.PathLike):
        file["filename"] = Path(image).name
    # The server tells the format from the bytes.
    file["file_data"] = "data:application/octet-stream;base64," + base64.b64encode(_read(image)).decode()
    return {"type": "file", "file": file}


def name_file(error: VlplatError, body: Json) -> None:
    """The server knows a file by its place in the request, and the caller by its name."""
    place = re.match(r"messages\[(\d+)\]\.content\[(\d+)\]", error.param or "")
    if place and error.code == "invalid_image":
        file = body["messages"][int(place[1])]["content"][int(place[2])].get("file")
        if isinstance(file, Mapping) and file.get("filename"):
            error.message = error.message.replace(f"at {error.param}", str(file["filename"]), 1)


def _read(image: ImageSource) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, str | os.PathLike):
        try:
            return local_path(image).read_bytes()
        except (OSError, ValueError) as error:  # the second is for a name with a NUL
            cause = getattr(error, "strerror", error)
            raise _bad_image(f"Cannot read the image {str(image)[:200]}: {cause}. Check the path.") from error
    if not isinstance(image, Picture):
        raise _bad_image(f"An image is a path, bytes, a PIL image or a URL, not {type(image).__name__}.")
    file = io.BytesIO()
    try:
        if getattr(image, "mode", "") in ("1", "L", "LA", "P", "RGB", "RGBA"):
            image.save(file, "PNG", exif=image.getexif(), compress_level=1)
        else:  # PNG has no CMYK or floats; TIFF has, but is not compressed
            image.save(file, "TIFF", exif=image.getexif())
    except (OSError, ValueError) as error:
        raise _bad_image(f'Cannot encode a PIL image: {error}. Send its file, or convert("RGB").') from error
    return file.getvalue()


def _bad_image(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, code="invalid_image", param="images")
