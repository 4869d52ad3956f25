"""Calling the supervisor, and finding it again after it restarts."""

import asyncio
from contextlib import suppress

from vlplat.cluster.rpc.actors import (
    Arguments,
    Method,
    Peer,
    PeerAbsentError,
    PeerForeignError,
    PeerGoneError,
    Result,
)
from vlplat.cluster.rpc.joining import SUPERVISOR, Locate, token_refused
from vlplat.cluster.supervisor.service import Supervisor
from vlplat.protocol.errors import VlplatError


class SupervisorConnection:
    def __init__(self, locate: Locate) -> None:
        self._locate = locate
        self._peer: Peer[Supervisor] | None = None
        self._locating: asyncio.Task[str] | None = None

    async def _connect(self) -> Peer[Supervisor]:
        """Callers share one search."""
        if self._peer is None:
            if self._locating is None or self._locating.done():
                self._locating = asyncio.ensure_future(self._locate())
                self._locating.add_done_callback(lambda task: task.cancelled() or task.exception())
            address = await asyncio.shield(self._locating)
            self._peer = self._peer or Peer(address, SUPERVISOR)
        return self._peer

    async def call(
        self, method: Method[Supervisor, *Arguments, Result], *args: *Arguments, seconds: float | None = 10.0
    ) -> Result:
        """Raises a 503 where it cannot be reached."""
        peer = self._peer
        try:
            async with asyncio.timeout(seconds):
                if peer:
                    with suppress(PeerAbsentError):  # it may be back, on another port
                        return await peer.call(method, *args, seconds=None)
                    self._peer = None if self._peer is peer else self._peer
                peer = await self._connect()
                return await peer.call(method, *args, seconds=None)
        except PeerForeignError as error:
            self._peer = None
            assert peer
            raise token_refused(peer.address) from error
        except (PeerGoneError, TimeoutError) as error:
            if peer:
                peer.note_unanswered(seconds)
            self._peer, why = None, str(error) or f"no answer in {seconds:g} s"
            raise VlplatError(
                f"The supervisor cannot be reached: {why}. Running models still answer; start it again to "
                "manage them.",
                503,
                "supervisor_unreachable",
            ) from error
