"""Waiting for a change, and measuring time only while this process runs."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress


class Signal:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    def fire(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, seconds: float | None = None) -> None:
        await self.until(iter([False, True]).__next__, seconds)

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """The condition is tried at once, and at each `fire`. Returns whether it held in time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._event.wait()
                return True
        return False


class AwakeClock:
    """After a pause of our own, everyone else would seem to have been silent. It must be read often."""

    _LONGEST_STEP = 3.0

    def __init__(self) -> None:
        self._read_at, self._elapsed = time.monotonic(), 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        self._elapsed += min(now - self._read_at, self._LONGEST_STEP)
        self._read_at = now
        return self._elapsed
