"""Planning several changes together, with the real planner on GPUs that are only described."""

import asyncio

from vlplat.backends import fixed_footprint
from vlplat.gateway.deployments.changes import Change
from vlplat.gateway.deployments.forecast import Forecaster, Placed
from vlplat.placement.planner import make_plan
from vlplat.protocol.deployments.reading import DeclaredModel
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import LaunchOptions
from vlplat.protocol.placement import parse_assumed

MACHINE = parse_assumed("cuda:0=24GiB,cpu=64GiB")


def model(name, gibibytes=14, replicas=1):
    return DeclaredModel(name, str(gibibytes), replicas, LaunchOptions(devices="cuda:0"))


def plan(model, devices):
    if model.model == "0":
        raise VlplatError("There is no folder.")
    footprint = fixed_footprint("fixed", 0, 4096).model_copy(
        update={"vision": int(model.model) * 2**29}
    )  # 2 bytes each
    return make_plan(footprint, devices, model.options, 1)


def forecast(changes, held=(None, None), stop_first=False):
    """`held` is what runs on each worker."""
    running = [Placed(own.name, str(n), plan(own, MACHINE)) for n, own in enumerate(held) if own]
    devices = {str(n): [own.model_copy() for own in MACHINE] for n in range(len(held))}
    for replica in running:
        for device in devices[replica.worker]:
            device.free_bytes -= sum(
                use.used_bytes for use in replica.plan.devices if use.name == device.name
            )

    async def plan_on(*given):
        return plan(*given)

    return asyncio.run(Forecaster(devices, running, plan_on, stop_first).run(changes))


def launch(*given):
    return Change("launch", given[0], None, model(*given))


def test_each_launch_takes_memory_from_the_next():
    assert not forecast([launch("a"), launch("b"), launch("c", 4, 2)]).refused
    change, refusal = forecast([launch("a"), launch("b"), launch("c")]).refused
    assert change.name == "c" and "cuda:0 needs" in refusal
    assert forecast([launch("a", 14, 3)]).refused


def test_scaling_down_and_terminating_give_memory_back():
    two = model("a", replicas=2)
    fewer, gone = Change("scale", "a", two, model("a")), Change("terminate", "a", two, None)
    assert forecast([launch("b"), fewer], (two, two)).refused
    assert not forecast([fewer, launch("b")], (two, two)).refused
    assert forecast([fewer, launch("b", 14, 2)], (two, two)).refused
    assert not forecast([gone, launch("b", 14, 2)], (two, two)).refused


def test_update_needs_room_for_one_more_replica_or_stop_first():
    two = model("a", replicas=2)
    update = [Change("update", "a", two, model("a", 15, 2))]
    assert "--stop-first" in forecast(update, (two, two)).refused[1]
    assert not forecast(update, (two, two, None)).refused
    assert not forecast(update, (two, two), stop_first=True).refused
    assert not forecast([*update, launch("b")], (two, two, None)).refused
    assert forecast([*update, launch("b")], (two, two), stop_first=True).refused[0].name == "b"


def test_model_that_cannot_be_planned_ahead_is_not_refused():
    found = forecast([launch("a", 0)])
    assert not found.refused and found.unknown.endswith("There is no folder.")
