"""The inputs of `embed` and `rerank`, from what a caller has in hand."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from vlplat.client.errors import InvalidRequestError
from vlplat.client.media.files import ImageSource, PilImage
from vlplat.client.media.parts import file_part, file_parts, own_copy
from vlplat.protocol.chat import Json

Input = ImageSource | Mapping[str, Any]

_FILE_FIELDS = {"image": "image_url", "file": "file", "video": "video_url"}


def input_json(given: Input) -> str | Json:
    """A string is always text, so that no document is read as a path. Local files are read."""
    if isinstance(given, str):
        return given
    if not isinstance(given, Mapping):
        given = {"content": [file_part(given)]}
    own = own_copy({"content": [given]} if "type" in given else given)
    for part in file_parts([own]):
        part.inline()
    for name in own.keys() & _FILE_FIELDS.keys():
        if name == "video" or not isinstance(own[name], list | tuple):
            own[name] = _inlined(name, own[name])
        else:
            own[name] = [_inlined(name, file) for file in own[name]]
    return own


def inputs_json(given: Sequence[Input], param: str) -> list[str | Json]:
    if isinstance(given, str | bytes | os.PathLike | Mapping | PilImage):
        raise InvalidRequestError(f"`{param}` takes a list. Put the one in brackets.", param=param)
    return list(map(input_json, given))


def _inlined(name: str, file: object) -> object:
    """With the options beside it, if it is an object that has some."""
    kind, key = _FILE_FIELDS[name], "file_data" if name == "file" else "url"
    turn = own_copy({"content": [{"type": kind, kind: file if isinstance(file, Mapping) else {key: file}}]})
    for part in file_parts([turn]):
        part.inline()
    return file if file is None else turn["content"][0][kind]
