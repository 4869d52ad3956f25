"""Finding the server, and starting one where the endpoint is on this machine."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from vlplat.cli.terminal import say
from vlplat.protocol import settings
from vlplat.protocol.errors import UnreachableError, VlplatError

if TYPE_CHECKING:
    from vlplat.client.client import Client

_START_SECONDS = 120.0
_PATHS = ("VLPLAT_HOME", "HF_HOME", "HF_HUB_CACHE", "VLPLAT_TLS_CERT", "VLPLAT_TLS_KEY")


def connect(headers: Mapping[str, str] | None = None, timeout: float | None = None) -> "Client":
    """Whoever manages a server wants to hear at once that it cannot serve, so nothing is retried."""
    from vlplat.client.client import Client  # httpx and pydantic would slow `--help`

    return Client(max_retries=0, timeout=timeout, headers=headers)


def connect_as_owner() -> "Client":
    """Whoever can read a local server's home needs no key to manage its keys and read its logs."""
    from vlplat.cluster.rpc.identity import known_cluster_token
    from vlplat.protocol.keys import OWNER_HEADER, owner_proof

    with connect() as client:
        token = known_cluster_token() if is_local(client) else None
    return connect({OWNER_HEADER: owner_proof(token)} if token else None)


def is_running(client: "Client") -> bool:
    from vlplat.protocol.api.trust import HTTPS_REQUIRED, TLS_FAILED

    try:
        with connect(timeout=30) as impatient:
            is_ours = impatient.health().service == "vlplat"
    except VlplatError as error:
        if error.code in (HTTPS_REQUIRED, TLS_FAILED):
            raise
        if isinstance(error, UnreachableError):
            return False
        is_ours = False
    if not is_ours:
        raise VlplatError(
            f"Something other than vlplat answers at {client.endpoint}. "
            "Stop it, or set VLPLAT_ENDPOINT to another port."
        )
    return True


def is_local(client: "Client") -> bool:
    url = settings.parse_endpoint(client.endpoint)
    return not url.path and settings.is_loopback(url.hostname or "")


def is_stopped(client: "Client") -> bool:
    """Whether the server is this machine's and is not running, so that a command works without it."""
    return is_local(client) and not is_running(client)


def start(client: "Client") -> None:
    from vlplat import logs, system

    url, log = settings.parse_endpoint(client.endpoint), settings.server_log()
    if url.scheme == "https" and not os.environ.get("VLPLAT_TLS_CERT"):
        raise VlplatError(
            f"No server runs at {client.endpoint}. Start one with `vlplat serve --tls-cert FILE --tls-key "
            "FILE`, or set VLPLAT_TLS_CERT and VLPLAT_TLS_KEY and try again."
        )
    port = url.port or (443 if url.scheme == "https" else 80)
    command = system.python_module("vlplat", "serve", "--host", url.hostname or "", "--port", str(port))
    # It runs in its home, because torch cannot be imported from a working folder that has been deleted.
    paths = {
        name: str(Path(os.environ[name]).expanduser().absolute()) for name in _PATHS if os.environ.get(name)
    }
    try:
        process = system.start_detached(command, settings.home(), system.python_environment() | paths, log)
    except OSError as error:
        raise VlplatError(f"Cannot start a server: {error}. Set VLPLAT_HOME to a writable folder.") from error
    say(f"Starting a server at {client.endpoint}. It runs until `vlplat shutdown`, and logs to {log}.")
    deadline = time.monotonic() + _START_SECONDS
    while True:
        ended = process.poll() is not None
        if _has_started(client):  # perhaps another launch's server, which took the port first
            return
        if ended or time.monotonic() > deadline:
            process.kill()
            raise VlplatError(f"The server did not start. Its log ends:\n{logs.read_tail(log, 10).rstrip()}")
        time.sleep(0.1)


def _has_started(client: "Client") -> bool:
    try:
        return is_running(client)
    except VlplatError:  # it may have answered a client that was made before its certificate was known
        return is_running(client)
