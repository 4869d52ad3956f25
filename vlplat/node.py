"""The processes that a user starts: a whole server, or a cluster's supervisor, worker or gateway."""

import asyncio
import logging
import os
import shutil
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, cast

import uvicorn

from vlplat import logs, system
from vlplat.cluster.rpc.actors import LOOPBACK_OF, ActorPool, actor_pool
from vlplat.cluster.rpc.identity import cluster_token, sole_supervisor, worker_name
from vlplat.cluster.rpc.joining import SUPERVISOR, WORKER, at_address, by_url
from vlplat.cluster.rpc.ports import PortRange
from vlplat.cluster.rpc.transport import use_token
from vlplat.cluster.supervisor.connection import SupervisorConnection
from vlplat.cluster.supervisor.service import Supervisor
from vlplat.cluster.supervisor.store import Store
from vlplat.cluster.worker.context import WorkerContext
from vlplat.cluster.worker.service import Worker
from vlplat.gateway.access import Access
from vlplat.gateway.app import create_app
from vlplat.gateway.cors import with_cors
from vlplat.gateway.https.certificate import ServerCertificate, forget_record
from vlplat.gateway.https.connections import HttpsConnections
from vlplat.gateway.keys.limiter import Limiter
from vlplat.gateway.monitoring.log_writer import log_in_background, open_terminal
from vlplat.gateway.monitoring.usage_reporter import UsageReporter
from vlplat.gateway.routes.operations import RpcEndpoint
from vlplat.gateway.routing.router import Router
from vlplat.media.fetch import Fetcher
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import KEYS_LOST, KeyInfo, hash_key
from vlplat.protocol.models import Launch

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"

Options = ParamSpec("Options")


@dataclass(frozen=True)
class HttpOptions:
    host: str
    port: int
    allow_private_urls: bool
    media_folders: Sequence[Path]
    origins: Sequence[str]  # whose pages may call
    certificate: ServerCertificate | None

    @property
    def url(self) -> str:
        """On this machine."""
        scheme, host = "http", LOOPBACK_OF.get(self.host, self.host)
        if self.certificate:
            scheme, host = "https", self.certificate.host_for(host)
        return f"{scheme}://[{host}]:{self.port}" if ":" in host else f"{scheme}://{host}:{self.port}"


@dataclass(frozen=True)
class ServedModel:
    launch: Launch
    keys: Sequence[str]  # that may chat
    # Launches it, and sets the event once it is ready. Gives the process's exit code once it has gone.
    run: Callable[[SupervisorConnection, asyncio.Event], Awaitable[int]]


