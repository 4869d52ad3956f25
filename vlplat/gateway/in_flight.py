"""A bound on the bytes that a gateway's open requests hold together."""

import threading
from collections import Counter

from vlplat.fairness import has_room
from vlplat.protocol import limits
from vlplat.protocol.errors import VlplatError

_SMALL_BYTES = 2**16  # a request of no more is never refused, so that large ones cannot lock a chat out


class BytesInFlight:
    def __init__(self) -> None:
        self.by_key, self.lock = Counter[str](), threading.RLock()


class ByteReservation:
    """One request's bytes. Thread-safe."""

    def __init__(self, in_flight: BytesInFlight, key_id: str = "") -> None:
        self._key_id = key_id
        self._in_flight, self._held, self._is_open = in_flight, 0, True

    def check(self, count: int) -> None:
        if self._held + count <= _SMALL_BYTES:
            return
        with self._in_flight.lock:
            fits = has_room(self._in_flight.by_key, self._key_id, count, limits.BYTES_IN_FLIGHT)
        if not fits:
            raise VlplatError(
                f"This gateway's open requests hold all of its {limits.BYTES_IN_FLIGHT // 2**20} MiB for "
                "bodies and files. Try again shortly, or send fewer at once.",
                429,
                "queue_full",
            )

    def take(self, count: int) -> None:
        with self._in_flight.lock:
            if self._is_open:  # a thread that reads a file can outlive its request
                self.check(count)
                self._held += count
                self._in_flight.by_key[self._key_id] += count

    def close(self) -> None:
        with self._in_flight.lock:
            self._in_flight.by_key -= Counter({self._key_id: self._held})
            self._held, self._is_open = 0, False
