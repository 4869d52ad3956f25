"""A GGUF model and the vision projector beside it. Only their headers are read.

The `gguf` package makes an array of every string, which takes it seconds for a vocabulary.
"""

import mmap
import re
import struct
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from vlplat.protocol.errors import launch_error

_SCALARS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))  # struct's letters, by GGUF's type
_STRING, _ARRAY = 8, 9
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


def is_gguf(path: str | Path) -> bool:
    return str(path).lower().endswith(".gguf") and not Path(path).is_dir()


@dataclass(frozen=True)
class Header:
    path: Path
    fields: dict[str, Any]
    tensor_bytes: dict[str, int]

    def number(self, key: str, otherwise: int | None = None) -> int:
        value = self.fields.get(key, otherwise)
        value = max(value, default=None) if isinstance(value, list) else value  # one for each layer
        if not isinstance(value, int):
            raise launch_error(f"{self.path} does not state {key}. Convert the model again.")
        return value


def projectors_of(model: Path) -> list[Path]:
    """The one whose name is most like the model's first."""
    if not model.is_file():
        raise launch_error(f"There is no file {model}. Check the path.")
    if _is_projector(model):
        raise launch_error(f"{model} is a vision projector. Launch the model's own .gguf, beside it.")
    if not (
        found := sorted(path for path in model.parent.iterdir() if is_gguf(path) and _is_projector(path))
    ):
        raise launch_error(
            f"{model} has no mmproj*.gguf beside it, and so cannot see. Put its vision projector there."
        )
    return sorted(found, key=lambda path: -SequenceMatcher(None, model.stem, path.stem).ratio())


def read_model(path: Path) -> Header:
    """With the tensors of all its shards."""
    shard = _SHARD.search(path.name)
    if shard and int(shard[1]) != 1:
        raise launch_error(f"{path} is a later shard. Launch the one named -00001-of-{shard[2]}.gguf.")
    first = read_header(path)
    for number in range(2, int(shard[2]) + 1) if shard else ():
        name = _SHARD.sub(rf"-{number:05}-of-\2.gguf", path.name)
        first.tensor_bytes.update(read_header(path.with_name(name)).tensor_bytes)
    return first


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Reader(data).header(path)
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        OverflowError,
        RecursionError,
        struct.error,
    ) as error:
        raise launch_error(
            f"{path} cannot be read as GGUF ({error}). It may be cut short, or a Git LFS pointer. Fetch it "
            "again."
        ) from error


def _is_projector(path: Path) -> bool:
    return "mmproj" in path.name.lower()


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at = data, 0

    def header(self, path: Path) -> Header:
        magic, version, tensors, count = self._take("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it does not begin as one")
        fields = {self._value(_STRING): self._value(*self._take("I")) for _ in range(count)}
        offsets = {}
        for _ in range(tensors):
            name, [axes] = self._value(_STRING), self._take("I")
            *_, offsets[name] = self._take(f"{axes}QIQ")
        names = sorted(offsets, key=offsets.__getitem__)
        ends = [*(offsets[name] for name in names[1:]), len(self._data) - self._at]
        if names and ends[-1] <= offsets[names[-1]]:
            raise ValueError("its last tensors are missing")
        return Header(
            path, fields, {name: end - offsets[name] for name, end in zip(names, ends, strict=False)}
        )

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            [length] = self._take("Q")
            self._at += length
            return self._data[self._at - length : self._at].decode(errors="replace")
        if kind != _ARRAY:
            return self._take(_SCALARS[kind])[0]
        kind, count = self._take("IQ")
        if kind in _SCALARS:
            return list(self._take(f"{count}{_SCALARS[kind]}"))
        return [self._value(kind) for _ in range(count)]
