"""The process that downloads a model. It reports in JSON lines, and may be killed at any moment."""

import json
import os
import sys
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout

from vlplat import system
from vlplat.models import hub, modelscope
from vlplat.models.registry import MODELSCOPE
from vlplat.models.transfer import OnProgress
from vlplat.protocol.errors import VlplatError

CONFIG_ONLY = "--config-only"


class Provider(Protocol):
    MIRROR_VARIABLE: str

    def cached_config(self, source: str, /) -> Path | None: ...
    def cached_folder(self, source: str, with_code: bool = False, /) -> Path | None: ...
    def lock_file(self, source: str, /) -> Path: ...
    def download(self, source: str, config_only: bool, on_progress: OnProgress, /) -> Path: ...
    def explain(self, source: str, error: BaseException, /) -> str: ...


def provider_of(source: str) -> Provider:
    if source.startswith(MODELSCOPE):
        return modelscope
    return hub


def _report(**fields: object) -> None:
    os.write(sys.stdout.fileno(), f"{json.dumps(fields)}\n".encode())  # one write, since threads report too


def _wait_for_turn(lock: FileLock) -> None:
    """Two downloads of a model would write the same partial files. Waiting in silence would look stalled."""
    while not lock.is_locked:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            _report(done=0, total=0)


def _main(source: str, *flags: str) -> None:
    system.follow_parent()
    provider = provider_of(source)
    try:
        lock = FileLock(provider.lock_file(source))
        _wait_for_turn(lock)
        folder = provider.download(
            source, CONFIG_ONLY in flags, lambda done, total: _report(done=done, total=total)
        )
    except Exception as error:  # noqa: BLE001 (the parent raises it)
        _report(error=error.message if isinstance(error, VlplatError) else provider.explain(source, error))
        os._exit(1)  # other files may still be arriving, and must stop no later than the lock is freed
    lock.release()
    _report(folder=str(folder))


if __name__ == "__main__":
    _main(*sys.argv[1:])
