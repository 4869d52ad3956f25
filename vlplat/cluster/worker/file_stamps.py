"""Telling whether a checkpoint's files have changed since a replica loaded them."""

import hashlib
from contextlib import suppress
from pathlib import Path

from vlplat.models.gguf import is_gguf, projectors_of
from vlplat.models.parts import Parts

# Notes, logs and pictures beside a checkpoint are no part of the model.
_SUFFIXES = {".json", ".safetensors", ".bin", ".jinja", ".model", ".tiktoken", ".txt", ".py"}
_DIGESTED = (".safetensors", ".bin", ".gguf", "config.json", "tokenizer.json", ".jinja", "template.json")
_SAMPLES, _SAMPLE_BYTES = 512, 1024


class FileStamps:
    """Each file's size and time of change. Every method reads the disk."""

    def __init__(self, parts: Parts) -> None:
        model = parts.model
        self._folders = [] if is_gguf(model) else [model, *filter(None, [parts.adapter])]
        self._named = [*parts.processor_files().values()] if self._folders else [model, *projectors_of(model)]
        self._loaded = self._read()

    def changed(self) -> list[str]:
        """The names of those that were edited, added or removed."""
        return sorted({name for name, _, _ in self._loaded ^ self._read()})

    def digest(self) -> str:
        """Of pieces from all over each file: quick for any size, and the same for a copy elsewhere."""
        digest = hashlib.blake2b(digest_size=12)
        for path in sorted((p for p in self._paths() if p.name.endswith(_DIGESTED)), key=lambda p: p.name):
            with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:  # the loader reports it
                size = path.stat().st_size
                digest.update(repr((path.name, size)).encode(errors="replace"))
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    def _paths(self) -> list[Path]:
        listed = (path for folder in self._folders for path in folder.glob("[!.]*"))
        return [*self._named, *(path for path in listed if path.suffix in _SUFFIXES)]

    def _read(self) -> set[tuple[str, int, int]]:
        stamps = set()
        for path in self._paths():
            with suppress(FileNotFoundError):  # it then shows as removed
                status = path.stat()
                stamps.add((path.name, status.st_size, status.st_mtime_ns))
        return stamps
