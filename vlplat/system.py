"""What differs between operating systems: detaching, process trees, signals and memory limits."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil


def python_module(module: str, *arguments: str) -> list[str]:
    """The command that runs one of our modules. `-P` keeps the working folder off its import path."""
    return [sys.executable, "-P", "-m", module, *arguments]


def venv_python(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def start_detached(
    command: Sequence[str], folder: Path, environment: Mapping[str, str], log: Path
) -> subprocess.Popen[bytes]:
    """Start a process that outlives this terminal, with its output appended to `log`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        flags = subprocess.DETACHED_PROCESS | subprocess.CREATE_NEW_PROCESS_GROUP
    else:
        flags = 0
    with log.open("ab") as output:
        return subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            creationflags=flags,
        )


def socket_folder() -> tempfile.TemporaryDirectory[str]:
    """A private folder with a short path: a socket's holds about 100 bytes, and TMPDIR can be long."""
    short = "/tmp" if sys.platform != "win32" and os.access("/tmp", os.W_OK) else None
    return tempfile.TemporaryDirectory(prefix="vlplat-", dir=short)


def redirect_output(log: Path) -> None:
    """Send all that this process writes, native libraries included, to `log`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)


def follow_parent() -> None:
    """End this helper process when its parent ends, however that happens, and not on Ctrl-C."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = psutil.Process(os.getppid())

    def watch() -> None:
        while parent.is_running() and os.getppid() == parent.pid:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def exit_when_a_thread_dies() -> None:
    """A process whose working thread has died looks healthy and answers nothing; a dead one is replaced."""

    def report_and_exit(failure: threading.ExceptHookArgs) -> None:
        threading.__excepthook__(failure)
        os._exit(70)

    threading.excepthook = report_and_exit


def release_freed_memory() -> None:
    """glibc keeps what loading has freed, which can be a large share of the model's size."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def kill_descendants(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = " (the system does that when memory runs out)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


def free_host_memory() -> int:
    """Bytes that this process could still take, within its container's limit if it has one."""
    free = psutil.virtual_memory().available
    if sys.platform == "linux":
        for file in ("memory.max", "memory/memory.limit_in_bytes"):
            path = Path("/sys/fs/cgroup", file)
            if path.exists() and (limit := path.read_text().strip()).isdigit():
                free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return max(free, 0)


def read_tail(path: Path, lines: int) -> str:
    """The last lines of a log, from at most its last 4 MiB."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4 * 2**20))
        return "".join(file.read().decode(errors="replace").splitlines(keepends=True)[-lines:])


def start_logging() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("vlplat").setLevel(logging.INFO)
    logging.captureWarnings(True)
