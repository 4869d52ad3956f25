"""A gateway's count of what limited keys spend, which it shares with the others through the supervisor."""

import asyncio
import logging
import math
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from vlplat.cluster.rate_limits import Allowance, Rates, Refusal, Report, Spending, Verdict
from vlplat.cluster.supervisor.connection import SupervisorConnection
from vlplat.cluster.supervisor.service import Supervisor
from vlplat.gateway.routing.route_table import RouteTable
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import Caller, KeyInfo, key_id

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 2.0
_PATIENCE_SECONDS = 2.0


def _rates_of(key: KeyInfo) -> Rates:
    return Rates(key.rpm, key.tpm, key.concurrency)


class Limiter:
    def __init__(
        self, supervisor: SupervisorConnection, table: RouteTable, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.clock, self._supervisor, self._table = clock, supervisor, table
        self._accounts: dict[str, KeyAccount] = {}
        self._is_alone = False

    def account_of(self, caller: Caller | None) -> "KeyAccount | None":
        """None for a caller with no such limit, who so costs nothing."""
        if not (caller and caller.key and any(rates := _rates_of(caller.key))):
            return None
        if caller.id not in self._accounts:
            self._accounts[caller.id] = KeyAccount(self, caller.id, rates)
        self._accounts[caller.id].rates = rates
        return self._accounts[caller.id]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            await self.report()

    async def report(self) -> None:
        """It renews open requests' slots, charges what they have written, and informs a new supervisor."""
        if self._is_alone:
            with suppress(VlplatError):  # no request waits for this call, as it would for a report
                await self._table.refresh()
                self._is_alone = False
                logger.info("Keys' limits hold across gateways again.")
        if self._accounts:
            for digest, key in self._table.keys.items():
                if account := self._accounts.get(key_id(digest)):
                    account.rates = _rates_of(key)
            await asyncio.gather(*(account.exchange() for account in self._accounts.values()))
            self._accounts = {id_: own for id_, own in self._accounts.items() if not own.is_at_rest}

    async def send(self, report: Report) -> Verdict | None:
        """None while the supervisor is away."""
        if self._is_alone:
            return None
        try:
            return await self._supervisor.call(Supervisor.take_allowance, report, seconds=_PATIENCE_SECONDS)
        except VlplatError as error:
            if not self._is_alone:
                logger.warning("%s Until then, this gateway holds keys to their limits by itself.", error)
            self._is_alone = True
            return None


class KeyAccount:
    """One key at this gateway. Its reports leave one at a time, so each includes the last one's answer."""

    def __init__(self, limiter: Limiter, key_id: str, rates: Rates) -> None:
        self.rates, self.allowance = rates, Allowance(limiter.clock())
        self._limiter, self._key_id, self._name, self._sequence = limiter, key_id, uuid.uuid4().hex, 0
        self._open: dict[object, Callable[[], Spending]] = {}  # what each request has spent so far
        self._ended = self._charged = Spending()
        self._wanted: dict[object, Spending] = {}
        self._answers: dict[object, Refusal | None] = {}
        self._lock = asyncio.Lock()

    @property
    def is_at_rest(self) -> bool:
        return not (self._open or self._wanted or any(self.allowance.used))

    def follow(self, request: object, spent: Callable[[], Spending]) -> None:
        self._open[request] = spent

    def end(self, request: object, spent: Spending) -> None:
        del self._open[request]
        self._ended = self._ended.plus(spent)

    async def exchange(self, wanted: Spending = Spending()) -> Refusal | None:  # noqa: B008 (a tuple)
        """Reports, and takes what is wanted. The request must count that as spent before it next awaits."""
        self._wanted[ticket := object()] = wanted
        try:
            # Those that wait share a report. The lock is fair, so all have their answers before the next.
            async with self._lock:
                if ticket not in self._answers:
                    await self._report()
                return self._answers[ticket]
        finally:
            del self._wanted[ticket]
            self._answers.pop(ticket, None)

    async def _report(self) -> None:
        running = [spent() for spent in self._open.values()]
        total = Spending(*map(sum, zip(self._ended, *running, strict=True)))
        open_count, allowance = sum(own.requests for own in running), self.allowance
        allowance.advance(self._limiter.clock(), self.rates)
        allowance.charge(total.plus(self._charged, -1))
        self._charged, self._sequence = total, self._sequence + 1
        names = self._key_id, self.rates, self._name, self._sequence
        tickets, wanted = list(self._wanted), list(self._wanted.values())
        verdict = await self._limiter.send(Report(*names, total, open_count, allowance.used, wanted))
        allowance.advance(self._limiter.clock())
        if verdict:
            refusals, allowance.used = verdict
        else:
            refusals, _ = allowance.take(wanted, (self.rates.concurrency or math.inf) - open_count)
        for ticket, own, refusal in zip(tickets, wanted, refusals, strict=True):
            self._charged = self._charged if refusal else self._charged.plus(own)
            if ticket in self._wanted:  # or it was cancelled, and the next report gives that back
                self._answers[ticket] = refusal
