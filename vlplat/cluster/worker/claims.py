"""Which launches read files on this machine, told to every process of the same home.

A claim is a file, which counts while its lock is held. So none outlives its process.
"""

import asyncio
import json
import logging
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from vlplat.models.hub.storage import lock_for_deleting
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import Launch

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 0.1


class Claim(BaseModel):
    """It holds no other option of its launch, since those can be secret."""

    name: str
    source: str
    revision: str | None = None
    lora: str | None = None
    processor: str | None = None
    commit: str | None = None
    part_commits: dict[str, str] = {}

    @classmethod
    def of(cls, launch: Launch, commit: str | None, part_commits: dict[str, str]) -> "Claim":
        named = launch.options.model_dump(include={"revision", "lora", "processor"})
        return cls(name=launch.name, source=launch.source, commit=commit, part_commits=part_commits, **named)


class HeldClaim:
    def __init__(self) -> None:
        self._path = _folder() / f"{uuid.uuid4().hex}.json"
        self._lock = FileLock(self._path.with_suffix(".lock"))

    async def publish(self, claim: Claim) -> None:
        """It waits while a download is being deleted. No thread does that, as it could outlive `release`."""
        try:
            while True:
                with suppress(Timeout), FileLock(_guard(), blocking=False):
                    self._lock.acquire()
                    (draft := self._path.with_suffix(".draft")).write_text(json.dumps(claim.model_dump()))
                    draft.replace(self._path)
                    return
                await asyncio.sleep(_WAIT_SECONDS)
        except OSError as error:  # a full disk must not stop a model
            logger.error("Cannot record that %s uses its files: %s", claim.name, error)

    def release(self) -> None:
        self._lock.release(force=True)
        _discard(self._path)


@contextmanager
def held_claims() -> Iterator[list[Claim]]:
    """No other is published until the block ends."""
    with ExitStack() as held:
        try:
            held.enter_context(lock_for_deleting(_guard()))
        except OSError as error:
            message = f"{_folder()} cannot be written ({error}). Check who owns it, and try again."
            raise VlplatError(message, 500, "delete_failed") from error
        yield current_claims()


def current_claims() -> list[Claim]:
    claims = []
    for path in _folder().glob("*.json"):
        try:
            with FileLock(path.with_suffix(".lock"), blocking=False):
                pass
            _discard(path)
        except OSError:  # its lock is held, or is another user's
            with suppress(FileNotFoundError):  # it is being released
                claims.append(Claim(**json.loads(path.read_bytes())))
    return claims


def _folder() -> Path:
    return settings.home() / "in-use"


def _guard() -> Path:
    return _folder() / "guard"


def _discard(path: Path) -> None:
    with suppress(OSError):  # with no lock held, it counts for nothing
        path.unlink(missing_ok=True)
        path.with_suffix(".lock").unlink(missing_ok=True)
