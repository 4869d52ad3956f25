"""Whether changes fit together: each is planned on the memory that those before it would leave."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from vlplat.cluster.worker.replacement import find_room
from vlplat.gateway.deployments.changes import Change
from vlplat.placement.replicas import shortcoming
from vlplat.protocol.deployments.reading import DeclaredModel
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import Replacing
from vlplat.protocol.placement import HOST, Device, Plan

PlanOn = Callable[[DeclaredModel, list[Device]], Awaitable[Plan]]

_MOST_PLANS = 500


@dataclass(frozen=True)
class Placed:
    """One replica."""

    model: str
    worker: str
    plan: Plan


@dataclass
class Forecast:
    plans: dict[str, Plan] = field(default_factory=dict)  # of each model's last new replica
    refused: tuple[Change, str] | None = None
    unknown: str | None = None  # why it ends early

    def is_worse_than(self, other: "Forecast") -> bool:
        if self.refused or other.refused:
            return not other.refused
        pairs = [(plan, other.plans[name]) for name, plan in self.plans.items() if name in other.plans]
        return any(shortcoming(a, b) or a.kv_cache_tokens < 0.9 * b.kv_cache_tokens for a, b in pairs)


class Forecaster:
    """Workers are chosen much as the supervisor would choose them. Each one is for one `run`."""

    def __init__(
        self,
        devices: Mapping[str, list[Device]],
        running: Sequence[Placed],
        plan_on: PlanOn,
        stop_first: bool,
    ) -> None:
        """`devices` are by worker, and their free memory is what `running` leaves."""
        self._devices, self._plan_on, self._stop_first = devices, plan_on, stop_first
        self._running, self._placed, self._plans_left = running, list(running), _MOST_PLANS

    async def run(self, changes: Sequence[Change]) -> Forecast:
        forecast = Forecast()
        for change in changes:
            try:
                refusal = await self._make(change)
            except VlplatError as error:
                forecast.unknown = (
                    f"It cannot be told whether {change.name} fits beside the rest. {error.message}"
                )
                break
            if refusal:
                forecast.refused = change, refusal
                break
            if not change.only_frees:
                forecast.plans[change.name] = self._of(change.name)[-1].plan
        return forecast

    async def _make(self, change: Change) -> str | None:
        old, wanted = self._of(change.name), change.after.replicas if change.after else 0
        kept = min(len(old), wanted) if change.action == "scale" else 0
        replaced = old if change.action == "update" else []
        for _ in range(wanted - kept):
            assert change.after
            if refusal := await self._add(change.after, replaced):
                return refusal
        self._remove(old[kept:])
        return None

    async def _add(self, model: DeclaredModel, old: list[Placed]) -> str | None:
        """One of `old` gives way to it."""
        own = Counter(each.worker for each in self._of(model.name) if not _is_among(each, old))
        load, holders = Counter(each.worker for each in self._placed), {each.worker for each in old}
        replacing: Replacing = "in_place" if self._stop_first else "beside"

        def rank(worker: str) -> tuple[int, ...]:
            *gpus, host = self._devices[worker]
            free = sum(device.free_bytes for device in gpus or [host])
            return self._stop_first and worker not in holders, own[worker], load[worker], -free

        refusals = []
        for worker in sorted(self._devices, key=rank):
            here = {str(index): each for index, each in enumerate(old) if each.worker == worker}
            plan_without = partial(self._plan, model, worker, here)
            room = await find_room(plan_without, list(here), replacing)
            if room.refusal:
                refusals.append(room.refusal)
                continue
            self._placed.append(Placed(model.name, worker, await plan_without(room.replaces)))
            gone = [here[index] for index in room.replaces] or [*here.values(), *old][:1]
            self._remove(gone)
            old[:] = [each for each in old if not _is_among(each, gone)]
            return None
        return min(refusals, key=lambda refusal: "--stop-first" not in refusal)

    async def _plan(
        self, model: DeclaredModel, worker: str, old: dict[str, Placed], without: Sequence[str]
    ) -> Plan:
        self._plans_left -= 1
        if self._plans_left < 0:
            raise VlplatError("There are too many replicas to plan ahead.")
        stopped = [old[index] for index in without]
        freed = _held(self._running, worker)
        freed.subtract(_held([each for each in self._placed if not _is_among(each, stopped)], worker))
        devices = [
            device.model_copy(
                update={"free_bytes": max(0, device.free_bytes + freed[device.name]), "models": {}}
            )
            for device in self._devices[worker]
        ]
        return await self._plan_on(model, devices)

    def _of(self, name: str) -> list[Placed]:
        return [each for each in self._placed if each.model == name]

    def _remove(self, gone: Sequence[Placed]) -> None:
        self._placed = [each for each in self._placed if not _is_among(each, gone)]


def _is_among(replica: Placed, others: Sequence[Placed]) -> bool:
    return any(replica is other for other in others)


def _held(replicas: Sequence[Placed], worker: str) -> Counter[str]:
    held = Counter[str]()
    for use in (use for each in replicas if each.worker == worker for use in each.plan.devices):
        held[use.name] += use.used_bytes
    held[HOST] += held["mps"]  # they share their memory
    held["mps"] = held[HOST]
    return held
