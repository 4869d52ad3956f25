"""Checking all of a file's changes, and then making them one at a time."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from vlplat.cluster.supervisor.connection import SupervisorConnection
from vlplat.cluster.supervisor.service import Supervisor
from vlplat.cluster.worker.planning import NO_WEIGHTS
from vlplat.gateway.deployments.changes import Change, compare, in_order
from vlplat.gateway.deployments.forecast import Forecaster, Placed
from vlplat.protocol.cluster import UpdateRequest
from vlplat.protocol.deployments.reading import DeclaredModel, read_entries
from vlplat.protocol.deployments.result import AppliedChange, ApplyResult
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.placement import Device, Plan


class Applier:
    """For one request."""

    def __init__(self, supervisor: SupervisorConnection, stop_first: bool) -> None:
        self._call, self._stop_first = supervisor.call, stop_first
        self._notices: list[str] = []

    async def apply(
        self, text: str, local: Mapping[str, Mapping[str, Any]], prune: bool, dry_run: bool
    ) -> ApplyResult:
        try:
            entries = await asyncio.to_thread(read_entries, text)
            infos = await self._call(Supervisor.list_models)
            found = await asyncio.to_thread(compare, entries, local, infos, prune)
            changes = in_order(found.changes, prunes_first=False)
            if growing := [change for change in changes if not change.only_frees]:
                for change in growing:
                    await self._check_alone(change)
                changes = await self._check_together(changes)
        except VlplatError as error:
            raise VlplatError(
                f"{error.message}\nNothing was applied.", error.status, error.code, error.param
            ) from None
        if not dry_run:
            await self._make_all(changes)
        return ApplyResult(
            dry_run=dry_run,
            changes=[AppliedChange(name=change.name, action=change.action) for change in changes],
            unchanged=found.unchanged,
            diff=await asyncio.to_thread(lambda: "".join(change.diff() for change in changes)),
            notices=found.notices + self._notices,
        )

    async def _check_alone(self, change: Change) -> None:
        """All that would refuse its launch, whatever memory is free."""
        assert change.after and change.entry
        try:
            plan = await self._plan_on(change.after, [])
        except VlplatError as error:
            raise error if error.status >= 500 else change.entry.blame(error, "model") from None
        if NO_WEIGHTS in plan.notices:
            raise change.entry.mistake("model", NO_WEIGHTS)
        if plan.refusal and not plan.short_bytes:
            raise change.entry.mistake("model", plan.refusal)

    async def _check_together(self, changes: list[Change]) -> list[Change]:
        """Gives them in their final order."""
        infos = await self._call(Supervisor.list_models)
        workers = [own.name for own in await self._call(Supervisor.workers) if not own.drained]
        found = await self._call(Supervisor.devices)
        if not (devices := {worker: found[worker] for worker in workers if worker in found}):
            raise VlplatError(
                "No worker that takes replicas answers. `vlplat workers` lists them.", 503, "no_worker"
            )
        running = [
            Placed(info.id, worker, replica.plan)
            for info in infos
            if info.ready_replicas
            for worker, replica in await self._call(Supervisor.replicas, info.id)
            if replica.plan
        ]
        forecaster = partial(Forecaster, devices, running, self._plan_on, self._stop_first)
        forecast = await forecaster().run(changes)
        if (pruned_first := in_order(changes, prunes_first=True)) != changes:
            roomier = await forecaster().run(pruned_first)
            if forecast.refused or forecast.is_worse_than(roomier):
                changes, forecast = pruned_first, roomier
                self._notices.append("Models are terminated first, since the others need their memory.")
        self._notices += filter(None, [forecast.unknown])
        if forecast.refused:
            change, refusal = forecast.refused
            message = f"{change.name} does not fit beside the rest. {refusal}"
            # What a model has loaded so far counts twice, and one that is leaving will free its memory.
            is_settled = not any(info.update or info.status in ("LOADING", "TERMINATING") for info in infos)
            if is_settled and workers == list(devices):
                assert change.entry
                raise change.entry.mistake(None, message)
            self._notices.append(f"The free memory is changing, so this may not hold: {message}")
        return changes

    async def _plan_on(self, model: DeclaredModel, devices: list[Device]) -> Plan:
        return await self._call(Supervisor.plan, model.model, model.options, devices, 1, seconds=None)

    async def _make_all(self, changes: Sequence[Change]) -> None:
        for index, change in enumerate(changes):
            try:
                await self._make(change)
            except VlplatError as error:
                lines = [
                    f"{_listed([change])} failed: {error.message}",
                    f"Applied before that: {_listed(changes[:index])}."
                    if index
                    else "Nothing was applied before that.",
                    *[f"Not applied: {_listed(changes[index + 1 :])}."] * (index + 1 < len(changes)),
                    "Mend the cause, and apply the file again.",
                ]
                raise VlplatError("\n".join(lines), 409, "apply_failed") from None

    async def _make(self, change: Change) -> None:
        call, name, model = self._call, change.name, change.after
        if model is None:
            if any(
                info.id == name for info in await call(Supervisor.list_models)
            ):  # it may have gone meanwhile
                await call(Supervisor.terminate, name, seconds=None)
        elif change.action == "scale":
            await call(Supervisor.scale, name, model.replicas, seconds=None)
        elif change.action == "launch":
            await call(Supervisor.launch, model.model, name, model.options, model.replicas, seconds=20)
            await call(Supervisor.wait_ready, name, seconds=None)
        else:
            request = UpdateRequest(
                model.model, model.options.given(), True, model.replicas, self._stop_first
            )
            await call(Supervisor.update, name, request, seconds=20)
            await call(Supervisor.wait_updated, name, seconds=None)


def _listed(changes: Sequence[Change]) -> str:
    return ", ".join(f"{change.action} {change.name}" for change in changes)
