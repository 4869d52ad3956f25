"""The connections under xoscar: TLS 1.3, on which both ends show a certificate from the cluster's token.

xoscar has no setting for any of this. tests/cluster/rpc/test_patches.py tells when a part must change.
"""

import asyncio
import asyncio.sslproto
import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from vlplat.cluster.rpc.certificates import Contexts, derive_ca_key, make_contexts

# xoscar imports these wherever they are installed, for serializers that we never use.
_masked = {name: None for name in ("torch", "scipy") if name not in sys.modules}
sys.modules.update(_masked)  # type: ignore[arg-type]
try:
    import xoscar as xoscar
    from xoscar.backends.communication import core as registry
    from xoscar.backends.communication.socket import SocketChannel, SocketClient, SocketServer
    from xoscar.backends.router import Router
    from xoscar.serialization import AioSerializer
finally:
    for _name in _masked:
        del sys.modules[_name]

_CA_KEY_VARIABLE = "VLPLAT_CLUSTER_CA_KEY"
_CONNECT_SECONDS = 3.0
_HANDSHAKE_SECONDS = 10.0  # longer, since the peer's process must answer, and not just its kernel
_READ_BYTES = 2**15  # asyncio holds this much for every TLS connection, 256 KiB unless told
_WRITE_BYTES = 2**17  # OpenSSL's buffer grows to the largest write, and never shrinks


def use_token(token: str) -> None:
    """Makes this process a member of the token's cluster."""
    _join(derive_ca_key(token))


def member_variables() -> dict[str, str]:
    """For a replica's environment, so that it need not spend time on deriving the key again."""
    return {_CA_KEY_VARIABLE: _router().ca_key.hex()}


def inherit_membership() -> None:
    """What this process starts in turn does not get the key."""
    _join(bytes.fromhex(os.environ.pop(_CA_KEY_VARIABLE)))


def is_connected(address: str) -> bool:
    return _router().is_connected(address)


def connect(address: str) -> asyncio.Task[Any]:
    """Callers share the attempt, so none may cancel it. A stranger gives `ssl.SSLCertVerificationError`."""
    return _router().connect(address)


def silent_seconds(address: str) -> float:
    """Since the connection last showed life. 0 where there is none."""
    channel = _router().channel_to(address)
    return time.monotonic() - channel.moved_at if channel else 0.0


def disconnect(address: str) -> None:
    """The calls that wait on the connection fail, and the next one makes another."""
    if channel := _router().channel_to(address):
        channel.writer.transport.abort()


def _join(ca_key: bytes) -> None:
    os.environ.pop("XOSCAR_AUTH_KEY", None)  # another program's, which our peers would not have
    asyncio.sslproto.SSLProtocol.max_size = _READ_BYTES
    Router.set_instance(_TlsRouter(ca_key))


def _router() -> "_TlsRouter":
    router = Router.get_instance()
    assert isinstance(router, _TlsRouter), "call `use_token` first"
    return router


def _pieces(buffers: Sequence[bytes]) -> Iterator[memoryview]:
    """A short message is one write: xoscar would write its parts one by one, and each wakes the peer."""
    views = [memoryview(buffer).cast("B") for buffer in buffers if len(buffer)]
    for view in [memoryview(b"".join(views))] if sum(map(len, views)) <= _WRITE_BYTES else views:
        yield from (view[start : start + _WRITE_BYTES] for start in range(0, len(view), _WRITE_BYTES))


class _TlsChannel(SocketChannel):  # type: ignore[misc]
    """xoscar takes only a `ConnectionError` for the end of a connection, and TLS has other errors."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, **about: Any) -> None:
        assert writer.get_extra_info("peercert"), "no pickle may be read from a peer that is not verified"
        super().__init__(reader, writer, **about)
        writer.transport.set_write_buffer_limits(_WRITE_BYTES)
        # Or a server would keep for ever a connection whose end was lost on the way.
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.moved_at = time.monotonic()

    def note_arrivals(self) -> None:
        """As bytes come, since a long message on a slow link is no silence."""
        feed = self.reader.feed_data

        def feed_data(data: bytes) -> None:
            self.moved_at = time.monotonic()
            feed(data)

        self.reader.feed_data = feed_data

    async def send(self, message: object) -> None:
        """A failure closes the connection, and then `recv` fails every call that waits, this one too."""
        buffers = await AioSerializer(message).run()
        async with self._send_lock:
            try:
                for piece in _pieces(buffers):
                    if self.closed:
                        return
                    self.writer.write(piece)
                    await self.writer.drain()
                    if len(piece) == _WRITE_BYTES:  # a short one fits the buffers of even a dead link
                        self.moved_at = time.monotonic()
            except BaseException as error:
                await self.close()  # nothing can follow half a message
                if not isinstance(error, OSError):
                    raise

    async def recv(self) -> object:
        try:
            return await super().recv()
        except OSError as error:
            raise ConnectionResetError(str(error)) from error

    async def close(self) -> None:
        """At once: TLS's own goodbye would wait for a frozen peer."""
        self.writer.transport.abort()


@registry.register_server
class _TlsServer(SocketServer):  # type: ignore[misc]
    """It takes the plain server's place. asyncio drops a connection whose handshake fails, in silence."""

    channel_class = _TlsChannel

    @classmethod
    def parse_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {"ssl": _router().contexts.server, "ssl_handshake_timeout": _HANDSHAKE_SECONDS}


class _TlsRouter(Router):  # type: ignore[misc]
    """xoscar's own connects under one lock, so that a silent peer holds up the calls to all the others."""

    def __init__(self, ca_key: bytes) -> None:
        super().__init__([], None)
        self.ca_key = ca_key
        self.contexts: Contexts = make_contexts(ca_key)
        self._clients: dict[str, Any] = {}
        self._attempts: dict[str, asyncio.Task[Any]] = {}

    def is_connected(self, address: str) -> bool:
        return self._is_own(address) or (address in self._clients and not self._clients[address].closed)

    def channel_to(self, address: str) -> _TlsChannel | None:
        client = self._clients.get(address)
        return client.channel if client and not client.closed else None

    def connect(self, address: str) -> asyncio.Task[Any]:
        if address not in self._attempts:
            self._attempts[address] = attempt = asyncio.create_task(self._open(address))
            attempt.add_done_callback(lambda _: attempt.cancelled() or attempt.exception())
        return self._attempts[address]

    async def get_client(self, external_address: str, **options: Any) -> Any:
        if self._is_own(external_address):
            return await super().get_client(external_address, **options)
        if self.is_connected(external_address):
            return self._clients[external_address]
        return await asyncio.shield(self.connect(external_address))

    def _is_own(self, address: str) -> bool:
        """Then xoscar passes messages within the process."""
        return self.get_internal_address(address) is not None

    async def _open(self, address: str) -> Any:
        try:
            client = await SocketClient.connect(address, config={"connect_timeout": _CONNECT_SECONDS})
            plain = client.channel  # of a socket that has xoscar's keep-alive settings
            await plain.writer.start_tls(self.contexts.client, ssl_handshake_timeout=_HANDSHAKE_SECONDS)
            if plain.reader._buffer:  # `start_tls` keeps what came in the clear, and no member speaks first
                plain.writer.transport.abort()
                raise ConnectionAbortedError("it sent data before the handshake")
            client.channel = _TlsChannel(plain.reader, plain.writer, channel_type=plain.type)
            client.channel.note_arrivals()
            self._clients = {key: own for key, own in self._clients.items() if not own.closed}
            self._clients[address] = client
            return client
        finally:
            del self._attempts[address]
