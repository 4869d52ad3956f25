"""A whole server in one process: gateway, supervisor and a worker."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import sys
from contextlib import suppress

import uvicorn

from vlplat import system
from vlplat.media.fetch import Fetcher
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 5


def serve(host: str, port: int, allow_private_urls: bool, allow_remote_code: bool) -> None:
    if not settings.is_loopback(host) and settings.api_key() is None:
        raise VlplatError(f"Other machines could reach {host}, so it needs a key. Set VLPLAT_API_KEY.")
    listener = _listen(host, port)
    system.start_logging()
    if not os.environ.get("XOSCAR_AUTH_KEY"):  # actor traffic is pickle, so it is always signed
        os.environ["XOSCAR_AUTH_KEY"] = secrets.token_hex(32)
    # uvicorn stops on a signal and then raises it again; as an exit, that unwinds the cleanup below.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with system.socket_folder() as sockets, suppress(KeyboardInterrupt):
        os.environ["XOSCAR_DIR"] = sockets
        asyncio.run(_run(listener, Fetcher(allow_private_urls), allow_remote_code))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise VlplatError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Stop what is there, or give another --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited: a token is sent at once
    return listener


async def _run(listener: socket.socket, fetcher: Fetcher, allow_remote_code: bool) -> None:
    # xoscar reads its environment as it is imported.
    from vlplat.cluster.local import local_cluster
    from vlplat.gateway.app import create_app

    def stop() -> None:
        server.should_exit = True

    async with local_cluster(allow_remote_code) as supervisor:
        config = uvicorn.Config(
            create_app(supervisor, settings.api_key(), fetcher, stop),
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=75,  # past the clients' own, so that they never send into a closing socket
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        server = uvicorn.Server(config)
        logger.info("Listening on %s port %d, as process %d", *listener.getsockname()[:2], os.getpid())
        await server.serve([listener])
    logger.info("Stopped")
