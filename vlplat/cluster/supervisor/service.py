"""What gateways and workers call on the supervisor, and the loop that acts for the reconciler."""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

from vlplat.cluster.rate_limits import Ledger, Report, Verdict
from vlplat.cluster.rpc.actors import Arguments, Method, Peer, PeerGoneError, Result
from vlplat.cluster.rpc.joining import WORKER
from vlplat.cluster.supervisor import conflicts
from vlplat.cluster.supervisor.deployment import Deployment
from vlplat.cluster.supervisor.downloads import DownloadManager, claims_of, stored_claims
from vlplat.cluster.supervisor.keyring import Keyring
from vlplat.cluster.supervisor.reconciler import Reconciler, Start, Stop
from vlplat.cluster.supervisor.rollouts import Rollouts
from vlplat.cluster.supervisor.routes import RoutePublisher
from vlplat.cluster.supervisor.state import ClusterState
from vlplat.cluster.supervisor.store import Store
from vlplat.cluster.supervisor.writer import StoreWriter
from vlplat.cluster.usage.collector import UsageCollector
from vlplat.cluster.usage.counts import UsageFilter, UsageReport
from vlplat.cluster.waiting import AwakeClock, Notifier
from vlplat.cluster.worker.inventory import describe_catalogue
from vlplat.cluster.worker.service import Worker
from vlplat.logs import Excerpts, Positions
from vlplat.models.registry import load_registry
from vlplat.placement.replicas import plan_for_all
from vlplat.protocol import settings
from vlplat.protocol.api.downloads import DeletedDownload, Downloads
from vlplat.protocol.api.views import Catalogue, Crash, UpdateStarted, WorkerView
from vlplat.protocol.cluster import Heartbeat, ModelEvent, ReplicaStats, RouteUpdate, UpdateRequest
from vlplat.protocol.errors import VlplatError, launch_error, no_model_log
from vlplat.protocol.keys import KEYS_LOST, KeyInfo, KeyRole, NewKey
from vlplat.protocol.models import Launch, LaunchOptions, ModelInfo, Progress, ReplicaInfo, check_name
from vlplat.protocol.placement import Device, Plan

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_JOIN_SECONDS = 8.0  # that a launch waits for a first worker
_MOST_ASKED = 8  # workers, for a plan, a log or the catalogue
_CRASHES_SHOWN = 50


