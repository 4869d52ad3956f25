"""The memory that a worker has promised to its replicas, so that no two are promised the same."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from vlplat import system
from vlplat.cluster.waiting import Notifier
from vlplat.cluster.worker.devices import DeviceSurvey, survey_devices
from vlplat.placement.compatibility import gpu_faults
from vlplat.placement.footprint import Footprint
from vlplat.placement.planner import make_plan
from vlplat.protocol.errors import VlplatError, launch_error
from vlplat.protocol.models import Launch, LaunchOptions, lineage_of
from vlplat.protocol.placement import HOST, Device, Plan, devices_in

_SURVEY_SECONDS = 30.0


@dataclass
class _Reservation:
    launch: Launch
    pid: int
    plan: Plan
    has_pool: bool
    loaded: bool = False
    leaving: bool = False

    def untaken(self, device: str) -> int:
        """What it was promised there, and the device still reports as free."""
        uses = {use.name: use for use in self.plan.devices}
        if device in (HOST, "mps"):  # they share their memory
            host = uses[HOST].used_bytes - system.resident_bytes(self.pid)
            return max(0, host) + (self._untaken_on("mps") if "mps" in uses else 0)
        return self._untaken_on(device) if device in uses else 0

    def _untaken_on(self, gpu: str) -> int:
        """A GPU cannot always say who holds what. Weights and a KV pool are taken as a model loads."""
        [use] = (use for use in self.plan.devices if use.name == gpu)
        pool = use.kv_cache_bytes if self.has_pool else 0
        return use.used_bytes - (use.weights_bytes + pool if self.loaded else 0)


class Reservations:
    def __init__(self, survey: Callable[[], DeviceSurvey] = survey_devices) -> None:
        self._survey = survey
        self._reservations: dict[str, _Reservation] = {}
        self._deciding, self._changed = asyncio.Lock(), Notifier()

    @property
    def is_loading(self) -> bool:
        return any(not held.loaded or held.leaving for held in self._reservations.values())

    async def survey(self) -> DeviceSurvey:
        """The devices, with the reservations taken off."""
        reservations = list(self._reservations.values())

        def measure() -> DeviceSurvey:
            # In this order, memory that is taken meanwhile counts twice, and never not at all.
            names = {HOST, "mps", *(use.name for held in reservations for use in held.plan.devices)}
            untaken = {name: sum(held.untaken(name) for held in reservations) for name in names}
            found = self._survey()
            devices = [_less(device, untaken.get(device.name, 0), reservations) for device in found.devices]
            return replace(found, devices=devices)

        try:
            return await asyncio.wait_for(asyncio.to_thread(measure), _SURVEY_SECONDS)
        except TimeoutError:
            raise launch_error("NVIDIA's driver does not answer. Check it with nvidia-smi.") from None

    async def plan(
        self,
        model: Footprint,
        options: LaunchOptions,
        own_bytes: int = 0,
        replicas: int = 1,
        without: Collection[str] = (),
    ) -> Plan:
        """`own_bytes` is what the model's process already holds of the host's memory.

        The replicas in `without` are taken to have stopped.
        """
        freed = Counter({HOST: own_bytes})
        for held in (self._reservations[id_] for id_ in without if id_ in self._reservations):
            uses = {use.name: use.used_bytes for use in held.plan.devices}
            if "mps" in uses:  # they share their memory
                uses[HOST] = uses["mps"] = uses["mps"] + uses.get(HOST, 0)
            freed.update(uses)
        survey = await self.survey()
        devices = [
            device.model_copy(update={"free_bytes": device.free_bytes + freed[device.name]})
            for device in survey.devices
        ]
        faults = _unusable(model, survey)
        devices = [device for device in devices if device.name not in faults]
        causes = list(dict.fromkeys(faults.values()))
        is_left_to_us = options.devices == "auto" and options.device_map is None
        # A build with no CUDA at all was somebody's choice, and the launch goes on with a notice.
        if faults and is_left_to_us and model.cuda_build and not model.engine and len(devices) == 1:
            raise launch_error(" ".join([*causes, "Or give --devices cpu, which is slow."]))
        if faults and options.devices != HOST:
            survey.problems.append(f"The model cannot use {', '.join(faults)}. {' '.join(causes)}")
        if model.sees_gpus and not any(device.uuid for device in survey.devices):
            survey.problems.append("torch sees a GPU that NVML does not report, so no model is put on it.")
        try:
            plan = await asyncio.to_thread(make_plan, model, devices, options, replicas)
        except VlplatError as error:
            error.message = " ".join([error.message, *survey.problems])
            raise
        plan.notices += survey.problems
        if plan.refusal:
            plan.refusal = "\n".join([plan.refusal, *survey.problems])
        return plan

    async def reserve(self, replica_id: str, pid: int, model: Footprint, launch: Launch) -> Plan:
        while True:
            async with self._deciding:
                unsettled = [held for held in self._reservations.values() if not held.loaded or held.leaving]
                # What a model has loaded onto a GPU so far counts twice, so the figures wait for it.
                loading = [held for held in unsettled if not held.loaded]
                gpus = {use.name for held in loading for use in held.plan.devices} - {HOST}
                plan = await self.plan(model, launch.options, system.resident_bytes(pid))
                if plan.fits and gpus.isdisjoint(devices_in(*plan.device_map.values())):
                    self._reservations[replica_id] = _Reservation(launch, pid, plan, model.batches)
                    return plan
                if not unsettled:
                    raise launch_error(plan.refusal or "")
            await self._changed.wait(1.0)

    def predecessors(self, launch: Launch) -> list[str]:
        """The replicas that an update to `launch` replaces."""
        return [
            id_
            for id_, held in self._reservations.items()
            if held.launch.id != launch.id and lineage_of(held.launch.id) == lineage_of(launch.id)
        ]

    async def wait_for_change(self) -> None:
        await self._changed.wait(1.0)

    async def wait_for_release(self, replica_ids: Collection[str]) -> None:
        await self._changed.until(lambda: self._reservations.keys().isdisjoint(replica_ids))

    def settle(self, replica_id: str) -> None:
        self._reservations[replica_id].loaded = True
        self._changed.fire()

    def expect_release(self, replica_id: str) -> None:
        """A launch that needs its memory then waits, and is not refused."""
        if held := self._reservations.get(replica_id):
            held.leaving = True

    def release(self, replica_id: str) -> None:
        """Once its process has gone."""
        self._reservations.pop(replica_id, None)
        self._changed.fire()


def _unusable(model: Footprint, survey: DeviceSurvey) -> dict[str, str]:
    """Why, for each device. Another program's engine does not run on our torch."""
    runner = model.engine.name if model.engine else "torch"
    lacking = {
        device.name: f"This build of {runner} does not support {kind}. See `vlplat doctor`."
        for device in survey.devices
        if (kind := device.name.partition(":")[0]) not in model.device_types
    }
    faults = {} if model.engine else gpu_faults(survey.devices, survey.driver_cuda, model.cuda_build)
    return lacking | faults


def _less(device: Device, untaken: int, reservations: list[_Reservation]) -> Device:
    models: dict[str, int] = {}
    for held in reservations:
        for use in (use for use in held.plan.devices if use.name == device.name):
            models[held.launch.name] = models.get(held.launch.name, 0) + use.used_bytes
    free = min(device.free_bytes - untaken, device.total_bytes - sum(models.values()))
    return device.model_copy(update={"free_bytes": max(0, free), "models": models})
