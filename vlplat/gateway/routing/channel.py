"""A gateway's connection to one replica. One pull at a time brings the events of all its requests there."""

import asyncio
import itertools
import logging
import random
import time
import uuid
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from vlplat.backends.stages import StageTimes
from vlplat.cluster.replica.event_queue import LEASE_SECONDS, unpack_events
from vlplat.cluster.replica.service import PULL_SECONDS, Replica
from vlplat.cluster.rpc.actors import Arguments, Peer, PeerGoneError, Result
from vlplat.protocol import settings
from vlplat.protocol.chat import Delta, Event

logger = logging.getLogger(__name__)

_SHUNNED_SECONDS, _FIRST_RETRY_SECONDS = 1.0, 0.1
_QUIET_TRIES = 4  # a short fault is over by then, and a replica that has died has left the routes
_LATE_SECONDS = PULL_SECONDS + 1


class Channel:
    """One attempt of one request. Its events go straight to `on_event`, so a token wakes no task here."""

    def __init__(
        self, connection: "ReplicaConnection", ids: Iterable[str], on_event: Callable[[str, Event], None]
    ) -> None:
        self.lost: asyncio.Future[PeerGoneError] = asyncio.get_running_loop().create_future()
        self.has_begun = False  # it was accepted, or an event has overtaken the reply that says so
        self.open_ids = set(ids)  # the choices of which the replica may still have work
        self.replica_id = connection.replica_id
        self.on_times: Callable[[StageTimes], None] = lambda _: None
        self.can_move: Callable[[], bool] = lambda: True  # to another replica, as it is now
        self._connection, self._on_event, self._ended = connection, on_event, asyncio.Event()

    def take(self, choice_id: str, event: Event) -> None:
        self.has_begun = True
        self._on_event(choice_id, event)
        if not isinstance(event, Delta):
            self.open_ids.remove(choice_id)
            if not self.open_ids:
                self._ended.set()

    async def call(
        self, method: Callable[[Replica, str, *Arguments], Awaitable[Result]], *arguments: *Arguments
    ) -> Result:
        """It can take as long as the replica answers pulls."""
        peer, reader_id = self._connection.peer, self._connection.reader_id
        try:
            return await self._unless_lost(peer.call(method, reader_id, *arguments, seconds=None))
        except PeerGoneError as error:
            if not self.lost.done():
                self._connection.fail(error)
            raise

    async def ask_times(self, seconds: float) -> None:
        if self.open_ids and not self.lost.done():
            peer = self._connection.peer
            if times := await peer.call(Replica.stage_times, min(self.open_ids), seconds=seconds):
                self.on_times(times)

    async def wait_for_ends(self) -> None:
        await self._unless_lost(self._ended.wait())

    async def _unless_lost(self, work: Awaitable[Result]) -> Result:
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self.lost]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise self.lost.result()
            return task.result()
        finally:
            task.cancel()


