"""Seeing one request through to its end, on as many replicas as that takes."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from dataclasses import replace

from vlplat.cluster.actors import PeerAbsentError, PeerGoneError
from vlplat.cluster.affinity import cache_keys
from vlplat.cluster.link import Line, Link
from vlplat.cluster.replica import DRAINING
from vlplat.cluster.router import WAIT_SECONDS, Router
from vlplat.protocol.chat import ChatRequest, Delta, Event, Failed, Finished, Token
from vlplat.protocol.cluster import Route
from vlplat.protocol.errors import VlplatError, as_error

logger = logging.getLogger(__name__)

MAX_DEATHS = 3  # the last is met alone, so that it can only be this request's doing


class Relay:
    """It holds the request and the tokens so far, which is all that another replica needs to go on."""

    def __init__(
        self,
        router: Router,
        route: Route,
        request: ChatRequest,
        streamed: bool,
        observe: Callable[[Event], None],
    ) -> None:
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        self.deaths = 0
        self._router, self._route, self._request, self._streamed = router, route, request, streamed
        self._observe = observe
        self._accepted = asyncio.Event()
        self._failure: VlplatError | None = None
        self._generated: list[Token] = []
        self._unsent: list[Delta] = []  # of an answer that is not streamed, and so can begin again
        self._task = asyncio.create_task(self._run())

    async def accepted(self) -> None:
        """Raises if the request is refused."""
        await self._accepted.wait()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        try:
            end = await self._answer()
        except Exception as error:
            if not isinstance(error, VlplatError):
                logger.exception("%s failed", self._request.id)
            end = Failed(as_error(error, "The request"))
            self._failure = None if self._accepted.is_set() else end.error
        self._observe(end)
        for event in (*self._unsent, end):
            self.events.put_nowait(event)
        self._accepted.set()

    async def _answer(self) -> Finished | Failed:
        keys, full = cache_keys(self._request), set[Link]()
        give_up_at = (now := asyncio.get_running_loop().time)() + WAIT_SECONDS
        for attempt in itertools.count():
            link, route = await self._router.link(self._route, keys, full)
            # An id of its own, as a replica that we took for dead may still hold the last.
            attempt_id = f"{self._request.id}.{attempt}" if attempt else self._request.id
            async with link.line(attempt_id) as line:
                try:
                    if self.deaths >= MAX_DEATHS - 1:
                        await line.call("isolate", attempt_id)
                    if end := await self._attempt(line, attempt_id, route):
                        return end
                    give_up_at = now() + WAIT_SECONDS
                except PeerGoneError as error:  # before the request itself was delivered
                    if now() > give_up_at:
                        raise VlplatError(
                            f"This gateway cannot reach {route.info.id}: {error}. "
                            "Check its worker's --advertise.",
                            503,
                            "replica_lost",
                        ) from error
                except VlplatError as refusal:
                    line.ended = True
                    if refusal.status == 429:
                        full.add(link)
                        continue
                    if refusal.code != DRAINING:
                        raise
                link.shun()
        raise AssertionError

    async def _attempt(self, line: Line, attempt_id: str, route: Route) -> Finished | Failed | None:
        """None where the replica was lost, and the request can go on elsewhere."""
        is_new = not self._accepted.is_set() and not self.deaths
        try:
            await line.call(
                "submit", replace(self._request, id=attempt_id, generated=tuple(self._generated)), is_new
            )
            self._accepted.set()
            while isinstance(event := await line.events.get(), Delta):
                self._observe(event)
                self._generated += event.generated
                (self.events.put_nowait if self._streamed else self._unsent.append)(event)
            if isinstance(event, PeerGoneError):
                raise event
            line.ended = True
            if not (isinstance(event, Failed) and event.error.code == "replica_lost"):
                return event
            cause = event.error.message
        except PeerAbsentError:
            raise
        except PeerGoneError as error:
            cause = str(error)
        self._after_death(route, cause)
        return None

    def _after_death(self, route: Route, cause: str) -> None:
        self.deaths += 1
        id_, name = self._request.id, route.info.id
        logger.warning("%s lost its replica of %s (%d times now): %s", id_, name, self.deaths, cause)
        if self.deaths >= MAX_DEATHS:
            raise VlplatError(
                f"The process of {name} died {self.deaths} times while it ran {id_}, the last time with "
                "no other request, so it is not tried again. The model's events say how it died.",
                422,
                "request_kills_replica",
            )
        if self._generated and not route.resumes:
            if self._streamed:
                raise VlplatError(
                    f"{name}'s process ended in mid-answer, and the {route.info.backend} backend cannot "
                    "continue one. Send the request again.",
                    503,
                    "replica_lost",
                )
            self._generated, self._unsent = [], []
