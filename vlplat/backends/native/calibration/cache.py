"""Rounded layers on disk: a folder for each model, and a file for each layer."""

import errno
import hashlib
import json
import logging
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors.torch import load, save

from vlplat.protocol import settings

logger = logging.getLogger(__name__)

_DISK_SHARE = 0.1  # that all the models' folders may take, unless one alone takes more
_LEFT_FREE = 2**30  # bytes, for the state and the logs
_CHECKSUM_BYTES = 4
_LOCK = "lock"


class DamagedLayerError(Exception):
    """Its file is not as it was written."""


def identity(files: Iterable[Path], *facts: object) -> str:
    """Hashing the weights would take as long as reading them. No copy or save keeps a file's `ctime`."""
    stats = [(path.resolve(), path.stat()) for path in files]
    marks = [(str(path), own.st_size, own.st_mtime_ns, own.st_ctime_ns) for path, own in stats]
    return hashlib.sha256(json.dumps([marks, facts], sort_keys=True).encode()).hexdigest()[:32]


class LayerCache:
    """Anyone may read. Only the holder of `lock` writes, and a file appears whole or not at all."""

    def __init__(self, key: str) -> None:
        self.folder = settings.rounded_weights() / key
        self.lock = FileLock(self.folder / _LOCK)

    def check(self, index: int) -> bytes:
        """Gives the file's tensors, still serialised."""
        with self._path(index).open("rb") as file:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        if checksum != self._checksum(index, content):
            raise DamagedLayerError(f"{self._path(index)} fails its checksum")
        return content

    def read(self, index: int) -> dict[str, torch.Tensor]:
        return load(self.check(index))

    def write(self, index: int, tensors: dict[str, torch.Tensor]) -> None:
        content, partial = save(tensors), self.folder / "partial"
        self._make_room(len(content))
        try:
            with partial.open("wb") as file:
                file.writelines([self._checksum(index, content), content])
            partial.replace(self._path(index))
        finally:
            partial.unlink(missing_ok=True)

    def count(self) -> int:
        return len(list(self.folder.glob("layer-*")))

    def mark_used(self, checkpoints: Iterable[Path]) -> None:
        """Deleting the download of one of those folders deletes this too."""
        with suppress(OSError):  # nothing is evicted from a disk that cannot be written either
            folders = [str(folder.resolve()) for folder in checkpoints]
            (self.folder / settings.MADE_FROM).write_text(json.dumps(folders))
            os.utime(self.folder)

    def _path(self, index: int) -> Path:
        return self.folder / f"layer-{index}"

    def _checksum(self, index: int, content: bytes) -> bytes:
        place = zlib.crc32(f"{self.folder.name}/{index}".encode())
        return zlib.crc32(content, place).to_bytes(_CHECKSUM_BYTES)

    def _make_room(self, size: int) -> None:
        """The least recently used models go first."""
        folders = dict(_usage(self.folder.parent))
        held = size + sum(bytes_held for _, bytes_held in folders.values())
        for folder in sorted(folders.keys() - {self.folder}, key=folders.__getitem__):
            disk = shutil.disk_usage(self.folder)
            if held <= _DISK_SHARE * disk.total and disk.free - size >= _LEFT_FREE:
                break
            with suppress(Timeout), FileLock(folder / _LOCK, blocking=False):  # or it is being written
                logger.info("Removing %s to make room", folder)
                shutil.rmtree(folder, ignore_errors=True)
                held -= folders[folder][1]
        if shutil.disk_usage(self.folder).free - size < _LEFT_FREE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _usage(root: Path) -> Iterator[tuple[Path, tuple[float, int]]]:
    """Each model's folder, with when it was last used and its bytes."""
    for folder in root.glob("*/"):
        with suppress(FileNotFoundError):  # another replica is changing it
            yield folder, (folder.stat().st_mtime, sum(path.stat().st_size for path in folder.iterdir()))
