"""A cluster of real processes on loopback, each with a home of its own."""

import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil

from tests.support import weightless
from tests.support.server import VLPLAT, Site, eventually

QUICK = {"VLPLAT_STALL_TIMEOUT": "4", "VLPLAT_WORKER_TIMEOUT": "5"}


class Cluster:
    def __init__(self, root, **environment):
        self.root, self.plugin = root, weightless.install(root / "plugin")
        self._environment = {"PYTHONPATH": str(self.plugin)} | environment
        self._stack, self._started = ExitStack(), []
        self.site = self._site("supervisor")
        self.token = self.site.run("token").stdout.strip()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()
        self._stack.close()

    def start(self, site, *arguments):
        site.home.mkdir(parents=True, exist_ok=True)
        with (site.home / "process.log").open("ab") as log:
            self._started.append(subprocess.Popen([VLPLAT, *arguments], env=site.environment, stderr=log))
        return self._started[-1]

    def supervisor(self, command="supervisor"):
        process = self.start(self.site, command)
        eventually(self.site.is_up, 60)
        return process

    def worker(self, name, *flags, **environment):
        join = ["--join", self.site.url, "--token", self.token]
        return self.start(self._site(name, **environment), "worker", *join, *flags)

    def gateway(self, name="gateway"):
        site = self._site(name)
        process = self.start(site, "gateway", "--join", self.site.url, "--token", self.token)
        eventually(site.is_up, 60)
        return site, process

    def wait_for_workers(self, count):
        eventually(lambda: len(self.site.http.get("/v1/workers").json()) == count, 60)

    def launch(self, name="m", **options):
        self.site.launch(self.plugin, name, backend="weightless", **options)

    def replicas(self, name="m"):
        return self.site.http.get(f"/v1/models/{name}/replicas").json()

    def ready(self, count, name="m", seconds=60):
        """Waits until exactly so many run, and gives their process ids."""

        def pids():
            found = self.replicas(name)
            return [r["status"] for r in found] == ["READY"] * count and {r["pid"] for r in found}

        return eventually(pids, seconds)

    def busy(self, name="m"):
        [replica] = eventually(lambda: [r for r in self.replicas(name) if r["stats"].get("open")])
        return replica

    def exits(self, name="m"):
        return [
            event["exit"] for event in self.site.http.get(f"/v1/models/{name}/events").json() if event["exit"]
        ]

    def _site(self, name, **environment):
        site = Site(self.root / name, **self._environment | environment)
        if inherited := Site(self.root).environment.get("PYTHONPATH"):
            site.environment["PYTHONPATH"] += f":{inherited}"
        self._stack.callback(site.http.close)
        return site


class Stream:
    """A streamed answer, read in a thread. It returns once some text has come."""

    def __init__(self, site, content, model="m", **fields):
        self.text, self.error, self.usage, self.keep_alives, self.logprobs = "", None, None, 0, []
        body = {"model": model, "messages": [{"role": "user", "content": content}], "stream": True} | fields
        self._begun = threading.Event()
        pool = ThreadPoolExecutor(1)
        self._reading = pool.submit(self._read, site, body | {"stream_options": {"include_usage": True}})
        pool.shutdown(wait=False)
        assert self._begun.wait(120)

    def finish(self):
        self._reading.result(200)
        return self

    def _read(self, site, body):
        try:
            with site.http.stream("POST", "/v1/chat/completions", json=body) as response:
                assert response.status_code == 200, response.read()
                self.id = response.headers["x-request-id"]
                for line in response.iter_lines():
                    self.keep_alives += line.startswith(":")
                    if line.startswith("data: {"):
                        self._take(json.loads(line[6:]))
        finally:
            self._begun.set()

    def _take(self, chunk):
        self.error, self.usage = chunk.get("error"), chunk.get("usage")
        for choice in chunk.get("choices", ()):
            self.text += choice["delta"].get("content") or ""
            self.logprobs += (choice["logprobs"] or {}).get("content", [])
        if len(self.text) > 3:
            self._begun.set()


def make_keys(site, *names):
    """Chat keys, by name. The site goes on with an admin key."""
    admin = site.http.post("/v1/keys", json={"name": "admin", "role": "admin"}).json()["key"]
    site.http.headers["authorization"] = f"Bearer {admin}"
    return {name: site.http.post("/v1/keys", json={"name": name}).json()["key"] for name in names}


def send(pid, number=signal.SIGKILL):
    with suppress(psutil.NoSuchProcess):
        psutil.Process(pid).send_signal(number)
