"""The real reconciler, route publisher, route table and router, with simulated workers and no network.

    python -m benchmarks.many_workers [--workers 1000]

Each worker has two replicas: one of a model that runs everywhere, and one of 100 smaller ones.
"""

import argparse
import asyncio
import pickle
import tempfile
import time
from pathlib import Path

from vlplat.cluster.rpc.transport import use_token
from vlplat.cluster.supervisor.reconciler import Reconciler, Start
from vlplat.cluster.supervisor.routes import RoutePublisher
from vlplat.cluster.supervisor.state import ClusterState
from vlplat.cluster.supervisor.store import Store
from vlplat.gateway.routing.affinity import cache_keys
from vlplat.gateway.routing.router import Router
from vlplat.protocol.chat import ChatRequest, Message
from vlplat.protocol.cluster import Heartbeat
from vlplat.protocol.media import ImagePart
from vlplat.protocol.models import Launch, LaunchOptions, Loaded, ReplicaInfo

DEVICE_MAP = dict.fromkeys(
    ["vision", "embeddings", *(f"layers.{index}" for index in range(32)), "head"], "cuda:0"
)
LOADED = Loaded(
    family="f",
    backend="native",
    dtype="bfloat16",
    device_map=DEVICE_MAP,
    context_length=1,
    kernels="",
    notices=[],
)
STATS = dict.fromkeys(["requests", "waiting", "kv_blocks", "progress", "busy", "open", "resident_bytes"], 1)


def timed(label, work, times=1):
    started = time.perf_counter()
    for _ in range(times):
        result = work()
    print(f"{label:62} {(time.perf_counter() - started) / times * 1000:10.3f} ms")
    return result


class Simulation:
    def __init__(self, folder, workers):
        self.now, self.store, self.publisher = 0.0, Store(folder / "state.db"), RoutePublisher()
        self.running = {f"worker-{index}": [] for index in range(workers)}
        self.restart()

    def restart(self):
        self.state = ClusterState(self.store)
        self.reconciler = Reconciler(self.state, lambda: self.now, 15)

    def beat(self, in_full):
        for name, replicas in self.running.items():
            stats = {info.replica_id: STATS for info in replicas}
            beat = Heartbeat(name, "10.0.0.1:1", replicas if in_full else None, stats=stats)
            self.reconciler.observe(pickle.loads(pickle.dumps(beat)))

    def reconcile(self):
        starts = [action for action in self.reconciler.actions() if isinstance(action, Start)]
        for start in starts:
            ids = {
                "replica_id": start.replica_id,
                "model_uid": start.launch.name,
                "launch_id": start.launch.id,
            }
            self.running[start.worker].append(
                ReplicaInfo(**ids, status="READY", address="10.0.0.1:2", loaded=LOADED)
            )
        self.publisher.update(self.reconciler)
        return len(starts)


async def route(router, name, count):
    route = router.table.routes[name]
    for number in range(count):
        request = ChatRequest("id", (Message("user", (ImagePart.of(b"%d" % number), "What?")),))
        await router.connect(route, cache_keys(request), ())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=1000, help="A multiple of 100.")
    workers = parser.parse_args().workers
    use_token("unused")
    with tempfile.TemporaryDirectory() as folder:
        world = Simulation(Path(folder), workers)
        timed("All workers join for the first time", lambda: world.beat(True))
        world.reconciler.want(Launch("large", "/models/large", LaunchOptions()), workers)
        for index in range(100):
            world.reconciler.want(Launch(f"small-{index}", "/models/small", LaunchOptions()), workers // 100)
        assert timed("Placing every replica, in one pass", world.reconcile) == 2 * workers
        world.beat(True)
        world.reconcile()
        timed("A round of heartbeats with nothing new, pickled and read", lambda: world.beat(False), 5)
        timed("A pass with nothing to do", world.reconcile, 5)

        router = Router(None)
        whole = world.publisher.since("", 0)
        router.table.apply(whole)
        for name in ("large", "small-0"):
            count = len(router.table.routes[name].replicas)
            timed(
                f"Routing 1,000 requests among {count:,} replicas",
                lambda n=name: asyncio.run(route(router, n, 1000)),
            )

        for name in list(world.running)[: workers // 10]:
            del world.running[name]
        world.now += 16
        world.beat(False)
        assert (
            timed("A tenth of the workers is lost: the pass that replaces them", world.reconcile)
            == workers // 5
        )
        world.beat(True)
        world.reconcile()
        change = world.publisher.since(whole.supervisor, whole.version)
        timed("A gateway takes that change", lambda: router.table.apply(pickle.loads(pickle.dumps(change))))
        print(f"The whole routing table is {len(pickle.dumps(whole)) / 1024:.0f} KiB.")

        with world.state.saving() as changes:
            world.store.write(changes)
        world.restart()
        timed("A restarted supervisor adopts every replica", lambda: world.beat(True))
        assert world.reconcile() == 0


if __name__ == "__main__":
    main()
