"""The actor that runs replicas on one machine, and tells the supervisor how they are."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from vlplat import system
from vlplat.cluster.actors import xo
from vlplat.cluster.machine import Machine
from vlplat.cluster.replica_process import ReplicaProcess
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import Launch, LaunchOptions
from vlplat.protocol.placement import Device, Plan

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 2.0


class WorkerActor(xo.StatelessActor):  # type: ignore[misc]
    """Starting and stopping are idempotent, so the supervisor may repeat itself."""

    UID = "worker"

    def __init__(self, pool: Any, supervisor: Any, allow_remote_code: bool) -> None:
        super().__init__()
        self._machine, self._supervisor = Machine(pool, allow_remote_code), supervisor
        self._replicas: dict[str, ReplicaProcess] = {}
        self._changed = asyncio.Event()

    async def __post_create__(self) -> None:
        self._heartbeat = asyncio.create_task(self._keep_reporting())

    async def __pre_destroy__(self) -> None:
        self._heartbeat.cancel()
        await asyncio.gather(*map(self.stop_replica, list(self._replicas)))

    async def start_replica(self, replica_id: str, launch: Launch) -> None:
        if replica_id not in self._replicas:
            self._replicas[replica_id] = ReplicaProcess(self._machine, replica_id, launch, self._changed.set)

    async def stop_replica(self, replica_id: str) -> None:
        if replica := self._replicas.get(replica_id):
            try:
                await replica.stop()
            finally:
                self._replicas.pop(replica_id, None)
                self._changed.set()

    async def devices(self) -> list[Device]:
        return (await self._machine.ledger.survey()).devices

    async def plan(self, source: str, options: LaunchOptions, assumed: list[Device]) -> Plan | VlplatError:
        try:
            return await self._machine.planner.plan(source, options, assumed)
        except VlplatError as error:  # xoscar would rewrite it
            return error

    async def read_log(self, name: str, lines: int) -> str | None:
        path = settings.model_log(name)
        return await asyncio.to_thread(system.read_tail, path, lines) if path.exists() else None

    async def _keep_reporting(self) -> None:
        while True:
            self._changed.clear()
            try:
                await self._supervisor.heartbeat(self.address, [r.info for r in self._replicas.values()])
            except Exception:
                logger.exception("The supervisor did not take a heartbeat")
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._changed.wait()
