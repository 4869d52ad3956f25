"""Running replicas on one machine, and telling the supervisor how they are."""

import asyncio
import itertools
import logging
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cachetools import LRUCache

from vlplat import logs
from vlplat.cluster.rpc.identity import machine_id
from vlplat.cluster.rpc.joining import JoinRefusedError
from vlplat.cluster.worker import disk
from vlplat.cluster.worker.claims import Claim, HeldClaim
from vlplat.cluster.worker.context import WorkerContext
from vlplat.cluster.worker.inventory import Inventory, take_inventory
from vlplat.cluster.worker.replica_process import ReplicaProcess
from vlplat.protocol import settings
from vlplat.protocol.cluster import Heartbeat
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import Launch, LaunchOptions, Replacing, ReplicaInfo
from vlplat.protocol.placement import Device, Plan

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 2.0
_SURVEY_SECONDS = 10.0


class Worker:
    """Starting and stopping are idempotent and return at once. Replicas run on without a supervisor."""

    def __init__(
        self, name: str, address: str, context: WorkerContext, send: Callable[[Heartbeat], Awaitable[bool]]
    ) -> None:
        self._name, self._address, self._context, self._send = name, address, context, send
        self._replicas: dict[str, ReplicaProcess] = {}
        self._changed, self._own_claim = asyncio.Event(), HeldClaim()
        self._machine, self._run, self._beats = machine_id(), uuid.uuid4().hex, itertools.count()
        self._ended: LRUCache[str, None] = LRUCache(1024)  # a start can come late, on an old connection
        self._known: list[ReplicaInfo] | None = None  # what the supervisor has taken
        self._free_bytes, self._leaving, self._has_joined = 0, False, False
        self._last_error: str | None = "It has not joined yet."

    async def run(self) -> None:
        surveying = asyncio.create_task(self._keep_surveying())  # apart, since a driver can hang
        try:
            if own := self._context.own_launch:  # which may be idle, with no replica to claim its files
                await self._own_claim.publish(Claim.of(own, None, {}))
            while True:
                self._changed.clear()
                await self._report()
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        await self._changed.wait()
        finally:
            surveying.cancel()

    async def leave(self, running: asyncio.Task[None]) -> None:
        """Its replicas drain, while others are started elsewhere. Then the task of `run` is ended."""
        self._leaving = True
        for replica in self._replicas.values():
            replica.stop()
        await asyncio.gather(*(replica.ended() for replica in list(self._replicas.values())))
        if running.cancel():
            self._known = None
            await self._report()

    async def start_replica(
        self,
        replica_id: str,
        launch: Launch,
        commit: str | None = None,
        part_commits: dict[str, str] | None = None,
        replacing: Replacing | None = None,
    ) -> None:
        if not (replica_id in self._replicas or replica_id in self._ended or self._leaving):
            replica = ReplicaProcess(
                self._context, replica_id, launch, commit, part_commits or {}, self._changed.set, replacing
            )
            self._replicas[replica_id] = replica
            self._changed.set()

    async def stop_replica(self, replica_id: str, grace: float | None = None) -> None:
        self._ended[replica_id] = None
        if replica := self._replicas.get(replica_id):
            replica.stop(grace=grace)

    async def changed_files(self, launch_id: str) -> list[str]:
        """Of a launch's checkpoint, since any of its replicas here began to load it."""
        stamps = [
            replica.stamps
            for replica in self._replicas.values()
            if replica.stamps and replica.info.launch_id == launch_id and not replica.info.exit
        ]
        return await asyncio.to_thread(lambda: [name for own in stamps for name in own.changed()])

    async def devices(self) -> list[Device]:
        return (await self._context.reservations.survey()).devices

    async def plan(self, source: str, options: LaunchOptions, assumed: list[Device], replicas: int) -> Plan:
        return await self._context.planner.plan(source, options, assumed, replicas)

    async def inventory(self) -> Inventory:
        return await asyncio.to_thread(take_inventory)

    async def downloads(self, launched: list[Claim], source: str | None) -> list[disk.LocalDownload]:
        return await asyncio.to_thread(disk.list_downloads, launched, source)

    async def delete_download(self, launched: list[Claim], source: str) -> int:
        return await asyncio.to_thread(disk.delete_download, launched, source)

    async def read_log(self, name: str, lines: int) -> str | None:
        path = settings.model_log(name)
        return await asyncio.to_thread(logs.read_tail, path, lines) if path.exists() else None

    async def read_log_after(self, name: str, lines: int, after: logs.Positions) -> logs.Excerpts:
        return await asyncio.to_thread(logs.read_excerpts, settings.model_log(name), lines, after)

    async def _report(self) -> None:
        infos = [replica.info for replica in self._replicas.values()]
        stats = {replica_id: replica.stats for replica_id, replica in self._replicas.items()}
        changed = None if infos == self._known and not self._leaving else infos
        beat = Heartbeat(
            self._name,
            self._address,
            changed,
            self._free_bytes,
            self._leaving,
            stats,
            self._machine,
            self._run,
            next(self._beats),
        )
        try:
            taken = await self._send(beat)
        except VlplatError as error:
            if isinstance(error, JoinRefusedError) and not self._has_joined:
                raise
            if self._last_error != error.message:
                logger.warning("%s This worker keeps trying.", error)
            self._known, self._last_error = None, error.message
            return
        self._has_joined = True
        if self._last_error:
            logger.info("Joined as %s, at %s", self._name, self._address)
        self._known, self._last_error = infos if taken else None, None
        if not taken:
            self._changed.set()
        for info in infos if taken else ():
            if info.exit:  # the supervisor has recorded it
                del self._replicas[info.replica_id]
                self._ended[info.replica_id] = None

    async def _keep_surveying(self) -> None:
        while True:
            try:
                *gpus, host = await self.devices()
                self._free_bytes = sum(device.free_bytes for device in gpus or [host])
            except VlplatError as error:
                logger.warning("%s", error)
            await asyncio.sleep(_SURVEY_SECONDS)