class _Process:
    """Its parts end in reverse order: HTTP requests drain first, then replicas."""

    def __init__(self) -> None:
        self.parts, self.stopping = AsyncExitStack(), asyncio.Event()
        self.loops: list[asyncio.Task[None]] = []  # if one ends, so does the process
        self.exit_code = 0
        self.state_folder = settings.home()

    def start(self, loop: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self.loops.append(task := asyncio.create_task(loop))
        return task

    async def add_supervisor(
        self, host: str, advertise: str | None, port: int, store: Store | None = None
    ) -> tuple[ActorPool, SupervisorConnection, RpcEndpoint]:
        use_token(token := cluster_token())
        pool = await self.parts.enter_async_context(actor_pool(host, port))
        if store is None:
            self.parts.enter_context(sole_supervisor())
            store = await asyncio.to_thread(Store, settings.state_database())
            self.parts.callback(store.close)
        supervisor = await asyncio.to_thread(Supervisor, store)
        await pool.serve(SUPERVISOR, supervisor)
        self.parts.push_async_callback(supervisor.close)
        self.parts.callback(self.start(supervisor.run()).cancel)
        connection = SupervisorConnection(at_address(f"{LOOPBACK_OF.get(host, host)}:{pool.port}"))
        return pool, connection, RpcEndpoint(token, advertise, pool.port)

    def take_scratch(self, prefix: str = "") -> Path:
        """A worker's own folder, which has its name."""
        scratch = settings.home() / "scratch" / self.parts.enter_context(worker_name(prefix))
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed worker left
        return scratch

    async def add_worker(
        self, pool: ActorPool, context: WorkerContext, connection: SupervisorConnection
    ) -> None:
        system.end_descendants_with_us()
        name, address = context.scratch.name, f"{context.advertised}:{pool.port}"
        worker = Worker(
            name, address, context, lambda beat: connection.call(Supervisor.heartbeat, beat, seconds=5)
        )
        await pool.serve(WORKER, worker)
        self.parts.push_async_callback(worker.leave, self.start(worker.run()))

    async def add_gateway(
        self,
        listener: socket.socket,
        http: HttpOptions,
        connection: SupervisorConnection,
        rpc_endpoint: RpcEndpoint | None,
        opened: asyncio.Event | None = None,
    ) -> None:
        """With `opened`, connections wait until it is set."""
        log_in_background(settings.server_log())
        router, fetcher = Router(connection), Fetcher(http.allow_private_urls, http.media_folders)
        with suppress(VlplatError):  # `follow` reports it, and until it has the keys nobody is let in
            await router.table.refresh()
        is_public = not settings.is_loopback(http.host)
        access = Access(router.table, is_public, rpc_endpoint.token if rpc_endpoint else None, http.origins)
        if is_public and router.table.is_known and not access.has_keys:
            if router.table.has_lost_keys:
                raise VlplatError(KEYS_LOST)
            raise VlplatError(
                f"Other machines could reach {http.host}, so it needs a key. Set VLPLAT_API_KEY, or make one "
                "with `vlplat keys create NAME --role admin`."
            )
        self.parts.callback(self.start(router.table.follow()).cancel)
        usage = UsageReporter(connection, self.state_folder / "usage-journals")
        self.parts.push_async_callback(usage.close, self.start(usage.run()))
        https = self._add_https(http)
        limiter = Limiter(connection, router.table)
        self.parts.callback(self.start(limiter.run()).cancel)
        app = create_app(connection, router, fetcher, access, usage, limiter, rpc_endpoint, self.stopping.set)
        config = uvicorn.Config(
            with_cors(app, http.origins),
            http=cast(Any, https.accept) if https else "auto",
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=75,  # past the clients' own, so that they never send into a closing socket
            timeout_graceful_shutdown=round(settings.drain_timeout()),
        )
        server = _Server(config, opened, https)
        self.parts.push_async_callback(server.stop, self.start(server.serve_once_opened(listener, http)))

    def _add_https(self, http: HttpOptions) -> HttpsConnections | None:
        forget_record(http.port)  # a killed server's
        if not http.certificate:
            return None
        http.certificate.record(http.port)
        self.parts.callback(forget_record, http.port)
        self.parts.callback(self.start(http.certificate.follow(http.port)).cancel)
        return HttpsConnections(http.certificate)


def _entry_point(
    assemble: Callable[Concatenate[_Process, Options], Awaitable[None]],
) -> Callable[Options, None]:
    """The result runs the parts that `assemble` adds until it is told to stop, and then ends the process."""

    async def main(*args: Options.args, **kwargs: Options.kwargs) -> None:
        logs.start_logging()
        process = _Process()
        asyncio.get_running_loop().set_default_executor(_started_threads())
        system.on_stop_signal(asyncio.get_running_loop(), process.stopping.set)
        async with process.parts:
            await assemble(process, *args, **kwargs)
            tasks = [asyncio.create_task(process.stopping.wait()), *process.loops]
            [first, *_], _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            first.result()
            logger.info("Stopping, once the open requests have finished")
        logger.info("Stopped")
        # All is closed. asyncio would now cancel the calls that are still open, and xoscar would wait for
        # each peer to confirm that, dead or frozen.
        logging.shutdown()
        os._exit(process.exit_code)

    return lambda *args, **kwargs: asyncio.run(main(*args, **kwargs))


@_entry_point
async def serve(process: _Process, http: HttpOptions, allow_remote_code: bool) -> None:
    listener = _listen(http)
    pool, connection, rpc_endpoint = await process.add_supervisor(_LOOPBACK, _LOOPBACK, 0)
    context = WorkerContext(_LOOPBACK, _LOOPBACK, process.take_scratch(), allow_remote_code)
    await process.add_worker(pool, context, connection)
    await process.add_gateway(listener, http, connection, rpc_endpoint)


@_entry_point
async def serve_model(
    process: _Process, http: HttpOptions, allow_remote_code: bool, model: ServedModel
) -> None:
    """Its state is its own and ends with it, so it can run beside the home's server."""
    open_terminal()
    listener, scratch, is_ready = _listen(http), process.take_scratch("serve"), asyncio.Event()
    store = process.parts.enter_context(_temporary_store(scratch, model.keys))
    process.state_folder = scratch
    pool, connection, rpc_endpoint = await process.add_supervisor(_LOOPBACK, _LOOPBACK, 0, store)
    context = WorkerContext(_LOOPBACK, _LOOPBACK, scratch, allow_remote_code, own_launch=model.launch)
    await process.add_worker(pool, context, connection)
    await process.add_gateway(listener, http, connection, rpc_endpoint, is_ready)

    async def run() -> None:
        process.exit_code = await model.run(connection, is_ready)

    process.parts.callback(process.start(run()).cancel)


@_entry_point
async def supervisor(process: _Process, http: HttpOptions, advertise: str | None, actor_port: int) -> None:
    listener = _listen(http)
    _, connection, rpc_endpoint = await process.add_supervisor(http.host, advertise, actor_port)
    await process.add_gateway(listener, http, connection, rpc_endpoint)


@_entry_point
async def gateway(process: _Process, http: HttpOptions, join: str, token: str) -> None:
    use_token(token)
    await process.add_gateway(_listen(http), http, SupervisorConnection(by_url(join)), None)


@_entry_point
async def worker(
    process: _Process,
    join: str,
    token: str,
    host: str | None,
    advertise: str | None,
    ports: PortRange | None,
    allow_remote_code: bool,
) -> None:
    use_token(token)
    bound = host or _address_towards(join)
    known_as = advertise or (_address_towards(join) if bound in LOOPBACK_OF else bound)
    pool = await process.parts.enter_async_context(actor_pool(bound, ports or 0))
    connection = SupervisorConnection(by_url(join))
    context = WorkerContext(bound, known_as, process.take_scratch(), allow_remote_code, ports=ports)
    await process.add_worker(pool, context, connection)


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, opened: asyncio.Event | None, https: HttpsConnections | None
    ) -> None:
        super().__init__(config)
        self._opened, self._https = opened, https

    async def serve_once_opened(self, listener: socket.socket, http: HttpOptions) -> None:
        if self._opened:
            await self._opened.wait()
        logger.info("Listening on %s port %d, as process %d", *listener.getsockname()[:2], os.getpid())
        logger.info("The dashboard is at %s/", http.url)
        await self.serve([listener])

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process has its own handlers

    async def stop(self, serving: asyncio.Task[None]) -> None:
        self.should_exit = True
        if self._opened and not self._opened.is_set():
            serving.cancel()
            return
        while self._https and not serving.done():
            self._https.close_finished()
            await asyncio.wait([serving], timeout=0.1)
        await serving


