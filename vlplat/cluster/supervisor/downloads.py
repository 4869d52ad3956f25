"""Listing and deleting downloads, over all the workers or on this machine alone."""

import asyncio
import difflib
import socket
import sqlite3
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vlplat.cluster.supervisor.deployment import Deployment
from vlplat.cluster.supervisor.store import read_models
from vlplat.cluster.worker import disk
from vlplat.cluster.worker.claims import Claim
from vlplat.models.registry import load_registry
from vlplat.protocol import settings
from vlplat.protocol.api.downloads import DeletedDownload, Download, Downloads
from vlplat.protocol.errors import VlplatError


@dataclass(frozen=True)
class DownloadManager:
    workers: Sequence[str]
    list_on: Callable[[str, str | None], Awaitable[list[disk.LocalDownload]]]  # a worker, and any one source
    delete_on: Callable[[str, str], Awaitable[int]]
    absent: Sequence[str] = ()  # workers that are known, and have not been heard from

    @classmethod
    def of_this_machine(cls, launched: Sequence[Claim]) -> "DownloadManager":
        return cls(
            [socket.gethostname()],
            lambda _, source: asyncio.to_thread(disk.list_downloads, launched, source),
            lambda _, source: asyncio.to_thread(disk.delete_download, launched, source),
        )

    async def describe(self, source: str | None = None) -> Downloads:
        replies = await asyncio.gather(
            *(self.list_on(w, source) for w in self.workers), return_exceptions=True
        )
        copies, unreachable = defaultdict[str, dict[str, disk.LocalDownload]](dict), list(self.absent)
        for worker, reply in zip(self.workers, replies, strict=True):
            if _is_unreachable(reply):
                unreachable.append(worker)
            elif isinstance(reply, BaseException):
                raise reply
            else:
                for copy in reply:
                    copies[copy.source][worker] = copy
        downloads = [
            Download(
                source=name,
                size_bytes=sum({mark: n for copy in own.values() for mark, n in copy.sizes.items()}.values()),
                partial=all(copy.is_partial for copy in own.values()),
                workers=sorted(own),
                used_by=sorted({user for copy in own.values() for user in copy.used_by}),
            )
            for name, own in sorted(copies.items())
        ]
        return Downloads(downloads=downloads, unreachable=sorted(unreachable))

    async def delete(self, ref: str) -> DeletedDownload:
        """All are asked before any deletes. They then take turns, since some may share a disk."""
        source = load_registry().resolve(ref).location
        if Path(source).is_absolute():
            raise VlplatError(
                f"{source} is a path, and only downloads are deleted. Name one by its hub id.",
                param="model",
            )
        found = await self.describe(source)
        if not found.downloads:
            raise await self._not_downloaded(source)
        [download] = found.downloads
        if download.used_by:
            raise disk.in_use(source, download.used_by)
        deleted = DeletedDownload(source=source, freed_bytes=0, workers=[], unreachable=found.unreachable)
        for worker in download.workers:
            try:
                deleted.freed_bytes += await self.delete_on(worker, source)
                deleted.workers.append(worker)
            except VlplatError as error:
                if not _is_unreachable(error):
                    raise _on_worker(error, worker, deleted.workers) if self.workers[1:] else error from None
                deleted.unreachable.append(worker)
        return deleted

    async def _not_downloaded(self, source: str) -> VlplatError:
        found = await self.describe()
        known = {download.source.lower(): download.source for download in found.downloads}
        near = difflib.get_close_matches(source.lower(), known, n=1, cutoff=0.7)
        message = f"{source} is not downloaded." + (f" Did you mean {known[near[0]]}?" if near else "")
        if found.unreachable:
            message += f" These workers did not answer: {', '.join(found.unreachable)}."
        if not self.workers:
            message += " No worker has joined."
        return VlplatError(
            f"{message} `vlplat models` lists the downloads.", 404, "download_not_found", "model"
        )


def claims_of(models: Iterable[Deployment]) -> list[Claim]:
    return [Claim.of(own.launch, own.commit, own.part_commits) for model in models for own in model.versions]


def stored_claims() -> list[Claim]:
    """Of the models that this home's server has, or has kept."""
    path = settings.state_database()
    try:
        return claims_of(read_models(path)) if path.exists() else []
    except (sqlite3.Error, ValueError, OSError) as error:
        raise VlplatError(
            f"{path} does not tell which downloads are in use: {error}. `vlplat serve` says how to mend it."
        ) from error


def _is_unreachable(reply: object) -> bool:
    return isinstance(reply, VlplatError) and reply.code == "no_worker"


def _on_worker(error: VlplatError, worker: str, done: Sequence[str]) -> VlplatError:
    so_far = f" It was deleted on {', '.join(done)}." if done else ""
    return VlplatError(f"{worker}: {error.message}{so_far}", error.status, error.code)
