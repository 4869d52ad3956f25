"""A journal on disk: a line of JSON with its format, then one for each addition to a batch.

Its gateway holds a lock beside it, which the system frees however the process ends. All here blocks.
"""

import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, TypeAdapter, ValidationError

from vlplat.cluster.usage.counts import Batches, UsageCounts, UsageGroup, UsageReport, add_counts

logger = logging.getLogger(__name__)

FORMAT = 1
SUFFIX = ".jsonl"

JournalEntry = tuple[int, UsageGroup, UsageCounts]  # with its batch's number
_ENTRY = TypeAdapter(JournalEntry)


class JournalHeader(BaseModel):
    format: int
    is_known: bool = False  # to a supervisor


class JournalFile:
    def __init__(self, path: Path) -> None:
        self.path, self.appended_bytes = path, 0
        self._draft, self._lock_path = path.with_suffix(".new"), path.with_suffix(".lock")
        self._lock = FileLock(self._lock_path, thread_local=False)

    def replace(self, is_known: bool, entries: Iterable[JournalEntry]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self._lock_path.exists():  # somebody has deleted it
            self._lock.release()
        if not self._lock.is_locked:
            self._lock.acquire()
        header = JournalHeader(format=FORMAT, is_known=is_known).model_dump_json()
        self._draft.write_bytes(f"{header}\n".encode() + _lines(entries))
        self._draft.replace(self.path)
        self.appended_bytes = 0

    def append(self, entries: Iterable[JournalEntry]) -> None:
        """It then outlives this process. It is not synced, which would cost a reply milliseconds."""
        with self.path.open("r+b") as file:  # which makes no file without a header
            file.seek(0, os.SEEK_END)
            self.appended_bytes += file.write(_lines(entries))

    def take_over(self) -> UsageReport | None:
        """What a gateway that has ended left behind. None while it runs, or if another has taken this."""
        try:
            self._lock.acquire(timeout=0)
            first, *lines = self.path.read_bytes().split(b"\n")
        except Timeout:
            return None
        except FileNotFoundError:
            self.delete()
            return None
        # A power cut can leave an empty file.
        header = JournalHeader.model_validate_json(first) if first else JournalHeader(format=FORMAT)
        if header.format != FORMAT:
            raise ValueError(f"it has format {header.format}, from a later vlplat")
        batches: Batches = {}
        damaged = 0
        for line in lines[:-1]:  # the reply of an unfinished line was never sent
            try:
                number, group, counts = _ENTRY.validate_json(line)
                add_counts(batches.setdefault(number, {}), group, counts)
            except ValidationError:
                damaged += 1
        if damaged:
            logger.warning("%d damaged lines of %s are not counted.", damaged, self.path)
        return UsageReport(self.path.stem, batches, is_last=True, must_be_known=header.is_known)

    def release(self) -> None:
        self._lock.release()

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)
        self._draft.unlink(missing_ok=True)
        self.release()
        with suppress(OSError):  # Windows keeps one that another gateway has open, and that then deletes it
            self._lock_path.unlink()


def _lines(entries: Iterable[JournalEntry]) -> bytes:
    return "".join(f"{json.dumps(entry)}\n" for entry in entries).encode()
