"""A replica's events, waiting for the gateways that asked for them."""

import asyncio
import pickle
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from vlplat.backends.stages import StageTimes, clock_of
from vlplat.protocol.chat import Delta, Event, Events, Failed, Finished, bare_token
from vlplat.protocol.errors import VlplatError

MOVE_ON = "move_on"  # the code that sends a request to another replica, through no fault of its own
LEASE_SECONDS = 60.0
PACE_SECONDS = 0.04  # between messages in mid-answer: each one takes a core from a model on a CPU
_PULLING_SECONDS = 3.0
_FORGET_SECONDS = 86_400.0  # until then, a reader that was only paused can learn what became of its requests


@dataclass
class _Reader:
    last_seen: float
    events: Events = field(default_factory=list)
    times: dict[str, StageTimes] = field(default_factory=dict)  # as each answer begins and ends
    arrived: asyncio.Event = field(default_factory=asyncio.Event)
    quiet_until: float = 0.0
    timer: asyncio.TimerHandle | None = None
    number: int = -1  # of the last pull that was answered
    sent: Events = field(default_factory=list)  # in that answer, which may not arrive

    def wake(self, now: float, at_once: bool) -> None:
        if at_once or now >= self.quiet_until:
            self.arrived.set()
        elif not self.timer:
            self.timer = asyncio.get_running_loop().call_later(self.quiet_until - now, self.arrived.set)

    def take(self, now: float) -> Events:
        if self.timer:
            self.timer.cancel()
        self.arrived.clear()
        events, self.events, self.timer, self.last_seen = self.events, [], None, now
        if events:
            self.quiet_until = now + PACE_SECONDS
        return events


class EventQueue:
    """One pull carries the events of all of a reader's requests. An answer's start and end never wait."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._readers: dict[str, _Reader] = {}
        self._reader_of: dict[str, _Reader] = {}
        self._begun: set[str] = set()  # requests that have given something to read

    def open(self, reader_id: str, request_id: str) -> None:
        self._reader_of[request_id] = self._reader(reader_id)

    def is_open(self, request_id: str) -> bool:
        return request_id in self._reader_of

    @property
    def open_count(self) -> int:
        return len(self._reader_of)

    @property
    def is_empty(self) -> bool:
        """Of requests, and of events that a reader is about to take."""
        recent = self._clock() - _PULLING_SECONDS
        return not self._reader_of and not any(
            r.events and r.last_seen > recent for r in self._readers.values()
        )

    @property
    def has_unread_ends(self) -> bool:
        """Of answers whose reader may be waiting for its link."""
        leased_since = self._clock() - LEASE_SECONDS
        readers = (reader for reader in self._readers.values() if reader.last_seen > leased_since)
        return any(isinstance(event, Finished) for reader in readers for _, event in reader.events)

    def close(self, request_id: str) -> None:
        self._reader_of.pop(request_id, None)
        self._begun.discard(request_id)

    def put(self, events: Events) -> None:
        now = self._clock()
        for request_id, event in events:
            if reader := self._reader_of.get(request_id):
                reader.events.append((request_id, event))
                if not isinstance(event, Delta):
                    reader.times[request_id] = clock_of(request_id).read()
                    reader.wake(now, at_once=True)
                    self.close(request_id)
                elif request_id not in self._begun:
                    (clock := clock_of(request_id)).enter("decoding")  # for a backend that does not say so
                    reader.times[request_id] = clock.read()
                    reader.wake(now, at_once=True)
                    if event.text or event.reasoning or event.calls:
                        self._begun.add(request_id)
                elif not reader.timer:
                    reader.wake(now, at_once=False)

    async def pull(self, reader_id: str, number: int, patience: float) -> Events:
        """A reader that got no answer asks with the same number again, and so misses no event."""
        reader = self._reader(reader_id)
        if number > reader.number:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await reader.arrived.wait()
        if number > reader.number:
            reader.number, reader.sent = number, reader.take(self._clock())
        return reader.sent if number == reader.number else []

    def take_times(self, reader_id: str) -> dict[str, StageTimes]:
        """Those that go with the events that were just pulled."""
        reader = self._reader(reader_id)
        times, reader.times = reader.times, {}
        return times

    def dismiss(self, request_ids: Iterable[str], why: str) -> None:
        self.put([(id_, Failed(VlplatError(why, 503, MOVE_ON))) for id_ in request_ids])

    def expire(self) -> list[str]:
        """End the requests of readers that stopped pulling, and give their ids: a death cancels no call."""
        now = self._clock()
        orphans = [id_ for id_, reader in self._reader_of.items() if now - reader.last_seen > LEASE_SECONDS]
        self.dismiss(orphans, f"its answer went unread for {LEASE_SECONDS:g} s")
        self._readers = {
            id_: r
            for id_, r in self._readers.items()
            if now - r.last_seen < (_FORGET_SECONDS if r.events or r.sent else LEASE_SECONDS)
        }
        return orphans

    def _reader(self, reader_id: str) -> _Reader:
        reader = self._readers.setdefault(reader_id, _Reader(0.0))
        reader.last_seen = self._clock()
        return reader


def pack_events(events: Events, times: dict[str, StageTimes]) -> bytes:
    """The usual event travels as plain values. Pickling classes would hold the GIL for longer than a step."""
    plain = [(id_, _plain(event) or event) for id_, event in events]
    return pickle.dumps((plain, times), pickle.HIGHEST_PROTOCOL)


def unpack_events(packed: bytes) -> tuple[Events, dict[str, StageTimes]]:
    """Only for what came in a signed message."""
    events: Events = []
    plain, times = pickle.loads(packed)
    for id_, event in plain:
        if type(event) is tuple:
            tokens = tuple(map(bare_token, event[0]))
            event = Delta(event[1], tokens, tokens, event[2])
        events.append((id_, event))
    return events, times


def _plain(event: Event) -> tuple[list[int], str, str] | None:
    """Where no token has a logprob, and none was held back."""
    if type(event) is not Delta or event.calls or event.echo or event.generated != event.tokens:
        return None
    ids = [own.id for own in event.tokens if own.logprob is None and not (own.data or own.alternatives)]
    return (ids, event.text, event.reasoning) if len(ids) == len(event.tokens) else None
