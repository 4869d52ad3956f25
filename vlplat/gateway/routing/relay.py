"""Seeing one request through to its end, on as many replicas as that takes."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from vlplat.cluster.replica.event_queue import MOVE_ON
from vlplat.cluster.replica.service import Replica
from vlplat.cluster.rpc.actors import PeerAbsentError, PeerGoneError, Result
from vlplat.gateway.routing.affinity import cache_keys
from vlplat.gateway.routing.channel import Channel, ReplicaConnection
from vlplat.gateway.routing.losses import MAX_DEATHS, Losses
from vlplat.gateway.routing.router import WAIT_SECONDS, Router, out_of_reach
from vlplat.gateway.routing.trace import RequestTrace
from vlplat.protocol.chat import ChatRequest, ChoiceState, Delta, Event, Failed, Finished, PromptSize, Token
from vlplat.protocol.cluster import ModelVersion, Route
from vlplat.protocol.errors import VlplatError, as_logged_error

logger = logging.getLogger(__name__)

Argument = TypeVar("Argument")
ReplicaQuery = Callable[[Replica, str, ChatRequest, Argument, bool], Awaitable[Result]]


@dataclass
class _Progress:
    """Of one choice. With the request, it is all that another replica needs to go on."""

    has_begun: bool = False
    generated: list[Token] = field(default_factory=list)
    unsent: list[Delta] = field(default_factory=list)  # where it is not streamed, and so can begin again


@dataclass
class SharedVersion:
    """For the relays of one reply, which keep to a version for as long as it has a replica."""

    version: ModelVersion | None = None


class Relay:
    """`deliver` takes each event beside its choice's index. So does `observe`, before any is held back."""

    def __init__(
        self,
        router: Router,
        route: Route,
        request: ChatRequest,
        n: int,
        is_streamed: bool,
        deliver: Callable[[tuple[int, Event]], None],
        observe: Callable[[int, Event], None],
        trace: RequestTrace,
        shared: SharedVersion | None = None,
    ) -> None:
        self.deaths = 0  # of attempts, whether the replica was lost or only the link
        self.on_accepted: Callable[[dict[int, PromptSize]], None] = lambda _: None  # by choice
        self.version: ModelVersion | None = None  # of the replica that has it
        self._shared, self._has_delivered = shared, False
        self._ended: dict[int, tuple[_Progress, Finished | Failed]] = {}  # and not delivered yet
        self._router, self._route, self._request, self._is_streamed = router, route, request, is_streamed
        self._deliver, self._observe, self._trace = deliver, observe, trace
        self._unfinished = {index: _Progress() for index in range(n)}
        self._choices: dict[str, ChoiceState] = {}  # of the present attempt, by their ids
        self._accepted = asyncio.Event()
        self._give_up_at: float | None = None  # from a loss until the next token
        self._refusal: VlplatError | None = None

    async def ask(self, method: ReplicaQuery[Argument, Result], argument: Argument) -> Result:
        """A call about the request that generates nothing."""

        async def attempt(channel: Channel) -> Result:
            [request] = (choice.own_request(self._request) for choice in self._choices.values())
            result = await channel.call(method, request, argument, self._is_new)
            channel.open_ids.clear()
            return result

        return await self._try_replicas(attempt)

    @asynccontextmanager
    async def answering(self) -> AsyncIterator[None]:
        """It is entered once a replica has accepted the request, and leaving it cancels what is left."""
        task = asyncio.create_task(self._answer())
        try:
            await self._accepted.wait()
            if self._refusal:
                raise self._refusal
            yield
        finally:
            task.cancel()

    @property
    def _is_new(self) -> bool:
        return not (self._accepted.is_set() or self.deaths)

    async def _answer(self) -> None:
        try:
            await self._try_replicas(self._submit)
        except Exception as error:  # noqa: BLE001 (the client is told)
            failure = Failed(as_logged_error(error, "The request", self._request.id))
            self._refusal = None if self._accepted.is_set() else failure.error
            for index in list(self._unfinished):
                self._end(index, failure)
            self._accepted.set()

    async def _submit(self, channel: Channel) -> None:
        try:
            choices = list(self._choices.values())
            try:
                sizes = await channel.call(Replica.submit, self._request, choices, self._is_new)
                self.on_accepted({own.index: size for own, size in zip(choices, sizes, strict=True)})
            except PeerGoneError:
                if channel.lost.done():  # or else only the reply was lost, and the answer waits for the link
                    raise
            if not channel.has_begun:  # until the replica says more, which it never does if it is lost
                self._trace.clock.enter("waiting")
            channel.has_begun = True
            self._accepted.set()
            await channel.wait_for_ends()
        except PeerGoneError:
            if self._unfinished:
                raise
        if self._unfinished:
            raise VlplatError("It was aborted.", 503, MOVE_ON)

    async def _try_replicas(self, attempt: Callable[[Channel], Awaitable[Result]]) -> Result:
        keys, full = cache_keys(self._request), set[ReplicaConnection]()
        losses, lost = Losses(self._router.table, self._route.info.id), set[ReplicaConnection]()
        for number in itertools.count():
            self._trace.clock.enter("waiting")
            connection, route = await self._connect(keys, full, lost)
            self._choices, is_sent, is_lost = self._choices_for(number), False, False
            with connection.channel(self._choices, self._take) as channel:
                channel.can_move = partial(self._can_move, connection.replica_id)
                try:
                    if losses.must_run_alone:
                        await channel.call(Replica.isolate, list(self._choices))
                    is_sent = True
                    self._trace.follow(channel)
                    return await attempt(channel)
                except PeerGoneError as error:
                    lost.add(connection)
                    if is_lost := channel.has_begun or (is_sent and not isinstance(error, PeerAbsentError)):
                        losses.add(connection)
                        self._count_loss(error)
                    self._give_up_at = self._give_up_at or time.monotonic() + WAIT_SECONDS
                    if time.monotonic() > self._give_up_at:
                        raise out_of_reach(route.info.id, error) from error
                except VlplatError as refusal:
                    channel.open_ids.clear()
                    if refusal.status == 429:
                        full.add(connection)
                        continue
                    if refusal.code != MOVE_ON:
                        raise
                    connection.shun()
            if is_lost and await losses.is_to_blame(WAIT_SECONDS):
                raise VlplatError(
                    f"The process of {route.info.id} died {MAX_DEATHS} times while it ran "
                    f"{self._request.id}, the last time with no other request, so it is not tried again. "
                    "The model's events say how it died.",
                    422,
                    "request_kills_replica",
                )
            if is_lost or channel.has_begun:
                self._prepare_to_go_on(route)
                full = set()  # it goes on even where the queue is full
        raise AssertionError

    async def _connect(
        self, keys: list[bytes], full: set[ReplicaConnection], lost: set[ReplicaConnection]
    ) -> tuple[ReplicaConnection, Route]:
        """No version continues another's text, nor gives some of its choices."""
        has_output = (
            self._has_delivered or self._ended or any(own.has_begun for own in self._unfinished.values())
        )
        wanted = self._shared.version if self._shared else self.version if has_output else None
        connection, route = await self._router.connect(
            self._route, keys, full, self._is_new, wanted, not self._has_delivered, lost
        )
        if (version := route.version_of(connection.replica_id)) != self.version:
            self._unfinished = {index: _Progress() for index in sorted([*self._unfinished, *self._ended])}
            self._ended = {}
        self.version = version
        if self._shared:
            self._shared.version = version
        return connection, route

    def _choices_for(self, attempt: int) -> dict[str, ChoiceState]:
        """Each attempt has ids of its own, as a replica that we took for dead may still hold the last."""
        choices = {}
        for index, progress in self._unfinished.items():
            id_ = self._request.id + (f"-{index}" if index else "") + (f".{attempt}" if attempt else "")
            choices[id_] = ChoiceState(id_, index, tuple(progress.generated))
        return choices

    def _take(self, choice_id: str, event: Event) -> None:
        index = self._choices[choice_id].index
        if isinstance(event, Failed) and event.error.code == MOVE_ON:
            logger.info("%s moves to another replica: %s", choice_id, event.error)
            return
        self._accepted.set()  # an event can overtake the reply to `submit`
        if not isinstance(event, Delta):
            self._end(index, event)
            return
        self._observe(index, event)
        progress = self._unfinished[index]
        progress.has_begun, self._give_up_at = True, None
        progress.generated += event.generated
        if self._is_streamed:
            self._has_delivered = True
            self._deliver((index, event))
        else:
            progress.unsent.append(event)

    def _end(self, index: int, end: Finished | Failed) -> None:
        """Where it is not streamed, the choices leave together, so that all can still begin again."""
        self._ended[index] = self._unfinished.pop(index), end
        if self._is_streamed or isinstance(end, Failed) or not self._unfinished:
            ended, self._ended, self._has_delivered = self._ended, {}, True
            for own, (progress, last) in ended.items():
                self._observe(own, last)
                for event in (*progress.unsent, last):
                    self._deliver((own, event))

    def _count_loss(self, cause: PeerGoneError) -> None:
        self.deaths, name = self.deaths + 1, self._route.info.id
        logger.warning(
            "%s lost its replica of %s (%d times now): %s", self._request.id, name, self.deaths, cause
        )

    def _can_move(self, replica_id: str) -> bool:
        """Whether another replica could go on from what the client has, now or once it is loaded."""
        route, version = self._router.table.routes.get(self._route.info.id), self.version
        if not (self._has_delivered and route and version):
            return True
        has_equal = any(id_ != replica_id and route.version_of(id_) == version for id_ in route.replicas)
        return version.resumes and (has_equal or version.launch_id == (route.update_id or route.launch_id))

    def _prepare_to_go_on(self, route: Route) -> None:
        resumes = self.version and self.version.resumes
        if not resumes and any(progress.has_begun for progress in self._unfinished.values()):
            if self._is_streamed:
                raise VlplatError(
                    f"{route.info.id}'s process ended or was cut off in mid-answer, and the "
                    f"{route.info.backend} backend cannot continue one. Send the request again.",
                    503,
                    "replica_lost",
                )
            self._unfinished = {index: _Progress() for index in self._unfinished}
