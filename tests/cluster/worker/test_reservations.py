import asyncio
import os
import random
import sqlite3
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from tests.support.hardware import GIB, devices, footprint_of
from vlplat.cluster.supervisor.reconciler import Reconciler, Stop
from vlplat.cluster.supervisor.state import ClusterState
from vlplat.cluster.supervisor.store import Store
from vlplat.cluster.worker.devices import DeviceSurvey
from vlplat.cluster.worker.replacement import Room, find_room
from vlplat.cluster.worker.reservations import Reservations
from vlplat.protocol.cluster import Heartbeat
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import Exit, Launch, LaunchOptions, ReplicaInfo


class Machine:
    """GPUs whose free memory falls when a model loads, as a real one's does."""

    def __init__(self, published, assume):
        self.devices = devices(assume)
        self.reservations = Reservations(
            lambda: DeviceSurvey([device.model_copy() for device in self.devices])
        )
        model = footprint_of(published("llava-hf--llava-1.5-7b-hf"))
        self.model = model.model_copy(update={"device_types": ["cpu", "cuda"]})

    async def launch(self, name, **options):
        plan = await self.reservations.reserve(
            name, os.getpid(), self.model, Launch(name, "", LaunchOptions(**options))
        )
        for use in plan.devices[:-1]:
            [gpu] = (device for device in self.devices if device.name == use.name)
            gpu.free_bytes -= use.weights_bytes
            await asyncio.sleep(0.05)
            gpu.free_bytes -= use.kv_cache_bytes
        self.reservations.settle(name)
        return plan

    def launch_at_once(self, count, **options):
        async def launch_all():
            return await asyncio.gather(
                *(self.launch(f"m{n}", **options) for n in range(count)), return_exceptions=True
            )

        return asyncio.run(launch_all())


def test_launches_at_once_share_a_gpu_until_it_is_full(published):
    machine = Machine(published, "cuda:0=40GiB")
    first, *others = machine.launch_at_once(3, kv_cache="2GiB")
    second, third = sorted(others, key=lambda outcome: isinstance(outcome, VlplatError))  # either may be next
    assert first.device_map == second.device_map
    assert first.devices[0].used_bytes + second.devices[0].used_bytes <= 40 * GIB
    assert second.devices[0].free_bytes == first.devices[0].headroom_bytes
    assert isinstance(third, VlplatError)
    assert "It also holds m0 (" in third.message


def test_launches_at_once_take_different_gpus(published):
    plans = Machine(published, "cuda:0=24GiB,cuda:1=24GiB").launch_at_once(2)
    assert [set(plan.device_map.values()) for plan in plans] == [{"cuda:0"}, {"cuda:1"}]


def test_ranks_reserve_on_each_of_their_gpus_and_free_them_together(published):
    machine = Machine(published, ",".join(f"cuda:{index}=16GiB" for index in range(4)))
    outcomes = machine.launch_at_once(3, tp=2)
    plans = {f"m{n}": own for n, own in enumerate(outcomes) if not isinstance(own, VlplatError)}
    assert sorted(plan.ranks for plan in plans.values()) == [["cuda:0", "cuda:1"], ["cuda:2", "cuda:3"]]

    def reserved():
        return {own.name: own.models for own in asyncio.run(machine.reservations.survey()).devices[:-1]}

    assert reserved() == {
        u.name: {name: u.used_bytes} for name, own in plans.items() for u in own.devices[:-1]
    }
    machine.reservations.release("m0")
    assert [name for name, models in reserved().items() if not models] == plans["m0"].ranks


@pytest.mark.parametrize("stored", ["{}", '{"devices":"cuda:0,cuda:1","context":4096}', '{"cpu_spill":true}'])
def test_model_that_an_earlier_release_split_by_layers_still_starts(published, tmp_path, stored):
    """Its --tp was 1 by default, and defaults were not stored."""
    with closing(sqlite3.connect(tmp_path / "state.db")) as database:
        database.executescript((Path(__file__).parents[1] / "supervisor/released/state-4.sql").read_text())
        database.execute("UPDATE models SET options = ?", [stored])
        database.commit()
    [model] = Store(tmp_path / "state.db").models()
    for gib, expected in ((12, 2), (9, 0)):  # on the smaller, only whole layers fit
        machine = Machine(published, f"cuda:0={gib}GiB,cuda:1={gib}GiB")
        plan = asyncio.run(machine.reservations.reserve("m", os.getpid(), machine.model, model.launch))
        assert (len(plan.ranks), [use.name for use in plan.devices]) == (
            expected,
            ["cuda:0", "cuda:1", "cpu"],
        )


def test_host_memory_that_is_promised_but_untouched_is_not_promised_again_until_released(published):
    machine = Machine(published, "cpu=30GiB")
    first, second = machine.launch_at_once(2)
    assert first.fits
    assert isinstance(second, VlplatError)
    machine.reservations.release("m0")
    assert asyncio.run(machine.reservations.plan(machine.model, LaunchOptions())).fits


def test_gpu_that_this_torch_cannot_use_is_passed_over_with_a_notice(published):
    machine = Machine(published, "cuda:0=80GiB")
    machine.model.device_types, machine.model.cuda_build = ["cpu"], None
    [plan] = machine.launch_at_once(1)
    assert set(plan.device_map.values()) == {"cpu"}
    assert "cannot use cuda:0. This build of torch" in plan.notices[0]
    with pytest.raises(VlplatError, match=r"has no cuda:0.*cannot use cuda:0"):
        asyncio.run(machine.reservations.plan(machine.model, LaunchOptions(devices="cuda:0")))


