import asyncio
import os

import pytest

from tests.support.hardware import GIB, devices, footprint_of
from vlplat.cluster.devices import Survey
from vlplat.cluster.ledger import Ledger
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import Launch, LaunchOptions


class Machine:
    """Cards whose free memory falls when a model loads, as a real one's does."""

    def __init__(self, shared, assume):
        self.devices = devices(assume)
        self.ledger = Ledger(lambda: Survey([device.model_copy() for device in self.devices]))
        model = footprint_of(shared / "checkpoints" / "llava-hf--llava-1.5-7b-hf")
        self.model = model.model_copy(update={"device_types": ["cpu", "cuda"]})

    async def launch(self, name, **options):
        plan = await self.ledger.reserve(
            name, os.getpid(), self.model, Launch(name, "", LaunchOptions(**options))
        )
        for use in plan.devices[:-1]:
            [card] = (device for device in self.devices if device.name == use.name)
            card.free_bytes -= use.weights_bytes
            await asyncio.sleep(0.05)
            card.free_bytes -= use.kv_cache_bytes
        self.ledger.settle(name)
        return plan

    def launch_at_once(self, count, **options):
        async def launch_all():
            return await asyncio.gather(
                *(self.launch(f"m{n}", **options) for n in range(count)), return_exceptions=True
            )

        return asyncio.run(launch_all())


def test_launches_at_once_share_a_card_until_it_is_full(shared):
    machine = Machine(shared, "cuda:0=40GiB")
    first, *others = machine.launch_at_once(3, kv_cache="2GiB")
    second, third = sorted(others, key=lambda outcome: isinstance(outcome, VlplatError))  # either may be next
    assert first.device_map == second.device_map
    assert first.devices[0].used_bytes + second.devices[0].used_bytes <= 40 * GIB
    assert second.devices[0].free_bytes == first.devices[0].headroom_bytes
    assert isinstance(third, VlplatError)
    assert "It also holds m0 (" in third.message


def test_launches_at_once_take_different_cards(shared):
    plans = Machine(shared, "cuda:0=24GiB,cuda:1=24GiB").launch_at_once(2)
    assert [set(plan.device_map.values()) for plan in plans] == [{"cuda:0"}, {"cuda:1"}]


def test_host_memory_that_is_promised_but_untouched_is_not_promised_again_until_released(shared):
    machine = Machine(shared, "cpu=30GiB")
    first, second = machine.launch_at_once(2)
    assert first.fits
    assert isinstance(second, VlplatError)
    machine.ledger.release("m0")
    assert asyncio.run(machine.ledger.plan(machine.model, LaunchOptions())).fits


def test_card_that_this_torch_cannot_use_is_passed_over_with_a_notice(shared):
    machine = Machine(shared, "cuda:0=80GiB")
    machine.model.device_types, machine.model.cuda_build = ["cpu"], None
    [plan] = machine.launch_at_once(1)
    assert set(plan.device_map.values()) == {"cpu"}
    assert "cannot use cuda:0. This build of torch" in plan.notices[0]
    with pytest.raises(VlplatError, match=r"has no cuda:0.*cannot use cuda:0"):
        asyncio.run(machine.ledger.plan(machine.model, LaunchOptions(devices="cuda:0")))


def test_models_together_keep_within_what_apples_gpu_may_have(shared):
    machine = Machine(shared, "mps=20GiB,cpu=200GiB")
    machine.model.device_types = ["cpu", "mps"]
    machine.ledger._survey = lambda: Survey(devices("mps=20GiB,cpu=200GiB"))  # its free memory is the host's
    first, second = machine.launch_at_once(2)
    assert first.fits
    assert isinstance(second, VlplatError)
