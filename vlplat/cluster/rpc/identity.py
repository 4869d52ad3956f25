"""What a home holds for its processes: the cluster's token, and the locks that keep it to one server."""

import itertools
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError

_SHORTEST_TOKEN = 16
_TOKEN_FILE = "cluster-token"


def cluster_token() -> str:
    """VLPLAT_TOKEN, or else the home's own."""
    token = known_cluster_token() or _stored_secret(_TOKEN_FILE)
    if len(token) < _SHORTEST_TOKEN:
        raise VlplatError(
            f"A short token can be guessed. Give VLPLAT_TOKEN {_SHORTEST_TOKEN} characters or more."
        )
    return token


def known_cluster_token() -> str | None:
    """As `cluster_token`, but it makes none."""
    path = settings.home() / _TOKEN_FILE
    stored = path.read_text() if os.access(path, os.R_OK) else ""
    return os.environ.get("VLPLAT_TOKEN", "").strip() or stored.strip() or None


def _stored_secret(name: str) -> str:
    """A random text, made at first use. Only the file's owner can read it."""
    path = _writable_home() / name
    with FileLock(f"{path}.lock"):
        if not path.is_file() or not path.read_text().strip():
            path.touch(0o600)
            path.write_text(secrets.token_hex(32) + "\n")
    return path.read_text().strip()


def sole_supervisor() -> AbstractContextManager[object]:
    """The system frees the lock when its process ends, however that happens."""
    try:  # one that was just killed may still be going
        return FileLock(_writable_home() / "supervisor.lock").acquire(timeout=2)
    except Timeout:
        raise VlplatError(
            f"Another vlplat server is using {settings.home()}. Stop it, or set VLPLAT_HOME to another."
        ) from None


@contextmanager
def worker_name(prefix: str = "") -> Iterator[str]:
    """The same after a restart, and different for workers that run side by side."""
    home = _stored_secret("home-id")[:6]
    for slot in (f"{prefix}{number}" for number in itertools.count()):
        try:
            held = FileLock(settings.home() / f"worker-{slot}.lock").acquire(timeout=0)
        except Timeout:
            continue
        with held:
            yield f"{socket.gethostname()}-{home}-{slot}"
        return


def machine_id() -> str:
    """Containers have host names of their own, and share their kernel's boot id."""
    named, boot_id = os.environ.get("VLPLAT_MACHINE", "").strip(), Path("/proc/sys/kernel/random/boot_id")
    return named or (boot_id.read_text().strip() if os.access(boot_id, os.R_OK) else socket.gethostname())


def _writable_home() -> Path:
    home = settings.home()
    try:
        home.mkdir(parents=True, exist_ok=True)
        if not os.access(home, os.W_OK):
            raise PermissionError("it is read-only")
    except OSError as error:
        raise VlplatError(f"Cannot use {home}: {error}. Set VLPLAT_HOME to a writable folder.") from error
    return home
