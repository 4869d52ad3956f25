"""A TCP proxy on loopback, which records what passes and can cut, freeze and slow it.

A process listens on one loopback address and advertises another, where the proxy forwards the same ports:

    with Proxy("127.0.0.3", "127.0.0.2", range(20000, 20010)) as proxy:
        proxy.freeze(OUT)
        proxy.heal()

A fault covers every connection, or those that `only` picks. Those made while it lasts are covered too.
"""

import asyncio
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

OUT, BACK = "out", "back"  # from the end that connected, and to it
BOTH = (OUT, BACK)
BUFFERED_CHUNKS = 64  # then the sender waits, as it would for a full window


@dataclass(eq=False)
class Connection:
    port: int
    source: tuple
    sockets: list
    recorded: dict = field(default_factory=lambda: {OUT: bytearray(), BACK: bytearray()})
    forgotten: bool = False
    _makers: dict = field(default_factory=dict)

    def is_from(self, pid):
        """Whether that process made it. This is known only while it is open."""

        if pid not in self._makers:
            self._makers[pid] = False
            with suppress(psutil.NoSuchProcess):
                ends = {tuple(c.laddr) for c in psutil.Process(pid).net_connections("tcp")}
                self._makers[pid] = self.source in ends
        return self._makers[pid]


@dataclass
class Fault:
    kind: str
    directions: tuple
    only: object
    delay: float = 0
    bytes_a_second: float = float("inf")


class Proxy:
    def __init__(self, host, target, ports, record=True):
        """`ports` are the same on both hosts, or else a dict from the proxy's to the target's."""

        self._host, self._target, self._record = host, target, record
        self._ports = ports if isinstance(ports, dict) else {port: port for port in ports}
        self._faults, self._listeners, self._tasks, self.connections = [], {}, set(), []
        self._loop, self._changed = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._run(self._listen)
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def recorded(self):
        """Each direction of each connection, whole, so that no word is split between two reads."""

        return [bytes(data) for connection in list(self.connections) for data in connection.recorded.values()]

    def cut(self, directions=BOTH, only=None):
        """Resets connections, and each new one as it is made.

        In one direction, the end that would receive is reset, and the other is told nothing.
        """

        self._add(Fault("cut", _tuple(directions), only))

    def refuse(self):
        """Resets every connection, and stops listening."""

        self.cut()
        self._run(self._stop_listening)

    def freeze(self, directions=BOTH, only=None):
        """Passes on no data and no close. What was sent arrives after `heal`, as TCP would deliver it."""

        self._add(Fault("freeze", _tuple(directions), only))

    def slow(self, directions=BOTH, only=None, delay=0.0, bytes_a_second=float("inf")):
        self._add(Fault("slow", _tuple(directions), only, delay, bytes_a_second))

    def forget(self, only=None):
        """Silences today's connections for good, as a NAT does that has dropped them. New ones work."""

        def mark():
            for connection in self.connections:
                connection.forgotten |= only is None or only(connection)

        self._run(mark)

    def heal(self):
        self._run(self._faults.clear)
        self._run(self._listen)

    def _add(self, fault):
        self._run(lambda: self._faults.append(fault))

    def _run(self, function):
        async def call():
            function()
            self._changed.set()
            self._changed = asyncio.Event()
            await asyncio.sleep(0)

        asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def _spawn(self, coroutine):
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _listen(self):
        for port in self._ports.keys() - self._listeners.keys():
            self._listeners[port] = listener = socket.create_server((self._host, port))
            listener.setblocking(False)
            self._loop.add_reader(listener, self._accept, listener, port)

    def _stop_listening(self):
        while self._listeners:
            _, listener = self._listeners.popitem()
            self._loop.remove_reader(listener)
            listener.close()

    async def _close(self):
        self._stop_listening()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for connection in self.connections:
            for end in connection.sockets:
                end.close()

    def _accept(self, listener, port):
        with suppress(BlockingIOError, ConnectionError):
            caller, source = listener.accept()
            self.connections.append(connection := Connection(port, source, [caller]))
            self._spawn(self._serve(connection))

    def _covering(self, connection, direction, kind):
        faults = [f for f in self._faults if f.kind == kind and direction in f.directions]
        return next((f for f in faults if f.only is None or f.only(connection)), None)

    async def _passable(self, connection, direction):
        while (
            connection.forgotten
            or self._covering(connection, direction, "freeze")
            or self._covering(connection, direction, "cut")
        ):
            await self._changed.wait()

    async def _serve(self, connection):
        [caller], callee = connection.sockets, socket.socket()
        connection.sockets.append(callee)
        for end in connection.sockets:
            end.setblocking(False)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            await self._loop.sock_connect(callee, (self._target, self._ports[connection.port]))
        except OSError:
            callee.close()  # which the caller learns as it would any close
        work = [
            asyncio.ensure_future(self._carry(connection, OUT, caller, callee)),
            asyncio.ensure_future(self._carry(connection, BACK, callee, caller)),
            asyncio.ensure_future(self._until_cut(connection)),
        ]
        try:
            await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in work:
                task.cancel()
            ends = await asyncio.gather(*work, return_exceptions=True)
        if not isinstance(cut := ends[2], list):
            caller.close()
            callee.close()
            return
        for direction in cut:
            end = callee if direction == OUT else caller
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            end.close()

    async def _until_cut(self, connection):
        while not (cut := [d for d in BOTH if self._covering(connection, d, "cut")]):
            await self._changed.wait()
        return cut

    async def _carry(self, connection, direction, source, sink):
        """Returns once the source's close has come through."""

        chunks = asyncio.Queue(BUFFERED_CHUNKS)
        reading = asyncio.ensure_future(self._read(connection, direction, source, chunks))
        try:
            while True:
                arrived, data = await chunks.get()
                if fault := self._covering(connection, direction, "slow"):
                    await asyncio.sleep(max(0, arrived + fault.delay - self._loop.time()))
                    await asyncio.sleep(len(data) / fault.bytes_a_second)
                await self._passable(connection, direction)
                if not data:
                    return
                with suppress(OSError):  # the other direction tells of the sink's close
                    await self._loop.sock_sendall(sink, data)
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)

    async def _read(self, connection, direction, source, chunks):
        with suppress(OSError):
            while data := await self._loop.sock_recv(source, 16384):
                if self._record:
                    connection.recorded[direction] += data
                await chunks.put((self._loop.time(), data))
        await chunks.put((self._loop.time(), b""))


def _tuple(directions):
    return (directions,) if isinstance(directions, str) else tuple(directions)
