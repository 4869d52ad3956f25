"""The supervisor's side. Gateways report every few seconds, and at once when somebody reads."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from vlplat.cluster.usage.counts import UsageFilter, UsageReport
from vlplat.cluster.usage.store import UsageStore
from vlplat.cluster.waiting import Notifier
from vlplat.protocol.errors import VlplatError

logger = logging.getLogger(__name__)

REPORT_SECONDS = 2.0
_SILENT_SECONDS = 3 * REPORT_SECONDS  # after which a read no longer waits for a gateway

Argument = TypeVar("Argument")
Result = TypeVar("Result")


@dataclass
class _Reporter:
    """Reads are numbered. One has a gateway's usage once that was asked for after it, and has come."""

    heard_at: float = field(default_factory=time.monotonic)
    asked_for: int = -1
    reported_for: int = -1
    failed_for: int = -1
    failure: VlplatError | None = None


class UsageCollector:
    def __init__(self, path: Path) -> None:
        """It reads the store, and so blocks."""
        self._store, self._thread = UsageStore(path), ThreadPoolExecutor(1, "usage")
        self._reads, self._changed = 0, Notifier()
        self._reporters: dict[str, _Reporter] = {}  # by their journals' ids
        try:  # they may have served while we were down
            self._reporters = {id_: _Reporter() for id_ in self._store.open_journals()}
        except VlplatError as error:
            logger.error("%s", error)

    async def add(self, report: UsageReport) -> bool:
        reads = self._reads
        try:
            is_counted = await self._in_thread(self._store.add, report)
        except VlplatError as error:
            reporter = self._reporters.setdefault(report.journal_id, _Reporter())
            reporter.failed_for, reporter.failure, reporter.heard_at = reads, error, time.monotonic()
            raise
        if report.is_last:
            self._reporters.pop(report.journal_id, None)
            self._changed.fire()
        return is_counted

    async def wait_until_due(self, journal_id: str) -> None:
        """A gateway calls this again only once it has reported all that it had when the last call ended."""
        self._forget_silent()
        reporter = self._reporters.setdefault(journal_id, _Reporter())
        reporter.reported_for, reporter.heard_at = reporter.asked_for, time.monotonic()
        self._changed.fire()
        await self._changed.until(lambda: self._reads > reporter.reported_for, REPORT_SECONDS)
        reporter.asked_for, reporter.heard_at = self._reads, time.monotonic()

    async def read_json(self, wanted: UsageFilter, journal_id: str) -> str:
        """The journal is that of the gateway which asks, and which may be yet to report."""
        self._reads = number = self._reads + 1
        self._reporters.setdefault(journal_id, _Reporter()).heard_at = time.monotonic()
        self._changed.fire()
        deadline = time.monotonic() + _SILENT_SECONDS
        while time.monotonic() < deadline:
            if not (awaited := [own for own in self._reporters.values() if own.reported_for < number]):
                break
            if failure := next((own.failure for own in awaited if own.failed_for >= number), None):
                raise failure  # or the sums would be short, with no word of it
            await self._changed.wait(0.2)
            self._forget_silent()
        return await self._in_thread(self._store.read_json, wanted)

    def _forget_silent(self) -> None:
        oldest = time.monotonic() - _SILENT_SECONDS
        self._reporters = {id_: own for id_, own in self._reporters.items() if own.heard_at > oldest}

    async def _in_thread(self, work: Callable[[Argument], Result], argument: Argument) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, argument)
