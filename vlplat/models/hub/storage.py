"""The downloads on this machine, the disk that they take, and deleting them."""

import errno
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import DeleteCacheStrategy, constants

from vlplat.models import gguf
from vlplat.models.hub import downloader, modelscope, selection
from vlplat.models.hub.repository import HubRef
from vlplat.models.registry import MODELSCOPE
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError

_PARTIAL = ".incomplete"
_WEIGHTS = (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".onnx", ".h5", ".msgpack")
_LOCK_SECONDS = 2.0  # a plan holds one for a moment


@dataclass
class StoredModel:
    """Every revision of one repository. Its methods read the disk."""

    source: str  # a hub id, with or without the ModelScope prefix
    folders: list[Path] = field(default_factory=list)
    derived: list[Path] = field(default_factory=list)  # its rounded weights and its previews

    def sizes(self) -> dict[str, int]:
        """By a mark of each folder that is the same wherever it is mounted, so that it is counted once."""
        sizes = {}
        for folder in [*self.folders, *self.derived]:
            with suppress(FileNotFoundError):
                status = folder.lstat()
                sizes[f"{folder.name}/{status.st_ino}/{status.st_ctime_ns}"] = sum(_files([folder]).values())
        return sizes

    def is_partial(self) -> bool:
        names = [path.name for path in _entries(self.folders)]
        return any(own.endswith(_PARTIAL) for own in names) or not any(
            own.endswith(_WEIGHTS) for own in names
        )

    def holds(self, paths: Collection[Path]) -> bool:
        """Whether deleting it would take away any of these, or what they link to."""
        roots = [root for folder in self.folders for root in (folder, folder.resolve())]
        real = {path.resolve() for path in paths}
        is_inside = any(path.is_relative_to(root) for path in {*paths, *real} for root in roots)
        return is_inside or not real.isdisjoint(_files(self.folders))

    def quantisation(self, choice: str) -> list[Path] | None:
        """The files of one GGUF model. None where it is the only one here, so that the rest can go too."""
        real = [folder for folder in self.folders if not folder.is_symlink()]
        snapshots = [own for folder in real for own in [*folder.glob("snapshots/*")] or [folder]]
        names = {path: path.relative_to(own).as_posix() for own in snapshots for path in _entries([own])}
        models = sorted(set(filter(gguf.is_model, names.values())))
        if not (matches := selection.gguf_models_named(choice, models)):
            return []
        if len(matches) > 1:
            raise VlplatError(selection.no_single_gguf(self.source, choice, matches, models), param="model")
        others = [name for name in names.values() if name.endswith(_WEIGHTS) and not gguf.has_suffix(name)]
        shards = gguf.shard_names(matches[0])
        return [path for path, name in names.items() if name in shards] if others or models[1:] else None

    def delete(self, only: list[Path] | None = None) -> int:
        """Gives the bytes that were freed. A link is deleted, and never what it leads to."""
        everything = [*self.folders, *self.derived]
        before = _files(everything)
        try:
            with self._locked() as locks:
                self._delete_all(locks) if only is None else self._delete_files(only)
            for folder in everything if only is None else ():
                _remove(folder)  # what held the locks; and the hub's client only logs what it cannot delete
        except OSError as error:
            raise VlplatError(
                f"{self.source} could not be deleted whole ({error}). Check who owns it, and try again.",
                500,
                "delete_failed",
            ) from error
        return sum(size for path, size in before.items() if not path.exists())

    @contextmanager
    def _locked(self) -> Iterator[list[Path]]:
        lock = downloader.repository_of(HubRef(self.source)).lock_file()
        paths = [lock, lock.with_name(f"{lock.name}.metadata")]
        with ExitStack() as held:
            try:
                for path in paths:
                    held.enter_context(lock_for_deleting(path, _LOCK_SECONDS))
            except Timeout:
                message = f"{self.source} is being downloaded. Stop that or let it finish, and try again."
                raise VlplatError(message, 409, "download_in_use") from None
            yield paths

    def _delete_all(self, locks: list[Path]) -> None:
        real = [folder for folder in self.folders if not folder.is_symlink()]
        if self.source.startswith(MODELSCOPE):
            for path in (path for folder in real for path in folder.iterdir() if path != locks[0].parent):
                _remove(path)
        else:
            _delete_from_hub_cache(repos=real)

    def _delete_files(self, files: list[Path]) -> None:
        if self.source.startswith(MODELSCOPE):
            for path in files:
                _remove(path)
            return
        links = {path: path.parent / path.readlink() for path in _entries(self.folders) if path.is_symlink()}
        targets = {path: Path(os.path.normpath(target)) for path, target in links.items()}
        kept = {target for path, target in targets.items() if path not in files}
        blobs = {targets[path] for path in files if path in targets} - kept
        for path in files:
            _remove(path)
        _delete_from_hub_cache(blobs=[own for own in blobs if own.parent.parent in self.folders])


def stored_models() -> dict[str, StoredModel]:
    """By source. Those of other programs that share Hugging Face's cache are among them."""
    found: dict[str, StoredModel] = {}
    for folder in Path(constants.HF_HUB_CACHE).glob("models--*--*"):
        source = folder.name.removeprefix("models--").replace("--", "/")
        found[source] = StoredModel(source, [folder])
    for folder in modelscope.store().glob("*/*/"):
        source = f"{MODELSCOPE}{folder.parent.name}/{folder.name.partition('@')[0]}"
        found.setdefault(source, StoredModel(source)).folders.append(folder)
    for root in (settings.rounded_weights(), settings.previews()):
        for record in root.glob(f"*/{settings.MADE_FROM}"):
            with suppress(OSError, ValueError):  # it is being written, or evicted
                origins = [Path(own) for own in json.loads(record.read_bytes())]
                for model in found.values():
                    if any(own.is_relative_to(f.resolve()) for own in origins for f in model.folders):
                        model.derived.append(record.parent)
    return found


@contextmanager
def lock_for_deleting(path: Path, seconds: float = -1) -> Iterator[None]:
    """A full disk may have no room for the lock's file. Then nobody holds it, and deleting goes on."""
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(path, timeout=seconds))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        yield


def _delete_from_hub_cache(repos: Collection[Path] = (), blobs: Collection[Path] = ()) -> None:
    """`delete_revisions` goes by commit, which a fork shares, and passes over a partial download."""
    DeleteCacheStrategy(
        expected_freed_size=0,
        blobs=frozenset(blobs),
        refs=frozenset(),
        repos=frozenset(repos),
        snapshots=frozenset(),
        cache_dir=Path(constants.HF_HUB_CACHE),
    ).execute()


def _entries(folders: Collection[Path]) -> Iterator[Path]:
    for folder in (folder for folder in folders if not folder.is_symlink()):
        for parent, _, names in os.walk(folder):
            yield from (Path(parent, name) for name in names)


def _files(folders: Collection[Path]) -> dict[Path, int]:
    """Sizes by real path. Of links, only those count that lead to the blobs which repositories share."""
    shared, files = Path(constants.HF_HUB_CACHE, "blobs").resolve(), {}
    for path in _entries(folders):
        with suppress(OSError):  # it has been renamed, or is a link to nothing
            if (real := path.resolve()).is_relative_to(shared) or not path.is_symlink():
                files[real] = real.stat().st_size
    return files


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
