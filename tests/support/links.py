"""A cluster with a proxy on every link between its processes, and clients that check each answer."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

from tests.support.cluster import Cluster, Stream
from tests.support.proxy import BACK, BOTH, OUT, Proxy
from tests.support.server import eventually, free_port, free_range, has_ended
from tests.support.weightless import expected_text

LINKS = ("worker-supervisor", "supervisor-worker", "gateway-replica", "gateway-supervisor", "whole-worker")
DIRECTIONS = {"out": OUT, "back": BACK, "both": BOTH}
FAULTS = (
    *(f"{kind}-{direction}" for kind in ("cut", "freeze", "slow") for direction in DIRECTIONS),
    "refuse",
    "forget",
    "flap",
)
ORDERS = ("none", "scale", "launch", "terminate")
TIMEOUTS = {"VLPLAT_STALL_TIMEOUT": "10", "VLPLAT_WORKER_TIMEOUT": "8"}
PAST_EVERY_TIMEOUT = 19  # seconds, with those
PATIENCE = 120  # seconds, for a busy machine


class ProxiedWorker:
    def __init__(self, cluster, number, port_count):
        host, self.advertised = f"127.0.2.{number}", f"127.0.3.{number}"
        ports = free_range(port_count, [host, self.advertised])
        self.inbound = cluster.proxy(self.advertised, host, ports)
        self.outbound, join = cluster.way_to_supervisor(number)
        flags = ["--host", host, "--advertise", self.advertised, "--ports", f"{ports[0]}-{ports[-1]}"]
        site = cluster._site(f"worker-{number}", VLPLAT_MACHINE=host)
        self.process = cluster.start(site, "worker", *join, *flags)

    def replica_pids(self):
        return {child.pid for child in psutil.Process(self.process.pid).children() if not has_ended(child)}


class ProxiedCluster(Cluster):
    """`site` is the supervisor's own gateway, and `far` is one that has joined."""

    def __init__(self, root, **environment):
        super().__init__(root, **TIMEOUTS | environment)
        self._actor_port, self._proxies = free_port(), []

    def assemble(self, workers=2, port_count=8):
        self.start(self.site, "supervisor", "--actor-port", str(self._actor_port))
        eventually(self.site.is_up, PATIENCE)
        self.workers = [ProxiedWorker(self, number, port_count) for number in range(1, workers + 1)]
        self.far, (self.far_outbound, join) = self._site("gateway"), self.way_to_supervisor(100)
        self._far_pid = self.start(self.far, "gateway", *join).pid
        eventually(self.far.is_up, PATIENCE)
        self.wait_for_workers(workers)
        return self

    def proxy(self, host, target, ports):
        self._proxies.append(self._stack.enter_context(Proxy(host, target, ports, record=False)))
        return self._proxies[-1]

    def way_to_supervisor(self, number):
        proxy = self.proxy(host := f"127.0.1.{number}", "127.0.0.1", [self.site.port, self._actor_port])
        return proxy, ["--join", f"http://{host}:{self.site.port}", "--token", self.token]

    def parts_of(self, link, worker):
        """Each proxy that carries the link, beside which of its connections are the link's."""
        addresses = (own["address"].partition(":") for own in self.site.http.get("/v1/workers").json())
        [port] = (int(port) for host, _, port in addresses if host == worker.advertised)
        return {
            "worker-supervisor": [(worker.outbound, None)],
            "supervisor-worker": [(worker.inbound, lambda connection: connection.port == port)],
            "gateway-replica": [(worker.inbound, lambda connection: connection.is_from(self._far_pid))],
            "gateway-supervisor": [(self.far_outbound, None)],
            "whole-worker": [(worker.outbound, None), (worker.inbound, None)],
        }[link]

    @contextmanager
    def fault(self, link, fault, *workers):
        """`forget` is never healed. `flap` resets the link twice a second."""
        parts = [part for worker in workers for part in self.parts_of(link, worker)]
        (kind, _, direction), ended = fault.partition("-"), threading.Event()

        def flap():
            while not ended.wait(0.4):
                for proxy, only in parts:
                    proxy.cut(only=only)
                time.sleep(0.1)
                self.heal()

        with ThreadPoolExecutor(1) as pool:
            flapping = pool.submit(flap if kind == "flap" else ended.wait)
            try:
                for proxy, only in parts:
                    if kind == "slow":
                        proxy.slow(DIRECTIONS[direction], only, delay=1.0, bytes_a_second=20_000)
                    elif direction:
                        getattr(proxy, kind)(DIRECTIONS[direction], only)
                    elif kind == "forget":
                        proxy.forget(only)
                    elif kind == "refuse":  # a port that others use must go on listening
                        proxy.cut(only=only) if only else proxy.refuse()
                yield
            finally:
                ended.set()
                flapping.result()
                self.heal()

    def heal(self):
        for proxy in self._proxies:
            proxy.heal()

    def settle(self, wanted):
        """Until records, processes, reservations and the far gateway all show exactly these replicas."""

        def differences():
            models = {own["id"]: own["replicas"] for own in self.site.http.get("/v1/models").json()["data"]}
            if models != wanted:
                return f"the models are {models}"
            found = {name: self.replicas(name) for name in wanted}
            replicas = [replica | {"model": name} for name, own in found.items() for replica in own]
            if any([replica["status"] for replica in found[n]] != ["READY"] * wanted[n] for n in wanted):
                return f"the replicas are {[(own['model'], own['status']) for own in replicas]}"
            running = [worker.replica_pids() for worker in self.workers]
            if set().union(*running) != {replica["pid"] for replica in replicas}:
                return f"the processes are {running}"
            if not all(pids & {replica["pid"] for replica in found["m"]} for pids in running):
                return "a worker has no replica of m"
            planned, reserved = {}, {}
            for replica in replicas:
                key, uses = (replica["worker"], replica["model"]), replica["plan"]["devices"]
                planned[key] = planned.get(key, 0) + sum(use["used_bytes"] for use in uses)
            for device in self.site.http.get("/v1/devices").json():
                for name, size in device["models"].items():
                    reserved[device["worker"], name] = reserved.get((device["worker"], name), 0) + size
            if planned != reserved:
                return f"{reserved} is reserved, for {planned}"
            seen = self.far.http.get("/v1/models/m/replicas")
            if not (seen.is_success and all(replica["stats"] for replica in seen.json())):
                return "the far gateway does not reach them all"
            return None

        deadline = time.monotonic() + PATIENCE
        while why := differences():
            assert time.monotonic() < deadline, f"It has not settled: {why}"
            time.sleep(0.5)

    def taken(self):
        return {replica["replica_id"]: replica["stats"].get("taken", 0) for replica in self.replicas()}


