"""A gateway's usage, from a reply's end until the supervisor has stored it."""

import asyncio
import logging
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from vlplat.cluster.usage.counts import Batches, UsageCounts, UsageGroup, add_counts
from vlplat.cluster.usage.journal_file import SUFFIX, JournalEntry, JournalFile

logger = logging.getLogger(__name__)

APPENDED_BYTES = 2**20  # after which the file is written anew, as sums
DISK_SECONDS = 2.0  # that a reply waits for it
_RETRY_SECONDS = 1.0


class UsageJournal:
    """Counts go to the open batch. Only one more is sealed and on its way, however long an outage lasts."""

    def __init__(self, folder: Path) -> None:
        self.id = uuid.uuid4().hex
        self._file, self._thread = (
            JournalFile(folder / f"{self.id}{SUFFIX}"),
            ThreadPoolExecutor(1, "journal"),
        )
        self._open = 1
        self._batches: Batches = {self._open: {}}
        self._unwritten: list[JournalEntry] = []
        self._due, self._written = asyncio.Event(), asyncio.Event()
        self._must_replace, self._is_known, self._is_failing = True, False, False

    def add(self, group: UsageGroup, counts: UsageCounts) -> None:
        add_counts(self._batches[self._open], group, counts)
        if not self._must_replace:
            self._unwritten.append((self._open, group, counts))
        self._due.set()

    async def written(self) -> None:
        """Returns once what was added is in the file, or the disk has failed. Replies share a write."""
        if not self._is_failing:
            self._due.set()
            await self._written.wait()

    @property
    def sealed(self) -> Batches:
        return {number: sums for number, sums in self._batches.items() if number != self._open}

    def seal(self) -> Batches:
        if self._batches[self._open]:
            self._open += 1
            self._batches[self._open] = {}
        return self.sealed

    def drop_sealed(self) -> None:
        """The supervisor has stored them."""
        self._batches = {self._open: self._batches[self._open]}
        if not self._is_known:
            self._is_known = self._must_replace = True
            self._due.set()

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            written, self._written = self._written, asyncio.Event()
            writing = self._start_writing()
            await asyncio.wait([writing], timeout=DISK_SECONDS)
            written.set()
            if not writing.done():
                self._fail("its disk does not answer")
            try:
                await writing
            except OSError as error:
                self._fail(error)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                if self._is_failing:
                    logger.info("%s can be written again.", self._file.path)
                self._is_failing = False

    async def delete(self) -> None:
        """Once `run` has been cancelled, and all is stored."""
        with suppress(OSError):  # the next gateway deletes it, and nothing counts twice
            await asyncio.get_running_loop().run_in_executor(self._thread, self._file.delete)

    def _start_writing(self) -> asyncio.Future[None]:
        work = partial(self._file.append, self._unwritten)
        if self._must_replace or self._file.appended_bytes > APPENDED_BYTES:
            entries = [(number, *own) for number, sums in self._batches.items() for own in sums.items()]
            work = partial(self._file.replace, self._is_known, entries)
        self._unwritten, self._must_replace = [], False
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _fail(self, why: object) -> None:
        if not self._is_failing:
            logger.error(
                "Cannot write to %s: %s. Requests are still answered and counted, but if this gateway is "
                "killed, the usage that it has yet to report is lost.",
                self._file.path,
                why,
            )
        self._is_failing = self._must_replace = True  # it may end in half a line
        self._written.set()
        self._written = asyncio.Event()
        self._due.set()
