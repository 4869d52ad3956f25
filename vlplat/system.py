"""What differs between operating systems: detaching, process trees, signals and memory limits."""

import ctypes
import logging
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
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


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """The total and the free bytes, within the limits of this process's cgroup and of those above it."""
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    for folder, (limit_file, usage_file, prefix) in _memory_cgroups(root):
        if (folder / limit_file).is_file() and (limit := (folder / limit_file).read_text().strip()).isdigit():
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            # The kernel gives cached files back before it kills anything.
            cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            used = int((folder / usage_file).read_text()) - cached
            total, free = min(total, int(limit)), min(free, int(limit) - used)
    return total, max(free, 0)


def _memory_cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, str, str]]]:
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.is_file() else ():
        _, controllers, name = line.split(":", 2)
        if "memory" in controllers.split(","):
            mount, files = "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        elif not controllers:
            mount, files = "", ("memory.max", "memory.current", "")
        else:
            continue
        # In a container the mount may already be that of its own group, with the host's name for it.
        group = Path(name.lstrip("/"))
        yield from ((root / "sys/fs/cgroup" / mount / part, files) for part in (group, *group.parents))


def resident_bytes(pid: int) -> int:
    """What a process and its descendants hold of the host's memory, and the system could not take back."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
    return total


def has_apple_gpu() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def read_tail(path: Path, lines: int) -> str:
    """The last lines of a log, from at most its last 4 MiB."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4 * 2**20))
        return "".join(file.read().decode(errors="replace").splitlines(keepends=True)[-lines:])


def start_logging() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("vlplat").setLevel(logging.INFO)
    logging.captureWarnings(True)