class Clients:
    """Each streams one answer after another, through its gateway."""

    def __init__(self, sites, seed=0):
        self.answers, self.failures, self.longest = [0] * len(sites), [], 0.0
        self._ended, self._pool = threading.Event(), ThreadPoolExecutor(len(sites))
        self._running = [
            self._pool.submit(self._run, number, site, random.Random(f"{seed} {number}"))
            for number, site in enumerate(sites)
        ]

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self._ended.set()
        self._pool.shutdown()
        for running in self._running:
            running.result()
        assert failure or not self.failures, self.failures[:3]

    def wait_for_answers(self, count=2):
        """From each. The first may have begun earlier."""
        before = list(self.answers)
        eventually(
            lambda: self.failures or all(a >= b + count for a, b in zip(self.answers, before, strict=True)),
            PATIENCE,
        )

    def _run(self, number, site, rng):
        while not self._ended.is_set():
            prompt, count, began = f"Question {rng.random()}", rng.randint(20, 80), time.monotonic()
            try:
                stream = Stream(site, prompt, max_tokens=count).finish()
                assert (stream.error, stream.text) == (None, expected_text(prompt, count)), stream.error
                assert stream.usage["completion_tokens"] == count
                self.answers[number] += 1
            except AssertionError as error:
                self.failures.append(str(error))
                time.sleep(0.5)
            self.longest = max(self.longest, time.monotonic() - began)


def run_case(cluster, link, fault, order="none", seed=0, seconds=PAST_EVERY_TIMEOUT):
    """Model `m` has a replica on each of two workers. Gives the clients, whose answers were all right."""
    rng, wanted = random.Random(seed), {"m": 2}
    if order == "terminate":
        cluster.launch("other", replicas=2)
    cluster.settle(wanted | ({"other": 2} if order == "terminate" else {}))
    wanted |= {"scale": {"m": 4}, "launch": {"other": 2}}.get(order, {})
    give = {
        "none": lambda: None,
        "scale": lambda: _scale(cluster, 4),
        "launch": lambda: cluster.launch("other", replicas=2),
        "terminate": lambda: cluster.site.http.delete("/v1/models/other").raise_for_status(),
    }[order]
    with ThreadPoolExecutor(1) as pool, Clients([cluster.far] * 4 + [cluster.site] * 2, seed) as clients:
        clients.wait_for_answers(1)
        with cluster.fault(link, fault, rng.choice(cluster.workers)):
            began, giving = time.monotonic(), pool.submit(give)
            clients.wait_for_answers()  # so none is merely kept until the link heals
            time.sleep(max(0, began + seconds * rng.uniform(1, 1.2) - time.monotonic()))
        giving.result(PATIENCE)
        cluster.settle(wanted)
    eventually(lambda: not any(replica["stats"].get("open", 1) for replica in cluster.replicas()), 30)
    _use_every_replica(cluster)
    if order == "scale":
        _scale(cluster, 2)
    if order == "launch":
        cluster.site.http.delete("/v1/models/other")
    return clients


def _scale(cluster, count):
    """It is refused, and changes nothing, while a worker that has the folder cannot be asked about it."""
    before = cluster.site.http.get("/v1/models/m").json()["replicas"]

    def is_taken():
        if not (reply := cluster.site.http.patch("/v1/models/m", json={"replicas": count})).is_success:
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "no_worker"), reply.text
            assert cluster.site.http.get("/v1/models/m").json()["replicas"] == before
            time.sleep(1)
        return reply.is_success

    eventually(is_taken, PATIENCE)


def _use_every_replica(cluster):
    before, numbers = cluster.taken(), itertools.count()

    def have_all_answered():
        assert not Stream(cluster.far, f"Again {next(numbers)}", max_tokens=2).finish().error
        return all(count > before.get(replica_id, 0) for replica_id, count in cluster.taken().items())

    eventually(have_all_answered, PATIENCE)
