"""A frozen link can deliver a message after later ones, which took another connection."""

import asyncio

import pytest

from tests.cluster.supervisor.test_reconciler import LAUNCH, World
from vlplat.cluster.replica.service import Replica
from vlplat.cluster.worker.context import WorkerContext
from vlplat.cluster.worker.service import Worker
from vlplat.protocol.cluster import Heartbeat
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import Launch, LaunchOptions


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path, "a")
    world.step()
    world.reconciler.want(LAUNCH, 1)
    world.settle()
    return world


def test_heartbeat_that_a_later_one_has_overtaken_is_ignored(world):
    replicas = list(world.running["a"].values())
    assert world.reconciler.observe(Heartbeat("a", "address", replicas, run="first", number=2))
    assert not world.reconciler.observe(Heartbeat("a", "address", [], run="first", number=1))
    assert world.reconciler.actions() == []
    assert len(world.reconciler.find("model").ready) == 1


def test_worker_is_asked_for_its_list_after_a_heartbeat_of_its_former_process(world):
    assert world.reconciler.observe(Heartbeat("a", "address", [], run="second", number=1))
    assert world.reconciler.observe(Heartbeat("a", "address", [], run="first", number=90))
    assert not world.reconciler.observe(Heartbeat("a", "address", None, run="second", number=2))
    assert world.reconciler.observe(Heartbeat("a", "address", [], run="second", number=3))


def test_replica_whose_stop_is_on_its_way_is_not_counted_on_when_its_worker_returns(tmp_path):
    world = World(tmp_path, "a", "b")
    world.step()
    world.reconciler.want(LAUNCH, 2)
    world.settle()
    world.reconciler.scale("model", 1)
    [late] = world.reconciler.actions()
    [kept] = world.reconciler.find("model").ready
    world.step(16, silent=[late.worker])
    world.reconciler.scale("model", 2)
    assert late in world.step()
    world.settle()
    ready = [replica.info.replica_id for replica in world.reconciler.find("model").ready]
    assert (len(ready), kept.info.replica_id in ready, late.replica_id in ready) == (2, True, False)


def test_start_that_comes_after_its_stop_or_its_end_starts_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("VLPLAT_HOME", str(tmp_path))
    launch, beats = Launch("model", str(tmp_path / "absent"), LaunchOptions()), asyncio.Queue()

    async def send(beat):
        await beats.put(beat)
        return True

    async def run():
        worker = Worker("a", "address", WorkerContext("127.0.0.1", "127.0.0.1", tmp_path, False), send)
        running = asyncio.create_task(worker.run())
        await worker.start_replica("ended", launch)
        while not any(info.exit for info in (await beats.get()).replicas or ()):
            pass
        await worker.stop_replica("stopped")
        for replica_id in ("ended", "stopped", "new"):
            await worker.start_replica(replica_id, launch)
        while not (replicas := (await beats.get()).replicas):
            pass
        await worker.leave(running)
        return [info.replica_id for info in replicas]

    assert asyncio.run(asyncio.wait_for(run(), 60)) == ["new"]


def test_attempt_that_comes_after_its_gateway_gave_it_up_does_not_hold_the_replica():
    async def run():
        replica = Replica(print)
        await replica.abandon(["late"])
        await replica.isolate("gateway", ["late"])

    with pytest.raises(VlplatError, match="aborted"):
        asyncio.run(run())
