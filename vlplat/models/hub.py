"""The Hugging Face hub and its cache. Run as a module, it downloads a model and reports in JSON lines."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout
from huggingface_hub import HfApi, constants, errors, snapshot_download, try_to_load_from_cache
from huggingface_hub.hf_api import RepoFile

from vlplat import system
from vlplat.models.checkpoint import GPTQ_WEIGHTS, Checkpoint
from vlplat.models.registry import load_registry
from vlplat.protocol.errors import VlplatError

CONFIG_ONLY = "--config-only"

_METADATA = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_CODE = ["*.py", "*.ttf"]  # for the remote-code backend; bundled code has been seen to need its font
_report_lock = threading.Lock()


def cached_config(hub_id: str) -> Path | None:
    """The cached snapshot, if it holds a config."""
    try:
        config = try_to_load_from_cache(hub_id, "config.json")
    except errors.HFValidationError as error:
        raise VlplatError(f"{hub_id!r} is not a hub id: {error}", 400, "unknown_model") from error
    return Path(config).parent if isinstance(config, str) else None


def cached_folder(hub_id: str, with_code: bool = False) -> Path | None:
    """The cached snapshot, if it holds all that a launch needs."""
    if (folder := cached_config(hub_id)) is None:
        return None
    checkpoint = Checkpoint(folder)
    if checkpoint.missing_files(load_registry().family_of(checkpoint.config).has_processor):
        return None
    if with_code or not checkpoint.has_chat_template():  # the download that brings those may be cut short
        wanted = _METADATA + _CODE * with_code
        try:
            snapshot_download(hub_id, local_files_only=True, allow_patterns=wanted, ignore_patterns="*/*")
        except (errors.LocalEntryNotFoundError, errors.IncompleteSnapshotError):
            return None
    return checkpoint.folder


def _report(**fields: object) -> None:
    with _report_lock:
        print(json.dumps(fields), flush=True)


@contextmanager
def _turn_to_download(hub_id: str) -> Iterator[None]:
    """Behind another download of the model, the hub's client would wait in silence and look stalled."""
    lock = FileLock(Path(constants.HF_HUB_CACHE, ".locks", f"vlplat--{hub_id.replace('/', '--')}.lock"))
    while not lock.is_locked:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            _report(done=0, total=0)
    try:
        yield
    finally:
        lock.release()


def _download(hub_id: str, config_only: bool) -> str:
    sizes = {file.path: file.size for file in HfApi().list_repo_tree(hub_id) if isinstance(file, RepoFile)}
    if "config.json" not in sizes:
        raise VlplatError(f"{hub_id} has no config.json. Launch a checkpoint in transformers format.")

    def matching(*patterns: str) -> list[str]:
        return [name for name in sizes if any(fnmatch(name, pattern) for pattern in patterns)]

    weights = matching("model*.safetensors") or matching("pytorch_model*.bin") or matching(GPTQ_WEIGHTS)
    # Metadata first: a snapshot that has all its weights then has everything.
    stages = [names for names in (matching(*_METADATA, *_CODE), weights) if names]
    if config_only:  # with the code, since a backend looks for it
        stages = [matching("*config.json", "*.py")]
    total = sum(sizes[name] for names in stages for name in names)
    for names in stages:
        cached = [name for stage in stages for name in stage if _is_cached(hub_id, name)]
        bars = _progress_bars(sum(sizes[name] for name in cached), total)
        folder = snapshot_download(hub_id, allow_patterns=names, tqdm_class=bars)
    _report(done=total, total=total)
    return folder


def _is_cached(hub_id: str, name: str) -> bool:
    return isinstance(try_to_load_from_cache(hub_id, name), str)


def _progress_bars(done_before: int, total: int) -> Any:
    """A tqdm class for the hub's client, which counts the same bytes on more than one bar."""
    from huggingface_hub.utils.tqdm import tqdm

    furthest, reported_at = 0, 0.0
    _report(done=done_before, total=total)

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]
            self.counts_bytes, self.counted = kwargs.get("unit") == "B", 0

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest, reported_at
            self.counted += int(n or 0)
            if self.counts_bytes and n and time.monotonic() - reported_at > 0.1:
                furthest, reported_at = max(furthest, self.counted), time.monotonic()
                _report(done=min(total, done_before + furthest), total=total)

    return Bar


def _explain(hub_id: str, error: BaseException) -> str:
    if isinstance(error, VlplatError):
        return error.message
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    otherwise = "or launch a folder that holds the checkpoint."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{hub_id} is not in the cache, and HF_HUB_OFFLINE is set. Unset it, {otherwise}"
    if isinstance(error, errors.GatedRepoError):
        return f"{hub_id} is gated. Accept its terms on the hub and set HF_TOKEN, {otherwise}"
    if isinstance(error, errors.HfHubHTTPError):
        return (
            f"{constants.ENDPOINT} refused {hub_id} (HTTP {error.response.status_code}). Check the name, set "
            f"HF_TOKEN if the model is private or gated, set HF_ENDPOINT to a mirror, {otherwise}"
        )
    return (
        f"The download of {hub_id} from {constants.ENDPOINT} failed ({type(error).__name__}: {error}). "
        f"Check the network and the disk, set HF_ENDPOINT to a mirror, {otherwise}"
    )


def _abandon(*_: object) -> None:
    """The hub's client never returns to a partial file, so it would only fill the disk."""
    for file in psutil.Process().open_files():
        if file.path.endswith(".incomplete"):
            Path(file.path).unlink(missing_ok=True)
    os._exit(1)


def _main(hub_id: str, *flags: str) -> None:
    system.follow_parent()
    signal.signal(signal.SIGTERM, _abandon)
    # Progress comes once a chunk; at the client's 10 MiB, a slow line would look stalled.
    constants.DOWNLOAD_CHUNK_SIZE = 2**18
    try:
        with _turn_to_download(hub_id):
            _report(folder=_download(hub_id, CONFIG_ONLY in flags))
    except Exception as error:  # noqa: BLE001 (the parent raises it)
        _report(error=_explain(hub_id, error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
