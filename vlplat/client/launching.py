"""The body of a launch, with the files that its options name."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from vlplat.client.errors import InvalidRequestError, NotFoundError
from vlplat.client.media.files import local_path
from vlplat.protocol.chat import Json

_SIGNS = ("*config.json", "checkpoint-*", "*/checkpoint-*")  # of a model, an adapter or a training run


def model_ref(model: str | os.PathLike[str]) -> str:
    """The server has another working folder, so a checkpoint's path is made absolute."""
    ref, path = os.fspath(model), local_path(model)
    is_checkpoint = os.path.isdir(path) and any(any(path.glob(own)) for own in _SIGNS)  # noqa: PTH112
    is_path = not isinstance(model, str) or ref.startswith((".", "~")) or is_checkpoint
    return os.path.abspath(path) if is_path else ref  # noqa: PTH100 (a link keeps its own name)


def launch_body(model: str | os.PathLike[str], name: str | None, options: Mapping[str, Any]) -> Json:
    return {"model_name": model_ref(model), "model_uid": name, **options_json(options)}


def options_json(options: Mapping[str, Any]) -> Json:
    body = dict(options)
    for option in ("lora", "processor"):
        if body.get(option) and isinstance(body[option], str | os.PathLike):
            body[option] = model_ref(body[option])
    if isinstance(template := body.get("chat_template"), os.PathLike):
        body["chat_template"] = _read_template(local_path(template))
    if isinstance(device_map := body.get("device_map"), os.PathLike):
        body["device_map"] = _read_device_map(local_path(device_map))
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
        raise InvalidRequestError(
            f"Cannot read the device map {path}: {error.strerror}. Check the path."
        ) from error
    except ValueError as error:
        raise InvalidRequestError(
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
        raise InvalidRequestError(
            f"Cannot read the template {path}: {error.strerror}. Check the path."
        ) from error
    except (ValueError, AttributeError) as error:
        raise InvalidRequestError(
            f"Cannot read the template {path} ({error}). Save it as Jinja, in UTF-8."
        ) from error
    if not isinstance(template, str):
        raise InvalidRequestError(
            f'{path} has no "chat_template" text. Give a Jinja file, or JSON with that key.'
        )
    return template


def model_path(name: str, suffix: str = "") -> str:
    if not name.strip(".") or "/" in name or not name.isprintable():
        message = f"No model can be named {name!r}. `vlplat list` shows the names."
        raise NotFoundError(message, 404, "model_not_found")
    return f"/v1/models/{quote(name, safe='')}{suffix}"
