"""Our use of xoscar: one thin actor around a plain object, and typed calls to it that can time out."""

import asyncio
import errno
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar, TypeVarTuple

from vlplat.cluster.rpc import transport
from vlplat.cluster.rpc.ports import PortRange
from vlplat.cluster.rpc.transport import xoscar as xo
from vlplat.protocol.errors import VlplatError, as_logged_error

LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # where a port on every interface is reached from here
_LEAST_SILENCE = 5.0  # seconds. A call that waits for less says nothing about its connection.

Service = TypeVar("Service")
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")
Method = Callable[[Service, *Arguments], Awaitable[Result]]


class PeerGoneError(Exception):
    """The call got no answer. Unless it is `PeerAbsentError`, it may have been carried out."""


class PeerAbsentError(PeerGoneError):
    """Nothing listens there, so the call was never delivered."""


class PeerForeignError(PeerAbsentError):
    """What listens there has another cluster's token, so it was sent nothing."""


class _ServiceActor(xo.StatelessActor):  # type: ignore[misc]
    """It returns errors as values, because xoscar rewrites raised ones."""

    def __init__(self, served: list[object]) -> None:
        super().__init__()
        [self._served] = served

    async def call(self, method: str, args: tuple[object, ...]) -> tuple[object, VlplatError | None]:
        try:
            return await getattr(self._served, method)(*args), None
        except Exception as error:  # noqa: BLE001 (the caller raises it)
            return None, as_logged_error(error, f"The call to {method}", method)

    async def show_life(self) -> None:
        """Its reply is all that matters."""


class ActorPool:
    """A port on which this process serves objects. Each replica has its own.

    xoscar's sub-pools are not used: starting or ending one waits for all its siblings, frozen ones too, and
    their settings share a block of 10 KB that fills as a worker ages.
    """

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self.port = int(pool.external_address.rpartition(":")[2])

    async def serve(self, uid: str, served: object) -> None:
        await xo.create_actor(_ServiceActor, [served], address=self._pool.external_address, uid=uid)


@asynccontextmanager
async def actor_pool(host: str, ports: int | PortRange = 0) -> AsyncIterator[ActorPool]:
    async with await _listen(host, ports) as pool:
        yield ActorPool(pool)


async def _listen(host: str, ports: int | PortRange) -> Any:
    """Only listening tells whether a port is free: another worker may share the range."""
    for port in ports.shuffled() if isinstance(ports, PortRange) else [ports]:
        try:
            return await xo.create_actor_pool(
                f"{host}:{port}", n_process=0, auto_recover=False, enable_internal_addresses=[False]
            )
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                message = f"Cannot listen on {host} ({error}). Give an address of this machine."
                raise VlplatError(message) from error
            why = os.strerror(error.errno)
    if isinstance(ports, PortRange):
        raise VlplatError(
            f"No port in {ports} is free on {host} ({why}). A worker needs one, and one for each replica. "
            "Give it a wider --ports."
        )
    raise VlplatError(f"Cannot listen on {host}:{ports} ({why}). Give another --actor-port.")


class Peer(Generic[Service]):
    """An object that a pool serves. A call names a method of its class, so that mypy checks the call:

    text = await Peer[Worker](address, WORKER).call(Worker.read_log, "llava", 200, seconds=5)
    """

    def __init__(self, address: str, uid: str) -> None:
        self.address, self._actor = address, xo.create_actor_ref(address, uid)

    async def call(
        self,
        method: Method[Service, *Arguments, Result],
        *args: *Arguments,
        seconds: float | None = 10.0,
        of_silence: bool = False,
    ) -> Result:
        """With `of_silence`, its seconds begin again whenever the connection carries data.

        Cancelling it leaves the call running: xoscar would wait for even a frozen peer to confirm.
        """
        if not transport.is_connected(self.address):
            await self._connect(seconds)
        task: asyncio.Future[tuple[Result, VlplatError | None]]
        task = _start(self._actor.call(method.__name__, args))
        await asyncio.wait([task], timeout=seconds and seconds / 2)
        if seconds and not task.done():
            if not of_silence:  # or a slow method would end the connection, and the other calls on it
                _start(self._actor.show_life())
            await asyncio.wait([task], timeout=seconds / 2)
        while seconds and of_silence and not task.done():
            if (left := seconds - transport.silent_seconds(self.address)) <= 0:
                break
            await asyncio.wait([task], timeout=left)
        try:
            if not task.done():
                self.note_unanswered(seconds)
                raise PeerGoneError(f"no answer from {self.address} in {seconds:g} s")
            result, error = task.result()
        except (ConnectionRefusedError, xo.ActorNotExist) as failure:
            raise PeerAbsentError(f"nothing listens at {self.address}") from failure
        except (xo.ServerClosed, OSError) as failure:
            raise PeerGoneError(f"the connection to {self.address} was lost") from failure
        if error:
            raise error
        return result

    def note_unanswered(self, seconds: float | None) -> None:
        """A connection that was silent all that time is ended: a firewall or a NAT may have forgotten it."""
        if seconds and transport.silent_seconds(self.address) >= seconds >= _LEAST_SILENCE:
            transport.disconnect(self.address)

    async def _connect(self, seconds: float | None) -> None:
        try:
            await asyncio.wait_for(asyncio.shield(transport.connect(self.address)), seconds)
        except ssl.SSLCertVerificationError as failure:
            raise PeerForeignError(f"{self.address} has another token") from failure
        except OSError as failure:
            raise PeerAbsentError(f"{self.address} cannot be reached ({failure!r})") from failure


_calls: set[asyncio.Future[Any]] = set()


def _start(call: Awaitable[Result]) -> asyncio.Future[Result]:
    _calls.add(task := asyncio.ensure_future(call))
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Future[Any]) -> None:
    _calls.discard(task)
    if not task.cancelled():
        task.exception()  # its caller has been told, or has stopped waiting