@contextmanager
def _temporary_store(folder: Path, keys: Sequence[str]) -> Iterator[Store]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with closing(Store(folder / "state.db", is_temporary=True)) as store:
            for number, key in enumerate(dict.fromkeys(keys), 1):
                info = KeyInfo(name=f"api-key-{number}", role="chat", created=int(time.time()), ends_with="")
                store.save_key(hash_key(os.fsencode(key)), info)
            yield store
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _started_threads() -> ThreadPoolExecutor:
    """All at once, so that the process's thread count is flat, and a rise in it means a leak."""
    count = min(32, (os.cpu_count() or 1) + 4)
    pool, all_started = ThreadPoolExecutor(count), threading.Barrier(count)
    for _ in range(count):
        pool.submit(all_started.wait)
    return pool


def _listen(http: HttpOptions) -> socket.socket:
    host, port = http.host, http.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise VlplatError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Stop what is there, or give another --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited: a token is sent at once
    return listener


def _address_towards(url: str) -> str:
    """This machine's address on the network that leads to the supervisor. Nothing is sent."""
    endpoint = settings.parse_endpoint(url)
    try:
        choices = socket.getaddrinfo(endpoint.hostname, endpoint.port or 80, type=socket.SOCK_DGRAM)
        family, kind, _, _, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise VlplatError(
            f"There is no way to {endpoint.hostname} ({error}). Check --join, or give --host."
        ) from error
