"""A real server, driven through the real command."""

import itertools
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

# Beside this Python, or on PATH where it is installed apart, as in the GPU bundle.
VLPLAT = shutil.which("vlplat", path=Path(sys.executable).parent) or shutil.which("vlplat")


# Below the ports that the system gives to connections, and apart for each of pytest's workers.
_FIRST_PORT = 20_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 12 * 1000
_PORTS = itertools.cycle(random.SystemRandom().sample(range(_FIRST_PORT, _FIRST_PORT + 1000), 1000))


def free_port():
    for port in itertools.islice(_PORTS, 1000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"No port is free from {_FIRST_PORT} on.")


def free_range(count, hosts=("127.0.0.1",)):
    """Ports in a row, above those of `free_port`."""
    for first in random.SystemRandom().sample(range(32_000, 32_768 - count), 100):
        with suppress(OSError):
            for address in itertools.product(hosts, range(first, first + count)):
                socket.create_server(address).close()
            return range(first, first + count)
    raise OSError(f"No {count} ports in a row are free.")


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Site:
    """A home and a port of their own. No hub can be reached from it, unless `environment` names one."""

    def __init__(self, home, **environment):
        self.home, self.port = home, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("VLPLAT_", "HF_", "MODELSCOPE_"))
        }
        own = {"VLPLAT_HOME": str(home), "VLPLAT_ENDPOINT": self.url, "HF_HOME": str(home / "hf")}
        self.environment = (
            inherited
            | own
            | dict.fromkeys(("HF_ENDPOINT", "MODELSCOPE_ENDPOINT"), f"http://127.0.0.1:{free_port()}")
            | environment
        )
        key = environment.get("VLPLAT_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=300, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        processes = self.processes()
        if processes:
            with suppress(httpx.TransportError):
                self.http.delete("/v1/clusters", timeout=20)
            for process in psutil.wait_procs(processes, timeout=5)[1]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.http.close()

    def run(self, *arguments, ok=True, **options):
        options = {"env": self.environment, "timeout": 300} | options
        result = subprocess.run([VLPLAT, *map(str, arguments)], capture_output=True, text=True, **options)
        assert (result.returncode == 0) == ok, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result

    @contextmanager
    def serving(self, *arguments):
        """`vlplat serve` in the foreground."""
        self.home.mkdir(parents=True, exist_ok=True)
        with (self.home / "serve.log").open("wb") as log:
            process = subprocess.Popen([VLPLAT, "serve", *arguments], env=self.environment, stderr=log)
        try:
            eventually(self.is_up, 60)
            yield process
        finally:
            process.terminate()
            process.wait(30)

    def is_up(self):
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False

    def processes(self):
        """The server that listens on our port, then its descendants."""
        for connection in psutil.net_connections("tcp"):
            if connection.status == "LISTEN" and connection.laddr.port == self.port and connection.pid:
                server = psutil.Process(connection.pid)
                return [server, *server.children(recursive=True)]
        return []

    def launch(self, folder, name, **options):
        response = self.http.post("/v1/models", json={"model_name": str(folder), "model_uid": name} | options)
        assert response.json() == {"model_uid": name}, response.text

    def replica(self, name):
        [replica] = self.http.get(f"/v1/models/{name}/replicas").json()
        return replica

    def chat(self, model, *messages, **fields):
        return self.http.post("/v1/chat/completions", json={"model": model, "messages": messages} | fields)
