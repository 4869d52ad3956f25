"""The pixels that wait for the encoder. When they fill their memory, new requests wait before decoding."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from vlplat.fairness import current_key, in_turn
from vlplat.models.prompt.builder import Tensors
from vlplat.placement.limits import USUAL_PIXEL_SHARE

STALL_SECONDS = 3.0
_SMALLER = 4  # a request so many times smaller than another does not wait behind it


@dataclass(eq=False)
class PixelReservation:
    """One request's room. It takes all at once, so that no two fill the cache with half of their images."""

    size: int  # in bytes, as estimated
    key_id: str = field(default_factory=current_key.get)
    unfilled: int = 0
    pinned: dict[str, int] = field(default_factory=dict)  # the bytes of each image that it has in the cache
    has_overtaken: bool = False
    is_released: bool = False
    granted: Future[None] = field(default_factory=Future)

    @property
    def held(self) -> int:
        return 0 if self.is_released else self.unfilled + sum(self.pinned.values())


class PixelCache:
    """Thread-safe. Pixels that no reservation pins stay until their room is needed.

    It never holds more than `capacity`. Of a request that is larger, the rest is made again when asked for.
    """

    def __init__(self, capacity: int, is_awaited: Callable[[], bool]) -> None:
        """`is_awaited` says whether any request is waiting for the model, which will then take pixels."""
        self.bytes = self.waits = 0
        self._capacity, self._is_awaited = capacity, is_awaited
        self._lock = threading.Lock()
        self._pixels: dict[str, Tensors] = {}  # the oldest first
        self._holders: set[PixelReservation] = set()
        self._waiters: list[PixelReservation] = []
        self._changed_at = time.monotonic()

    async def reserve(self, reservation: PixelReservation) -> None:
        with self._lock:
            self._waiters.append(reservation)
            self._grant()
            if reservation.granted.done():
                return
            self.waits += 1
        granted = asyncio.wrap_future(reservation.granted)
        while not (await asyncio.wait([granted], timeout=STALL_SECONDS))[0]:
            with self._lock:
                # Then the room is held for a hung decoder, or for a request that never reached the model.
                if time.monotonic() - self._changed_at >= STALL_SECONDS and not self._is_awaited():
                    for holder in self._holders:
                        holder.unfilled, holder.pinned = 0, {}
                self._grant()

    def put(self, key: str, pixels: Tensors, reservation: PixelReservation | None) -> None:
        size = _bytes_of(pixels)
        with self._lock:
            self._changed_at = time.monotonic()
            if key not in self._pixels and self._make_room(size):
                self._pixels[key] = pixels
                self.bytes += size
            if reservation and key in self._pixels:
                reservation.pinned[key], reservation.unfilled = size, max(0, reservation.unfilled - size)
                self._holders.add(reservation)

    def settle(self, reservation: PixelReservation) -> None:
        """Its request has all its images."""
        with self._lock:
            reservation.unfilled = 0
            self._grant()

    def peek(self, key: str) -> Tensors | None:
        with self._lock:
            return self._pixels.get(key)

    def take(self, key: str, keep: bool) -> Tensors | None:
        with self._lock:
            if (pixels := self._pixels.get(key)) is not None:
                if not keep:
                    self._remove(key)
                for holder in self._holders:
                    holder.pinned.pop(key, None)
                self._changed_at = time.monotonic()
                self._grant()
            return pixels

    def release(self, reservation: PixelReservation) -> None:
        """It does not wait for the lock: the garbage collector can call it from a thread that holds that."""
        reservation.is_released = True
        if self._lock.acquire(blocking=False):
            try:
                self._grant()
            finally:
                self._lock.release()

    def _grant(self) -> None:
        """In turn. Small requests and keys that hold none overtake, in room that delays nobody else."""
        self._holders = {holder for holder in self._holders if holder.held}
        usual = int(self._capacity * USUAL_PIXEL_SHARE)
        rooms = {False: usual, True: self._capacity - usual}  # by whether they are for overtaking
        free = {
            kind: rooms[kind] - sum(h.held for h in self._holders if h.has_overtaken == kind)
            for kind in rooms
        }
        largest = max((holder.size for holder in self._holders), default=0)
        left: list[PixelReservation] = []
        holding = Counter(holder.key_id for holder in self._holders)
        waiters = (waiter for waiter in self._waiters if not waiter.is_released)
        for waiter in in_turn(waiters, lambda key_id: (holding[key_id], 0)):
            overtakes = bool(left) or min(waiter.size, usual) > free[False]
            needed = min(waiter.size, rooms[overtakes])
            may_overtake = _SMALLER * waiter.size <= largest or not holding[waiter.key_id]
            if needed > free[overtakes] or (overtakes and not may_overtake):
                left.append(waiter)
            else:
                waiter.unfilled, waiter.has_overtaken = needed, overtakes
                free[overtakes] -= needed
                self._holders.add(waiter)
                holding[waiter.key_id] += 1
                self._changed_at = time.monotonic()
                waiter.granted.set_result(None)
            largest = max(largest, waiter.size)
        self._waiters = left

    def _make_room(self, size: int) -> bool:
        pinned = {key for holder in self._holders if holder.held for key in holder.pinned}
        spare = [key for key in reversed(self._pixels) if key not in pinned]
        while self.bytes + size > self._capacity >= size and spare:
            self._remove(spare.pop())
        return self.bytes + size <= self._capacity

    def _remove(self, key: str) -> None:
        self.bytes -= _bytes_of(self._pixels.pop(key))


def _bytes_of(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