def test_models_together_keep_within_what_apples_gpu_may_have(published):
    machine = Machine(published, "mps=20GiB,cpu=200GiB")
    machine.model.device_types = ["cpu", "mps"]
    machine.reservations._survey = lambda: DeviceSurvey(
        devices("mps=20GiB,cpu=200GiB")
    )  # its free memory is the host's
    first, second = machine.launch_at_once(2)
    assert first.fits
    assert isinstance(second, VlplatError)


class Fleet(Machine):
    """A reconciler and one worker's reservations. Replicas load at once, and have no process."""

    def __init__(self, published, assume, folder):
        super().__init__(published, assume)
        self.now, self.replicas = 0, {}
        self.reconciler = Reconciler(ClusterState(Store(folder / "state.db")), lambda: self.now, 15)

    def end(self, replica_id, cause):
        self.reservations.release(replica_id)
        ending = {"exit": Exit(cause=cause, message="It ended.")}
        self.replicas[replica_id] = self.replicas[replica_id].model_copy(update=ending)

    async def step(self):
        self.now += 1
        self.reconciler.observe(Heartbeat("worker", "address", list(self.replicas.values())))
        self.replicas = {id_: info for id_, info in self.replicas.items() if not info.exit}
        for action in self.reconciler.actions():
            if isinstance(action, Stop):
                self.end(action.replica_id, "stopped")
                continue
            id_, launch = action.replica_id, action.launch
            info = self.replicas[id_] = ReplicaInfo(
                replica_id=id_, model_uid=launch.name, launch_id=launch.id
            )
            try:
                info.plan = await self.reservations.reserve(id_, os.getpid(), self.model, launch)
            except VlplatError:
                self.end(id_, "refused")
            else:
                self.reservations.settle(id_)
                info.status = "READY"


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 2))])
def test_what_is_reserved_is_the_sum_of_the_live_replicas_plans(published, tmp_path, seed):
    fleet, choose = Fleet(published, "cuda:0=80GiB,cuda:1=48GiB,cpu=256GiB", tmp_path), random.Random(seed)

    def act():
        name, count = choose.choice("abc"), choose.randint(1, 4)
        live = [id_ for id_, info in fleet.replicas.items() if not info.exit]
        if (model := fleet.reconciler.models.get(name)) is None:
            options = LaunchOptions(kv_cache=choose.choice(["2GiB", "5GiB", None]))
            fleet.reconciler.want(Launch(name, "/model", options), count)
        elif live and choose.random() < 0.3:
            fleet.end(choose.choice(live), "crash")
        elif model.terminating or model.failure or choose.random() < 0.2:
            fleet.reconciler.terminate(model)
        else:
            fleet.reconciler.scale(name, count)

    async def run():
        most_together = 0
        for _ in range(40):
            act()
            await fleet.step()
            live = [info for info in fleet.replicas.values() if not info.exit]
            for device in (await fleet.reservations.survey()).devices:
                uses = [(i.model_uid, use) for i in live for use in i.plan.devices if use.name == device.name]
                planned = Counter()
                for name, use in uses:
                    planned[name] += use.used_bytes
                assert device.models == planned
                assert device.free_bytes + planned.total() <= device.total_bytes
                if device.name != "cpu":
                    most_together = max([most_together, *Counter(name for name, _ in uses).values()])
        return most_together

    assert asyncio.run(run()) > 1


@pytest.mark.parametrize("assume", ["cuda:0=80GiB,cuda:1=24GiB", "cuda:0=80GiB,cpu=8GiB"])
def test_as_many_replicas_launch_as_were_planned(published, assume):
    machine = Machine(published, assume)
    planned = asyncio.run(
        machine.reservations.plan(machine.model, LaunchOptions(), replicas=8)
    ).fitting_replicas
    assert 1 < planned == sum(not isinstance(own, VlplatError) for own in machine.launch_at_once(planned + 1))


def room_for_update(machine, replacing, **options):
    async def find():
        await machine.launch("m", **options)
        [old] = (held.launch for held in machine.reservations._reservations.values())
        launch = old.updated("", old.options)
        plan_without = partial(machine.reservations.plan, machine.model, launch.options, 0, 1)
        return await find_room(plan_without, machine.reservations.predecessors(launch), replacing)

    return asyncio.run(find())


def test_update_on_a_full_gpu_gives_the_numbers_and_the_flag_which_then_makes_room(published):
    refusal = room_for_update(Machine(published, "cuda:0=24GiB"), "beside").refusal
    assert all(
        part in refusal for part in ("do not both fit", "--stop-first", "GiB free", "It also holds m (")
    )
    assert room_for_update(Machine(published, "cuda:0=24GiB"), "in_place") == Room(replaces=["m"])
    assert room_for_update(Machine(published, "cuda:0=24GiB,cuda:1=24GiB"), "beside") == Room()


def test_update_that_gets_a_smaller_kv_cache_beside_the_old_replica_says_so(published):
    [notice] = room_for_update(Machine(published, "cuda:0=44GiB"), "beside").notices
    assert "its KV cache holds" in notice
