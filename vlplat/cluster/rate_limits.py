"""Counting what keys spend. The supervisor adds up all gateways, and each can count alone without it."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

MINUTE = 60.0
LEASE_SECONDS = 10.0  # after which a silent gateway's open requests no longer count
_FORGET_SECONDS = 60.0


class Rates(NamedTuple):
    rpm: int | None
    tpm: int | None
    concurrency: int | None


class Spending(NamedTuple):
    requests: int = 0
    tokens: int = 0

    def plus(self, other: "Spending", sign: int = 1) -> "Spending":
        return Spending(self.requests + sign * other.requests, self.tokens + sign * other.tokens)


class Refusal(NamedTuple):
    limit: str  # a field of `Rates`
    seconds: float  # until it would pass


@dataclass
class Bucket:
    """What is used of a minute's allowance, which comes back evenly. Using more than all of it is a debt."""

    limit: int | None = None
    used: float = 0.0

    def add(self, amount: float) -> None:
        self.used = max(0.0, self.used + amount) if self.limit else 0.0

    def set_limit(self, limit: int | None) -> None:
        """A lower one keeps the share that is used, or what the old one allowed would become a long debt."""
        if limit and self.limit and limit < self.limit:
            self.used *= limit / self.limit
        self.limit = limit

    def refill(self, seconds: float) -> None:
        self.add(-seconds * (self.limit or 0) / MINUTE)

    @property
    def remaining(self) -> int:
        return max(0, math.floor((self.limit or 0) - self.used))

    def seconds_until(self, remaining: int) -> float:
        return max(0.0, self.used + remaining - self.limit) * MINUTE / self.limit if self.limit else 0.0


class Allowance:
    """One key's."""

    def __init__(self, now: float) -> None:
        self.requests, self.tokens, self._at = Bucket(), Bucket(), now

    @property
    def used(self) -> tuple[float, float]:
        return self.requests.used, self.tokens.used

    @used.setter
    def used(self, used: tuple[float, float]) -> None:
        self.requests.used, self.tokens.used = used

    def advance(self, now: float, rates: Rates | None = None) -> None:
        for bucket in (self.requests, self.tokens):
            bucket.refill(now - self._at)
        self._at = now
        if rates:
            self.requests.set_limit(rates.rpm)
            self.tokens.set_limit(rates.tpm)

    def charge(self, spending: Spending) -> None:
        self.requests.add(spending.requests)
        self.tokens.add(spending.tokens)

    def take(self, wanted: Iterable[Spending], free_slots: float) -> tuple[list[Refusal | None], Spending]:
        """Each in its order. Gives their refusals, and the sum of the others."""
        refusals, given = [], Spending()
        for own in wanted:
            refusals.append(refusal := self._refusal(own, given.requests < free_slots))
            if not refusal:
                self.charge(own)
                given = given.plus(own)
        return refusals, given

    def _refusal(self, wanted: Spending, has_slot: bool) -> Refusal | None:
        """One token left is enough, or a large request would wait behind small ones for ever."""
        waits = [Refusal("tpm", self.tokens.seconds_until(1))] if any(wanted) else []
        if wanted.requests:
            waits.append(Refusal("rpm", self.requests.seconds_until(1)))
            waits.append(Refusal("concurrency", 0.0 if has_slot else 1.0))  # nobody knows when one will end
        if waits and (longest := max(waits, key=lambda wait: wait.seconds)).seconds:
            return longest
        return None


class Report(NamedTuple):
    """A gateway's whole count for a key, so that a report that is lost, late or repeated does no harm."""

    key_id: str
    rates: Rates
    account: str  # another for each gateway, and whenever one counts from 0 again
    sequence: int
    spent: Spending
    open: int  # requests
    used: tuple[float, float]  # as the gateway knows it, for a supervisor that has just started
    wanted: list[Spending]


class Verdict(NamedTuple):
    refusals: list[Refusal | None]
    used: tuple[float, float]


class _Heard(NamedTuple):
    at: float
    sequence: int
    spent: Spending
    open: int


@dataclass
class _KeyLedger:
    allowance: Allowance
    accounts: dict[str, _Heard] = field(default_factory=dict)


class Ledger:
    """The supervisor's. It is kept in memory, and after a restart the gateways' reports fill it again."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._swept_at = clock, clock()
        self._keys: dict[str, _KeyLedger] = {}

    def take(self, report: Report) -> Verdict:
        self._sweep(now := self._clock())
        key = self._keys.setdefault(report.key_id, _KeyLedger(Allowance(now)))
        allowance, last = key.allowance, key.accounts.get(report.account)
        if last and report.sequence <= last.sequence:  # its gateway has stopped waiting for the answer
            return Verdict([], allowance.used)
        allowance.advance(now, report.rates)
        if last:
            allowance.charge(report.spent.plus(last.spent, -1))
        else:
            allowance.used = max(allowance.used[0], report.used[0]), max(allowance.used[1], report.used[1])
        others = (own for name, own in key.accounts.items() if name != report.account)
        open_count = report.open + sum(own.open for own in others if now - own.at < LEASE_SECONDS)
        refusals, given = allowance.take(report.wanted, (report.rates.concurrency or math.inf) - open_count)
        key.accounts[report.account] = _Heard(
            now, report.sequence, report.spent.plus(given), report.open + given.requests
        )
        return Verdict(refusals, allowance.used)

    def _sweep(self, now: float) -> None:
        if now - self._swept_at < _FORGET_SECONDS:
            return
        self._swept_at = now
        for key_id, key in list(self._keys.items()):
            key.allowance.advance(now)
            key.accounts = {n: own for n, own in key.accounts.items() if now - own.at < _FORGET_SECONDS}
            if not key.accounts and not any(key.allowance.used):
                del self._keys[key_id]
