"""Building requests and reading replies. No I/O to the server happens here."""

import base64
import io
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote

import httpx

from vlplat.protocol.errors import VlplatError

Json = dict[str, Any]


class Picture(Protocol):
    """A PIL image."""

    def save(self, fp: Any, format: str | None = None, **params: Any) -> None: ...

    def getexif(self) -> Any: ...


ImageSource = str | os.PathLike[str] | bytes | Picture
Prompt = str | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    image_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: str
    usage: Usage
    raw: Json = field(repr=False)  # the whole chat completion


def model_path(name: str, suffix: str = "") -> str:
    if not name.strip(".") or "/" in name:
        raise VlplatError(
            f"No model can be named {name!r}. `vlplat list` shows the names.", 404, "model_not_found"
        )
    return f"/v1/models/{quote(name, safe='')}{suffix}"


def model_ref(model: str | os.PathLike[str]) -> str:
    """The server has another working folder, so a checkpoint's path is made absolute."""
    ref, path = os.fspath(model), _path(model)
    is_path = not isinstance(model, str) or ref.startswith((".", "~")) or os.path.isfile(path / "config.json")  # noqa: PTH113
    return os.path.abspath(path) if is_path else ref  # noqa: PTH100 (a link keeps its own name)


def launch_body(model: str | os.PathLike[str], name: str | None, options: Mapping[str, Any]) -> Json:
    body = {"model_name": model_ref(model), "model_uid": name, **options}
    if isinstance(template := body.get("chat_template"), os.PathLike):
        body["chat_template"] = _read_template(_path(template))
    if isinstance(device_map := body.get("device_map"), os.PathLike):
        body["device_map"] = _read_device_map(_path(device_map))
    return body


def _read_device_map(path: Path) -> Json:
    """A JSON object of modules and devices, or the whole of a plan."""

    def no_repeats(pairs: list[tuple[str, Any]]) -> Json:
        if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
            raise ValueError(f"it names {repeated[0]!r} twice")
        return dict(pairs)

    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=no_repeats)
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
    except OSError as error:
        raise VlplatError(f"Cannot read the device map {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise VlplatError(
            f"Cannot read the device map {path}: {error}. `vlplat plan --json` prints one to start from."
        ) from error
    device_map: Json = content.get("device_map", content)
    return device_map


def _read_template(path: Path) -> str:
    """Jinja, or one of the JSON files that a checkpoint keeps its template in."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        template = json.loads(text).get("chat_template") if path.suffix.lower() == ".json" else text
    except OSError as error:
        raise VlplatError(f"Cannot read the template {path}: {error.strerror}. Check the path.") from error
    except (ValueError, AttributeError) as error:
        raise VlplatError(
            f"Cannot read the template {path} ({error}). Save it as Jinja, in UTF-8."
        ) from error
    if not isinstance(template, str):
        raise VlplatError(f'{path} has no "chat_template" text. Give a Jinja file, or JSON with that key.')
    return template


def _path(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for a name like ~draft.png)


def image_part(image: ImageSource, detail: str | None = None) -> Json:
    """A file part, which takes a PDF or a video too."""
    if isinstance(image, str) and re.match(r"https?://|data:", image, re.IGNORECASE):
        url = image
    else:  # the server tells the format from the bytes
        url = "data:application/octet-stream;base64," + base64.b64encode(_file_bytes(image)).decode()
    return {"type": "file", "file": {"file_data": url} | ({"detail": detail} if detail else {})}


def _file_bytes(image: ImageSource) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        try:
            return _path(image).read_bytes()
        except OSError as error:
            message = f"Cannot read the image {str(image)[:200]}: {error.strerror}. Check the path."
            raise VlplatError(message, code="invalid_image") from error
    file = io.BytesIO()
    # PNG has no CMYK or floats; TIFF takes every mode, but is not compressed.
    kind = "PNG" if getattr(image, "mode", "") in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF"
    image.save(file, kind, exif=image.getexif())
    return file.getvalue()


def chat_body(
    model: str, prompt: Prompt, images: Sequence[ImageSource], detail: str | None, options: Json
) -> Json:
    """The images go before the text of the last message."""
    if isinstance(images, str | bytes | os.PathLike) or hasattr(images, "getexif"):
        raise VlplatError("`images` takes a list. Write images=[image].")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(m) for m in prompt]
    if images and messages:
        content = messages[-1].get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        messages[-1]["content"] = [*(image_part(image, detail) for image in images), *parts]  # type: ignore[assignment]
    return {"model": model, "messages": messages} | options


def read_reply(completion: Json) -> Reply:
    choice, usage = completion["choices"][0], completion["usage"]
    details = usage["prompt_tokens_details"]
    counts = Usage(
        usage["prompt_tokens"], usage["completion_tokens"], details["image_tokens"], details["cached_tokens"]
    )
    return Reply(choice["message"]["content"] or "", choice["finish_reason"], counts, completion)


def read_stream_line(line: str) -> str | None:
    """The text that a line of a stream adds, or None at the stream's end."""
    if not line.startswith("data: "):
        return ""
    if line == "data: [DONE]":
        return None
    chunk = json.loads(line.removeprefix("data: "))
    if "error" in chunk:
        raise _error(chunk["error"], 500)
    return "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])


def read_error(response: httpx.Response) -> VlplatError:
    try:
        return _error(response.json()["error"], response.status_code)
    except (ValueError, LookupError, TypeError):
        message = (
            f"{response.url} answered {response.status_code}, and not as vlplat does. Check the endpoint."
        )
        return VlplatError(message, response.status_code, "unexpected_reply")


def _error(fields: Json, status: int) -> VlplatError:
    return VlplatError(fields["message"], status, fields["code"], fields["param"])