class Supervisor:
    def __init__(self, store: Store) -> None:
        """It reads the store, and so blocks."""
        state = ClusterState(store)
        self._history, self._publisher = state.history, RoutePublisher()
        self._writer = StoreWriter(store, state)
        self._reconciler = Reconciler(state, AwakeClock(), settings.worker_timeout())
        self._running_actions: dict[Start | Stop, asyncio.Task[None]] = {}
        self._peers: dict[str, Peer[Worker]] = {}
        self._stale, self._reconciled = asyncio.Event(), Notifier()
        self._keyring, self._is_temporary = Keyring(store), store.is_temporary
        self._rollouts = Rollouts(self._reconciler, store, self._writer, self._reconciled, self._stale.set)
        self._usage = UsageCollector(store.path.with_name("usage.db"))
        self._ledger = Ledger()
        if self._keyring.has_lost_keys:
            logger.error("%s The file is %s.", KEYS_LOST, store.path)
        self._publish_keys()
        self._publisher.update(self._reconciler)
        for problem in load_registry().broken:
            logger.warning(problem)

    async def run(self) -> None:
        await asyncio.gather(self._keep_reconciling(), self._writer.run())

    async def close(self) -> None:
        """Once `run` has been cancelled."""
        await self._writer.close()

    async def _keep_reconciling(self) -> None:
        while True:
            started = time.monotonic()
            try:
                self._reconcile()
            except Exception:
                logger.exception("Reconciling failed, and is tried again")
            # A burst of changes leaves time for heartbeats.
            await asyncio.sleep(2 * (time.monotonic() - started))
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._stale.wait()

    async def heartbeat(self, beat: Heartbeat) -> bool:
        if beat.replicas is not None:
            self._stale.set()
        return self._reconciler.observe(beat)

    async def routes(self, incarnation: str, version: int, timeout: float) -> RouteUpdate:
        publisher, known = self._publisher, (incarnation, version)
        if timeout:
            await self._reconciled.until(lambda: (publisher.incarnation, publisher.version) != known, timeout)
        elif self._stale.is_set():
            self._reconcile()
        return publisher.since(*known)

    async def launch(self, ref: str, name: str | None, options: LaunchOptions, replicas: int | None) -> str:
        source = load_registry().resolve(ref)
        launch = Launch(check_name(source.default_name if name is None else name), source.location, options)
        await self._require_worker()
        if not self._reconciler.check_launch(launch, replicas):
            await self._check_files(self._reconciler.find(launch.name))
        if self._reconciler.check_launch(launch, replicas):
            async with self._writer.locked():
                if fresh := self._reconciler.check_launch(launch, replicas):
                    await self._writer.save(launch.name, fresh)
                self._reconciler.want(launch, replicas)
        else:  # nothing to save, so a locked store is no obstacle
            self._reconciler.want(launch, replicas)
        self._stale.set()
        return launch.name

    async def wait_ready(self, name: str) -> None:
        """For the launch that has the name now, and not a later one."""
        if error := self._reconciler.progress(name).error:
            raise launch_error(error)
        model = self._reconciler.find(name)
        await self._reconciled.until(
            lambda: model.terminating or (now := model.progress()).error or now.stage == "ready"
        )
        if model.terminating:
            raise conflicts.terminated(name, "it was ready")
        if error := model.progress().error:
            raise launch_error(error)

    async def scale(self, name: str, replicas: int) -> ModelInfo:
        """Returns once exactly that many are running."""
        if replicas > (model := self._reconciler.find_running(name)).wanted:
            await self._check_files(model)  # or its replicas would answer with different weights
        async with self._writer.locked():
            scaled = copy(self._reconciler.find_running(name))
            scaled.scale(replicas)
            await self._writer.save(name, scaled)
            model = self._reconciler.scale(name, replicas)
        self._stale.set()

        def failure() -> VlplatError | None:
            if model.terminating:
                return conflicts.terminated(name, f"it was scaled to {replicas}")
            if model.scaled_to != replicas:
                return conflicts.superseded(name, replicas, model.wanted)
            if model.wanted != replicas:
                return launch_error(model.shortfall or f"Only {model.wanted} of its replicas run.")
            error = model.failure or model.progress().error
            return launch_error(error) if error else None

        await self._reconciled.until(
            lambda: failure() or model.idle or len(model.ready) == len(model.replicas) == model.wanted
        )
        if error := failure():
            raise error
        return model.describe()

    async def update(self, name: str, request: UpdateRequest) -> UpdateStarted:
        self._reconciler.find(name)  # a wrong name is said first
        await self._require_worker()
        return await self._rollouts.update(name, request)

    async def update_progress(self, name: str) -> Progress:
        return self._rollouts.progress(name)

    async def wait_updated(self, name: str) -> None:
        await self._rollouts.wait_updated(name)

    async def cancel_update(self, name: str) -> None:
        await self._rollouts.cancel_update(name)

    async def drain(self, worker: str, wait: bool) -> WorkerView:
        return await self._rollouts.drain(worker, wait)

    async def undrain(self, worker: str) -> None:
        await self._rollouts.undrain(worker)

    async def wake(self, name: str) -> None:
        self._reconciler.wake(name)
        self._stale.set()

    async def terminate(self, name: str) -> None:
        """Returns once its replicas have drained and gone."""
        async with self._writer.locked():
            model = self._reconciler.find(name)
            await self._writer.save(name, None)
            self._reconciler.terminate(model)
        self._stale.set()
        await self._reconciled.until(lambda: self._reconciler.models.get(name) is not model)

    async def list_models(self) -> list[ModelInfo]:
        return [model.describe() for model in self._reconciler.models.values()]

    async def describe(self, name: str) -> ModelInfo:
        return self._reconciler.find(name).describe()

    async def progress(self, name: str) -> Progress:
        return self._reconciler.progress(name)

    async def replicas(self, name: str) -> list[tuple[str, ReplicaInfo]]:
        """Each beside its worker's name."""
        return [
            (r.worker, r.info if r.counts else r.info.model_copy(update={"status": "TERMINATING"}))
            for version in self._reconciler.find(name).versions
            for r in version.replicas.values()
        ]

    async def events(self, name: str) -> list[ModelEvent]:
        """They outlive their model."""
        if not (events := self._history.of(name)):
            self._reconciler.find(name)
        return events

    async def crashes(self) -> list[Crash]:
        return self._history.crashes(_CRASHES_SHOWN)

    async def catalogue(self) -> Catalogue:
        inventories = await self._call_each(list(self._reconciler.workers)[:_MOST_ASKED], Worker.inventory)
        return describe_catalogue(inventories.values())

    async def downloads(self) -> Downloads:
        return await (await self._download_manager()).describe()

    async def delete_download(self, ref: str) -> DeletedDownload:
        return await (await self._download_manager()).delete(ref)

    async def keys(self) -> list[KeyInfo]:
        return self._keyring.describe()

    async def create_key(self, name: str, role: KeyRole, limits: dict[str, Any]) -> NewKey:
        async with self._writer.locked():
            made = await self._writer.write(lambda: self._keyring.create(name, role, limits))
            self._publish_keys()
        return made

    async def update_key(self, name: str, changes: dict[str, Any]) -> KeyInfo:
        async with self._writer.locked():
            changed = await self._writer.write(lambda: self._keyring.update(name, changes))
            self._publish_keys()
        return changed

    async def take_allowance(self, report: Report) -> Verdict:
        return self._ledger.take(report)

    async def revoke_key(self, name: str, allow_keyless: bool) -> None:
        async with self._writer.locked():
            await self._writer.write(lambda: self._keyring.revoke(name, allow_keyless))
            self._publish_keys()

    async def add_usage(self, report: UsageReport) -> bool:
        return await self._usage.add(report)

    async def wait_until_usage_is_due(self, journal_id: str) -> None:
        await self._usage.wait_until_due(journal_id)

    async def usage(self, wanted: UsageFilter, journal_id: str) -> str:
        return await self._usage.read_json(wanted, journal_id)

    async def workers(self) -> list[WorkerView]:
        return self._rollouts.workers()

    async def stats(self) -> tuple[int, dict[str, int], list[tuple[str, str, str, ReplicaStats]]]:
        """The number of workers; each model's restarts; and each replica's model, id, worker and stats."""
        workers = self._reconciler.workers
        replicas = [
            (model.launch.name, replica_id, name, worker.stats.get(replica_id, {}))
            for name, worker in workers.items()
            for replica_id, model in worker.replicas.items()
        ]
        restarts = {name: model.restarts for name, model in self._reconciler.models.items()}
        return len(workers), restarts, replicas

    async def plan(self, ref: str, options: LaunchOptions, assumed: list[Device], replicas: int) -> Plan:
        """Workers are asked in order of free memory. As in a launch, one that refuses is passed over."""
        source, workers = load_registry().resolve(ref).location, self._reconciler.workers
        await self._require_worker()
        placer = self._reconciler.placer
        names = sorted(
            workers if assumed else placer.open_workers(), key=lambda name: -workers[name].free_bytes
        )
        if not names:
            raise VlplatError(placer.refusal({}) or "Every worker is stopping.", 503, "no_worker")
        names = names[: 1 if assumed else replicas + _MOST_ASKED - 1]
        plans: list[Plan] = []
        failures: list[BaseException] = []
        while names and (missing := replicas - sum(plan.fitting_replicas for plan in plans)) > 0:
            count = min(missing, _MOST_ASKED) if plans else 1
            asked, names = names[:count], names[count:]
            calls = (
                self._call(n, Worker.plan, source, options, assumed, replicas, seconds=600) for n in asked
            )
            for reply in await asyncio.gather(*calls, return_exceptions=True):
                failures.append(reply) if isinstance(reply, BaseException) else plans.append(reply)
        if not plans:
            raise failures[0]
        plan = plan_for_all(plans, replicas)
        if not plan.fits:
            plan.notices += dict.fromkeys(f"A worker could not plan it: {failure}" for failure in failures)
        return plan

    async def devices(self) -> dict[str, list[Device]]:
        """By worker."""
        return await self._call_each(self._reconciler.workers, Worker.devices)

    async def read_log(self, name: str, lines: int) -> str:
        logs = await self._call_each(self._log_holders(name), Worker.read_log, name, lines)
        texts = {text: worker for worker, text in logs.items() if text is not None}  # some may share a home
        if not texts:
            raise no_model_log(name)
        return "".join(f"== {worker}\n" * (len(texts) > 1) + text for text, worker in texts.items())

    async def read_log_after(self, name: str, lines: int, after: Positions) -> Excerpts:
        logs = await self._call_each(self._log_holders(name), Worker.read_log_after, name, lines, after)
        return {key: excerpt for own in logs.values() for key, excerpt in own.items()}

    def _log_holders(self, name: str) -> list[str]:
        """A log outlives its model, so that a failure can be read about."""
        model = self._reconciler.models.get(check_name(name))
        likely = [replica.worker for replica in model.replicas.values()] if model else []
        likely += [event.worker for event in reversed(self._history.of(name)) if event.worker]
        workers = self._reconciler.workers
        return [worker for worker in dict.fromkeys([*likely, *workers]) if worker in workers][:_MOST_ASKED]

    async def _download_manager(self) -> DownloadManager:
        models = self._reconciler.models.values()
        kept = await asyncio.to_thread(stored_claims) if self._is_temporary else []
        return DownloadManager(
            list(self._reconciler.workers),
            lambda name, source: self._call(
                name, Worker.downloads, kept + claims_of(models), source, seconds=20
            ),
            lambda name, source: self._call(
                name, Worker.delete_download, kept + claims_of(models), source, seconds=600
            ),
            self._reconciler.absent_workers(),
        )

    async def _check_files(self, model: Deployment) -> None:
        """Each worker is asked, since each has its own copy of a folder."""
        if Path(model.launch.source).is_absolute():
            workers = {replica.worker for replica in model.replicas.values() if replica.reported}
            calls = (self._changed_files(worker, model.launch.id) for worker in workers)
            if changed := sorted({name for names in await asyncio.gather(*calls) for name in names}):
                raise conflicts.changed_files(model.launch.name, changed)

    async def _changed_files(self, worker: str, launch_id: str) -> list[str]:
        with suppress(VlplatError):  # an idle connection may have been forgotten, and the next is a new one
            return await self._call(worker, Worker.changed_files, launch_id)
        is_known = worker in self._reconciler.workers
        return await self._call(worker, Worker.changed_files, launch_id) if is_known else []

    def _publish_keys(self) -> None:
        self._publisher.set_keys(self._keyring.by_hash(), self._keyring.has_lost_keys)
        self._reconciled.fire()

    def _reconcile(self) -> None:
        self._stale.clear()
        for action in self._reconciler.actions():
            if action not in self._running_actions:
                self._running_actions[action] = asyncio.create_task(self._act(action))
        for name in self._peers.keys() - self._reconciler.workers.keys():
            del self._peers[name]
        self._publisher.update(self._reconciler)
        self._writer.schedule_flush()
        self._reconciled.fire()

    async def _act(self, action: Start | Stop) -> None:
        worker, replica_id = action.worker, action.replica_id
        try:
            if isinstance(action, Start):
                await self._call(
                    worker,
                    Worker.start_replica,
                    replica_id,
                    action.launch,
                    action.commit,
                    action.part_commits,
                    action.replacing,
                )
            else:
                await self._call(worker, Worker.stop_replica, replica_id, action.grace)
        except VlplatError as error:
            logger.warning(
                "%s of %s failed, and is tried again: %s", type(action).__name__, replica_id, error
            )
            if isinstance(action, Start):
                self._reconciler.start_failed(action, error.message)
        finally:
            del self._running_actions[action]

    async def _require_worker(self) -> None:
        if not await self._reconciled.until(lambda: self._reconciler.workers, _JOIN_SECONDS):
            message = "No worker has joined. Start one with `vlplat worker --join URL --token T`."
            raise VlplatError(message, 503, "no_worker")

    async def _call(
        self, name: str, method: Method[Worker, *Arguments, Result], *args: *Arguments, seconds: float = 5.0
    ) -> Result:
        try:
            if (worker := self._reconciler.workers.get(name)) is None:
                raise PeerGoneError("it has left")
            if name not in self._peers or self._peers[name].address != worker.address:
                self._peers[name] = Peer(worker.address, WORKER)
            return await self._peers[name].call(method, *args, seconds=seconds)
        except PeerGoneError as error:
            message = (
                f"The worker {name} cannot be reached: {error}. Check its --advertise, and any firewall."
            )
            raise VlplatError(message, 503, "no_worker") from error

    async def _call_each(
        self,
        names: Iterable[str],
        method: Method[Worker, *Arguments, Result],
        *args: *Arguments,
    ) -> dict[str, Result]:
        """One that does not answer is left out, so that listing never waits long on a dead machine."""
        calls = {name: asyncio.create_task(self._call(name, method, *args)) for name in names}
        await asyncio.gather(*calls.values(), return_exceptions=True)
        for failure in filter(None, (call.exception() for call in calls.values())):
            logger.warning("%s: %s", method.__name__, failure)
        return {name: call.result() for name, call in calls.items() if not call.exception()}
