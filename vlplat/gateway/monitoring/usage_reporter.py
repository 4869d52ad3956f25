"""Counting usage, and taking it to the supervisor along with what ended gateways left in this home."""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path

from vlplat.cluster.supervisor.connection import SupervisorConnection
from vlplat.cluster.supervisor.service import Supervisor
from vlplat.cluster.usage.counts import UsageFilter, UsageGroup, UsageReport
from vlplat.cluster.usage.journal import UsageJournal
from vlplat.cluster.usage.journal_file import SUFFIX, JournalFile
from vlplat.gateway.monitoring.request_log import RequestRecord
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import Caller

logger = logging.getLogger(__name__)

_RETRY_SECONDS, _CLOSING_SECONDS, _READING_SECONDS = 0.5, 3.0, 30.0


class UsageReporter:
    def __init__(self, supervisor: SupervisorConnection, folder: Path) -> None:
        self._supervisor, self._folder, self._journal = supervisor, folder, UsageJournal(folder)
        self._passed_over = {self._journal.id}
        self._is_registered = False

    def count(self, record: RequestRecord, caller: Caller) -> None:
        """A request counts once, however often it is given."""
        if record.model and not record.is_counted and (counts := record.usage()):
            day, record.is_counted = time.strftime("%Y-%m-%d", time.gmtime()), True
            self._journal.add(UsageGroup(day, caller.id, caller.name, record.model), counts)

    async def count_before_reply(self, record: RequestRecord, caller: Caller) -> None:
        """So that no kill loses the usage that a client has been told."""
        self.count(record, caller)
        await self._journal.written()

    async def read_json(self, wanted: UsageFilter) -> str:
        return await self._supervisor.call(
            Supervisor.usage, wanted, self._journal.id, seconds=_READING_SECONDS
        )

    async def run(self) -> None:
        await asyncio.gather(self._journal.run(), self._keep_reporting())

    async def close(self, running: asyncio.Task[None]) -> None:
        """Once the last request has ended."""
        await self._journal.written()
        running.cancel()
        report = UsageReport(self._journal.id, self._journal.seal(), is_last=True)
        try:
            await self._supervisor.call(Supervisor.add_usage, report, seconds=_CLOSING_SECONDS)
        except VlplatError:
            if report.batches:
                logger.warning("The next gateway in this home reports the usage in %s.", self._folder)
        else:
            await self._journal.delete()

    async def _keep_reporting(self) -> None:
        is_failing = False
        while True:
            try:
                await self._report_own()
                await self._report_orphans()
                await self._supervisor.call(Supervisor.wait_until_usage_is_due, self._journal.id)
                is_failing = False
            except VlplatError as error:
                if not is_failing and error.code != "supervisor_unreachable":  # the route table logs that
                    logger.error("%s Until then, this gateway keeps its usage.", error)
                    is_failing = True
                await asyncio.sleep(_RETRY_SECONDS)

    async def _report_own(self) -> None:
        journal = self._journal
        if journal.sealed or not self._is_registered:  # a batch that may have arrived must not grow
            await self._supervisor.call(Supervisor.add_usage, UsageReport(journal.id, journal.sealed))
            journal.drop_sealed()
            self._is_registered = True
        if batches := journal.seal():
            await self._supervisor.call(Supervisor.add_usage, UsageReport(journal.id, batches))
            journal.drop_sealed()

    async def _report_orphans(self) -> None:
        for file in map(JournalFile, await asyncio.to_thread(self._other_journals)):
            try:
                if report := await asyncio.to_thread(file.take_over):
                    if await self._supervisor.call(Supervisor.add_usage, report):
                        await asyncio.to_thread(file.delete)
                    else:
                        self._pass_over(file.path, "it was begun for another usage.db")
            except (OSError, ValueError) as error:
                self._pass_over(file.path, error)
            finally:
                file.release()

    def _other_journals(self) -> list[Path]:
        with suppress(OSError):  # our own journal's writer logs what is wrong with the folder
            return [path for path in self._folder.glob(f"*{SUFFIX}") if path.stem not in self._passed_over]
        return []

    def _pass_over(self, path: Path, why: object) -> None:
        logger.warning("The usage in %s is left there, uncounted: %s", path, why)
        self._passed_over.add(path.stem)
