"""A gateway's way to the replicas: submit, pull, abort."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

from vlplat.cluster.actors import PEER_GONE, xo
from vlplat.protocol.chat import ChatRequest, Event, Failed
from vlplat.protocol.errors import VlplatError, as_error
from vlplat.protocol.models import ReplicaInfo

logger = logging.getLogger(__name__)

EventQueue = asyncio.Queue[Event]


class _Link:
    """One replica. A single pull at a time brings the events of all the requests that it has from us."""

    def __init__(self, replica: ReplicaInfo, on_lost: Callable[["_Link"], None]) -> None:
        self.name, self.reader_id = replica.model_uid, uuid.uuid4().hex
        self.actor = xo.create_actor_ref(replica.address, replica.replica_id)
        self.queues: dict[str, EventQueue] = {}
        self._on_lost = on_lost
        self._pump = asyncio.create_task(self._keep_pulling())

    def lost(self) -> VlplatError:
        self._on_lost(self)
        return VlplatError(
            f"{self.name}'s process ended before it had answered. Send the request again; "
            "if the model was not terminated, `vlplat logs` has the cause.",
            503,
            "replica_lost",
        )

    async def _keep_pulling(self) -> None:
        try:
            while True:
                for request_id, event in await self.actor.pull(self.reader_id):
                    if queue := self.queues.get(request_id):
                        queue.put_nowait(event)
        except PEER_GONE:
            error = self.lost()
        except Exception as failure:
            logger.exception("Reading from %s failed", self.name)
            self._on_lost(self)
            error = as_error(failure, "Reading the answer")
        for queue in self.queues.values():
            queue.put_nowait(Failed(error))


class Router:
    """Asks the supervisor only for a model that it has no route to."""

    def __init__(self, supervisor: Any) -> None:
        self._supervisor = supervisor
        self._links: dict[str, _Link] = {}
        self._background: set[asyncio.Task[Any]] = set()

    async def check(self, name: str) -> None:
        """Raise unless the model can take a request."""
        await self._link(name)

    async def stats(self, replica: ReplicaInfo) -> dict[str, int]:
        """Empty for a replica that is not ready, or does not answer."""
        if replica.status == "READY":
            with suppress(TimeoutError, *PEER_GONE):
                actor = xo.create_actor_ref(replica.address, replica.replica_id)
                return dict(await xo.wait_for(actor.stats(), 2.0))
        return {}

    @asynccontextmanager
    async def chat(self, name: str, request: ChatRequest) -> AsyncIterator[EventQueue]:
        """Entering raises if the request is refused. Leaving, however it happens, frees its work."""
        link = await self._link(name)
        link.queues[request.id] = queue = EventQueue()
        # In a task of its own, because cancelling a call waits for the peer.
        submission = self._spawn(link.actor.submit(link.reader_id, request))
        try:
            try:
                refusal = await asyncio.shield(submission)
            except PEER_GONE:
                refusal = link.lost()
            if refusal:
                raise refusal
            yield queue
        finally:
            del link.queues[request.id]
            self._spawn(self._abort(link, request.id, submission))

    async def _link(self, name: str) -> _Link:
        if name not in self._links:
            [replica] = await self._supervisor.replicas(name)
            if replica.status != "READY":
                doing = "terminating" if replica.status == "TERMINATING" else replica.progress.stage
                raise VlplatError(
                    f"{name} is not ready ({doing}). Try again shortly.", 503, "model_not_ready"
                )
            if name not in self._links:
                self._links[name] = _Link(replica, self._drop)
        return self._links[name]

    def _drop(self, link: _Link) -> None:
        if self._links.get(link.name) is link:
            del self._links[link.name]

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.ensure_future(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    @staticmethod
    async def _abort(link: _Link, request_id: str, submission: asyncio.Task[Any]) -> None:
        submission.cancel()  # stops the preparation of images that nobody waits for
        await asyncio.gather(submission, return_exceptions=True)
        with suppress(*PEER_GONE):  # then there is no work left to free
            await link.actor.abort(request_id)