class ReplicaConnection:
    """After a failure it takes no request until the replica has answered a call that carries none."""

    def __init__(self, replica_id: str, address: str) -> None:
        self.replica_id = replica_id
        self.peer, self.reader_id = Peer[Replica](address, replica_id), uuid.uuid4().hex
        self.is_routed = True
        self.failure: PeerGoneError | None = None  # until it is reached again
        self.reconnections = 0
        self._channels: set[Channel] = set()
        self._by_choice: dict[str, Channel] = {}  # until each ends
        self._others = 0  # requests that it has from other gateways
        self._puller: asyncio.Task[None] | None = None
        self._pulls, self._pulled_at = 0, 0.0
        self._tasks: set[asyncio.Task[None]] = set()
        self._abandoned: set[str] = set()  # choices that it is yet to be told of
        self._shunned_until = 0.0
        # Its worker replaces a frozen replica sooner. This is for a machine or a link that has gone silent.
        self._patience = PULL_SECONDS + settings.stall_timeout() + 5

    @property
    def load(self) -> int:
        return len(self._by_choice) + self._others

    @property
    def is_unused(self) -> bool:
        return not (self._channels or self._tasks)

    @property
    def is_shunned(self) -> bool:
        return self.failure is not None or time.monotonic() < self._shunned_until

    @property
    def is_late(self) -> bool:
        return self._puller is not None and time.monotonic() - self._pulled_at > _LATE_SECONDS

    def shun(self) -> None:
        """Until the routes have caught up with what we have just seen."""
        self._shunned_until = time.monotonic() + _SHUNNED_SECONDS

    @contextmanager
    def channel(self, ids: Collection[str], on_event: Callable[[str, Event], None]) -> Iterator[Channel]:
        """Leaving, however it happens, frees the request's work."""
        self._channels.add(channel := Channel(self, ids, on_event))
        self._by_choice |= dict.fromkeys(ids, channel)
        self._start_pulling()
        try:
            yield channel
        finally:
            self._channels.remove(channel)
            for choice_id in ids:
                self._by_choice.pop(choice_id, None)
            if self.failure:
                self._abandoned |= channel.open_ids
            elif channel.open_ids:
                self._start(self._abort(channel.open_ids))

    def fail(self, error: PeerGoneError) -> None:
        """The requests that can go on elsewhere do so. The others wait for the link."""
        self._lose([channel for channel in self._channels if channel.can_move()], error)
        if self._puller:
            self._puller.cancel()
        if not self.failure:
            self._start(self._reconnect())
        self.failure, self._puller, self._others = error, None, 0

    def _lose(self, channels: Iterable[Channel], error: PeerGoneError) -> None:
        for channel in channels:
            if not channel.lost.done():
                channel.lost.set_result(error)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _start_pulling(self) -> None:
        if self._channels and not self._puller and not self.failure:
            self._puller, self._pulled_at = asyncio.create_task(self._keep_pulling()), time.monotonic()

    async def _abort(self, ids: Collection[str]) -> None:
        try:
            await self.peer.call(Replica.abort, ids, seconds=self._patience, of_silence=True)
        except PeerGoneError as error:
            self._abandoned.update(ids)
            self.fail(error)

    async def _reconnect(self) -> None:
        """Where the replica is never reached again, its lease ends what was abandoned."""
        for tries in itertools.count():
            pause = min(_FIRST_RETRY_SECONDS * 2 ** min(tries, 10), _SHUNNED_SECONDS)
            await asyncio.sleep(pause * random.uniform(0.7, 1.3))  # out of step with a link that flaps
            try:
                await self.peer.call(Replica.abandon, told := list(self._abandoned), seconds=self._patience)
            except PeerGoneError as error:
                self.failure = error
                is_gone = not self.is_routed and tries >= _QUIET_TRIES
                if is_gone or time.monotonic() - self._pulled_at > LEASE_SECONDS:
                    self._lose(self._channels, error)
                if not (self.is_routed or self._channels) or is_gone:
                    break
                if tries == _QUIET_TRIES:
                    logger.warning("Replica %s gets no requests until it answers: %s", self.replica_id, error)
            else:
                self._abandoned.difference_update(told)
                self.reconnections += 1
                if tries > _QUIET_TRIES:
                    logger.info("Replica %s answers again", self.replica_id)
                if not self._abandoned:
                    self.failure = None
                    self._start_pulling()
                    return
        self.failure = None

    async def _keep_pulling(self) -> None:
        try:
            while self._channels:
                packed, load = await self.peer.call(
                    Replica.pull, self.reader_id, self._pulls, seconds=self._patience, of_silence=True
                )
                self._pulls, self._pulled_at = self._pulls + 1, time.monotonic()
                events, times = unpack_events(packed)
                for choice_id, own in times.items():
                    if channel := self._by_choice.get(choice_id):
                        channel.on_times(own)
                for choice_id, event in events:
                    if channel := self._by_choice.get(choice_id):
                        channel.take(choice_id, event)
                        if not isinstance(event, Delta):
                            del self._by_choice[choice_id]
                self._others = max(0, load - len(self._by_choice))
                await asyncio.sleep(0)  # these tokens leave before the next pull is prepared
            self._puller, self._others = None, 0
        except PeerGoneError as error:
            self.fail(error)
        except Exception as error:
            logger.exception("Reading %s failed", ", ".join(self._by_choice))
            self._lose(self._channels, gone := PeerGoneError(repr(error)))  # any may have missed an event
            self.fail(gone)
