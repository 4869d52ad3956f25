"""Taking turns between API keys, wherever requests wait. With one key, it is first come, first served."""

import asyncio
import itertools
import threading
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

from cachetools import LRUCache

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

current_key = ContextVar("current_key", default="")  # the id of the key that a replica's task works for

_REMEMBERED_KEYS = 4096
_OVERFLOW = 0.25  # of a queue's capacity


def has_room(held: Mapping[str, int], key: str, amount: int, capacity: int) -> bool:
    """A full queue still takes a key up to an equal share of it, so that no key locks the others out."""
    total, own = sum(held.values()) + amount, held.get(key, 0) + amount
    if total <= capacity:
        return True
    keys = 1 + sum(bool(count) for other, count in held.items() if other != key)
    return keys > 1 and own <= max(1, capacity // keys) and total <= capacity + max(1, capacity * _OVERFLOW)


class Keyed(Protocol):
    key_id: str


Waiter = TypeVar("Waiter", bound=Keyed)


def in_turn(waiting: Iterable[Waiter], rank: Callable[[str], tuple[int, int]]) -> list[Waiter]:
    """As they would start if none finished, by ranks like `Turns`'. Each key's own keep their order."""
    ahead, rank = Counter[str](), cache(rank)  # the engine's thread sorts a long queue between steps

    def place(waiter: Waiter) -> tuple[int, int]:
        running, started_at = rank(waiter.key_id)
        ahead[waiter.key_id] += 1
        return running + ahead[waiter.key_id], started_at

    return sorted(waiting, key=place)


class Turns:
    """Next is the key with the fewest running, and of equals the one whose last start was longest ago."""

    def __init__(self) -> None:
        self.running = Counter[str]()
        self._started_at: LRUCache[str, int] = LRUCache(_REMEMBERED_KEYS)
        self._starts = itertools.count(1)

    def start(self, key: str) -> None:
        self.running[key] += 1
        self._started_at[key] = next(self._starts)

    def finish(self, key: str) -> None:
        self.running[key] -= 1
        if not self.running[key]:
            del self.running[key]

    def rank(self, key: str) -> tuple[int, int]:
        return self.running[key], self._started_at.get(key, 0)


class FairQueue(Generic[Item]):
    """Thread-safe. What is taken counts as running until `finish`."""

    def __init__(self) -> None:
        self._turns, self._lock = Turns(), threading.Lock()
        self._queues: dict[str, deque[Item]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def put(self, key: str, item: Item) -> None:
        with self._lock:
            self._queues.setdefault(key, deque()).append(item)

    def take(self) -> tuple[str, Item]:
        with self._lock:
            self._turns.start(key := min(self._queues, key=self._turns.rank))
            item = self._queues[key].popleft()
            if not self._queues[key]:
                del self._queues[key]
            return key, item

    def finish(self, key: str) -> None:
        with self._lock:
            self._turns.finish(key)


class FairThreadPool(ThreadPoolExecutor):
    """Work belongs to the `current_key` of whoever submits it."""

    def __init__(self, threads: int, name: str, initializer: Callable[[], None] | None = None) -> None:
        super().__init__(threads, name, initializer)
        self._calls = FairQueue[tuple[Future[Any], Callable[[], object]]]()

    def submit(
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        future = Future[Result]()
        self._calls.put(current_key.get(), (future, lambda: fn(*args, **kwargs)))
        super().submit(self._run_next)
        return future

    def _run_next(self) -> None:
        key, (future, call) = self._calls.take()
        current_key.set(key)  # for what it submits in its turn
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(call())
        except BaseException as error:  # noqa: BLE001 (the future's reader raises it)
            future.set_exception(error)
        finally:
            self._calls.finish(key)


class FairSemaphore:
    def __init__(self, slots: int) -> None:
        self._free, self._waiters = slots, FairQueue[asyncio.Future[None]]()

    @asynccontextmanager
    async def slot(self, key: str) -> AsyncIterator[None]:
        self._waiters.put(key, granted := asyncio.get_running_loop().create_future())
        self._grant()
        try:
            await granted
            yield
        finally:
            if not granted.cancelled():
                self._free += 1
                self._waiters.finish(key)
                self._grant()

    def _grant(self) -> None:
        while self._free and self._waiters:
            key, granted = self._waiters.take()
            if granted.cancelled():
                self._waiters.finish(key)
            else:
                self._free -= 1
                granted.set_result(None)
