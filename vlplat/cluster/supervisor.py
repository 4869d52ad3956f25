"""The actor that holds what should run. Tokens never pass through it."""

import asyncio
import logging
from typing import Any

from vlplat.cluster.actors import xo
from vlplat.cluster.reconciler import Reconciler, Start, Stop
from vlplat.cluster.worker import WorkerActor
from vlplat.models.registry import load_registry
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import Launch, LaunchOptions, ModelInfo, Progress, ReplicaInfo, check_name
from vlplat.protocol.placement import Device, Plan

logger = logging.getLogger(__name__)


class SupervisorActor(xo.StatelessActor):  # type: ignore[misc]
    UID = "supervisor"

    def __init__(self) -> None:
        super().__init__()
        self._reconciler = Reconciler()
        self._acting: dict[Start | Stop, asyncio.Task[None]] = {}
        for problem in load_registry().broken:
            logger.warning(problem)

    async def heartbeat(self, worker: str, replicas: list[ReplicaInfo]) -> None:
        self._reconciler.observe(worker, replicas)
        self._reconcile()

    async def launch(self, ref: str, name: str | None, options: LaunchOptions) -> str:
        source = load_registry().resolve(ref)
        launch = Launch(check_name(source.default_name if name is None else name), source.location, options)
        self._reconciler.want(launch)
        self._reconcile()
        return launch.name

    async def terminate(self, name: str) -> None:
        model = self._reconciler.find(name)
        model.terminating = True
        try:
            if model.worker:
                await (await _worker_at(model.worker)).stop_replica(model.replica.replica_id)
        finally:
            self._reconciler.forget(model)

    async def plan(self, ref: str, options: LaunchOptions, assumed: list[Device]) -> Plan:
        if not self._reconciler.workers:
            raise VlplatError("No worker has reported yet. Try again in a moment.", 503, "model_not_ready")
        worker = await _worker_at(self._reconciler.workers[0])
        plan: Plan | VlplatError = await worker.plan(load_registry().resolve(ref).location, options, assumed)
        if isinstance(plan, VlplatError):
            raise plan
        return plan

    async def devices(self) -> dict[str, list[Device]]:
        """By worker."""
        return {address: await (await _worker_at(address)).devices() for address in self._reconciler.workers}

    async def list_models(self) -> list[ModelInfo]:
        return [model.describe() for model in self._reconciler.models.values()]

    async def describe(self, name: str) -> ModelInfo:
        return self._reconciler.find(name).describe()

    async def progress(self, name: str) -> Progress:
        return self._reconciler.progress(name)

    async def replicas(self, name: str) -> list[ReplicaInfo]:
        model = self._reconciler.find(name)
        return [model.replica.model_copy(update={"status": model.status})]

    async def read_log(self, name: str, lines: int) -> str:
        """A log outlives its model, so that a failure can be read about."""
        for address in self._reconciler.workers:
            text: str | None = await (await _worker_at(address)).read_log(check_name(name), lines)
            if text is not None:
                return text
        raise VlplatError(f"No model named {name!r} has been launched here.", 404, "model_not_found")

    def _reconcile(self) -> None:
        for action in self._reconciler.actions():
            if action not in self._acting:
                self._acting[action] = asyncio.create_task(self._act(action))

    async def _act(self, action: Start | Stop) -> None:
        try:
            worker = await _worker_at(action.worker)
            if isinstance(action, Start):
                await worker.start_replica(action.replica_id, action.launch)
            else:
                await worker.stop_replica(action.replica_id)
        except Exception:
            logger.exception("%s failed; the next heartbeat tries it again", action)
        finally:
            del self._acting[action]


async def _worker_at(address: str) -> Any:
    return await xo.actor_ref(address=address, uid=WorkerActor.UID)
