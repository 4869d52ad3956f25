"""What should run, what does run, and what to do about the difference. No I/O happens here."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache, TTLCache

from vlplat.cluster.supervisor import conflicts
from vlplat.cluster.supervisor.deployment import Deployment, PendingUpdate, ReplicaRecord
from vlplat.cluster.supervisor.rollout.moves import Mover
from vlplat.cluster.supervisor.rollout.placer import Placer, WorkerRecord
from vlplat.cluster.supervisor.rollout.updates import Updater
from vlplat.cluster.supervisor.state import ClusterState
from vlplat.protocol.cluster import Heartbeat
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import Exit, Launch, Progress, Replacing, ReplicaInfo, lineage_of

MAX_RESTARTS = 6  # with no request completed between them. Two requests that crash it cost no more.
_STABLE_SECONDS = 600.0  # a replica that lived this long was in no crash loop
_LONGEST_BACK_OFF = 60.0
_REPEAT_SECONDS = 3.0


@dataclass(frozen=True)
class Start:
    worker: str
    replica_id: str
    launch: Launch = field(hash=False)  # its options can hold a dict
    commit: str | None = None
    part_commits: dict[str, str] = field(default_factory=dict, compare=False)
    replacing: Replacing | None = None


@dataclass(frozen=True)
class Stop:
    worker: str
    replica_id: str
    grace: float | None = None


class Reconciler:
    """Launching, scaling, recovering and restarting are all `observe`, then `actions`."""

    def __init__(self, state: ClusterState, clock: Callable[[], float], worker_timeout: float) -> None:
        self._state, self._clock, self._worker_timeout = state, clock, worker_timeout
        self.models = state.models
        self.workers: dict[str, WorkerRecord] = {}
        self.placer = Placer(self.workers, state.drained)
        self.updater, self.mover = (
            Updater(state, self.placer, clock),
            Mover(state, self.placer, clock, worker_timeout),
        )
        self._awaited, self._started_at = set(state.stored_workers), clock()
        self._failures: LRUCache[str, str] = LRUCache(256)  # the name is free, the cause still visible
        self._dismissed: LRUCache[str, float | None] = LRUCache(1024)  # forgotten replicas, with their grace
        self._gone: TTLCache[str, None] = TTLCache(256, 24 * 3600, clock)  # workers
        self._terminated: LRUCache[str, bool] = LRUCache(256)  # whether each had been ready

    def is_settled(self, model: Deployment) -> bool:
        return not (model.restored and self._awaited)

    def absent_workers(self) -> list[str]:
        """Those that it knew, and has not heard from of late."""
        return [name for name in {*self._awaited, *self._gone} if name not in self.workers]

    # What users ask for.

    def check_launch(self, launch: Launch, replicas: int | None) -> Deployment | None:
        """What `want` would add, or None where that runs already. It changes nothing."""
        name, model = launch.name, self.models.get(launch.name)
        if model and model.update:
            raise conflicts.updating(name)
        if model is None or (model.failure and not model.replicas):
            self._check_aliases(launch)
            return Deployment(launch, int(time.time()), replicas or (model.wanted if model else 1))
        if model.terminating or model.failure:
            raise VlplatError(f"{name} is being terminated. Launch it again in a moment.", 409, "name_taken")
        if not model.satisfies(launch):
            raise conflicts.other_launch(model.launch, launch)
        if replicas not in (None, model.wanted):
            message = f"{name} is already running, with {model.wanted} replicas. `vlplat scale` changes that."
            raise VlplatError(message, 409, "name_taken", "replicas")
        return None

    def want(self, launch: Launch, replicas: int | None) -> None:
        if fresh := self.check_launch(launch, replicas):
            self._failures.pop(launch.name, None)
            self._terminated.pop(launch.name, None)
            self.models[launch.name] = fresh
            self._state.note_changed(launch.name)
            self._note(fresh, "INFO", f"Launched {launch.source}.")
        else:
            self.models[launch.name].shortfall = None

    def check_update(self, model: Deployment, update: PendingUpdate) -> PendingUpdate | None:
        """None where that very update is under way. It changes nothing."""
        name, target = model.launch.name, update.target
        if running := model.update:
            if (target.launch, target.wanted) != (running.target.launch, running.target.wanted):
                raise conflicts.updating(name)
            is_same = update.stop_first == running.stop_first and not running.failure
            return None if is_same else PendingUpdate(running.target, update.stop_first)
        if model.terminating:
            raise conflicts.terminated(name, "it was updated")
        if model.proven < model.wanted and not model.failure:
            message = f"{name} is still starting. Update it once it is ready, or terminate it."
            raise VlplatError(message, 409, "model_not_ready")
        self._check_aliases(target.launch)
        return update

    def _check_aliases(self, launch: Launch) -> None:
        conflicts.check_aliases(
            launch, (own.launch for model in self.models.values() for own in model.versions)
        )

    def find_running(self, name: str) -> Deployment:
        if (model := self.find(name)).update:
            raise conflicts.updating(name)
        if model.terminating or model.failure:
            raise VlplatError(f"{name} is not running. Launch it again.", 409, "model_not_ready")
        return model

    def scale(self, name: str, replicas: int) -> Deployment:
        model = self.find_running(name)
        model.scale(replicas)
        self._state.note_changed(name)
        self._note(model, "INFO", f"Scaled to {replicas}.")
        return model

    def wake(self, name: str) -> None:
        if (model := self.find(name)).idle and not model.terminating:
            model.wake()
            self._state.note_changed(name)
            self._note(model, "INFO", "A request woke it.")

    def terminate(self, model: Deployment) -> None:
        model.terminating, self._terminated[model.launch.name] = True, bool(model.proven)
        self.updater.abandon(model)
        self._state.note_changed(model.launch.name)

    def find(self, name: str) -> Deployment:
        if model := self.models.get(name):
            return model
        if name in self._terminated:
            when = "" if self._terminated[name] else " before it was ready"
            message = f"{name} was terminated{when}. `vlplat launch --model …` starts it again."
            raise VlplatError(message, 404, "model_not_found", "model")
        if failure := self._failures.get(name):
            raise VlplatError(f"{name} is not running. {failure}", 404, "model_not_found", "model")
        running = f"Running: {', '.join(list(self.models)[:20])}." if self.models else "Nothing is running."
        message = f"No model is named {name[:200]!r}. {running} `vlplat launch --model …` starts one."
        raise VlplatError(message, 404, "model_not_found", "model")

    def progress(self, name: str) -> Progress:
        failure = self._failures.get(name)
        return Progress(stage="failed", error=failure) if failure else self.find(name).progress()

    # What workers report.

    def observe(self, beat: Heartbeat) -> bool:
        """False asks for the list of replicas, which the worker had left out as known."""
        if (worker := self.workers.get(beat.worker)) is None:
            if beat.replicas is None:
                return False
            if beat.worker not in self._awaited:
                self._state.note_worker(beat.worker, True)
            worker = self.workers[beat.worker] = WorkerRecord("", self._clock())
            self._awaited.discard(beat.worker)
        if not worker.takes(beat):
            return False
        if (worker.address, worker.run) != (beat.address, beat.run):  # it is new, or has restarted
            for model in self.models.values():
                model.unconfirmed = {n: r for n, r in model.unconfirmed.items() if r.worker != beat.worker}
            worker.machine, worker.joined_at = beat.machine or beat.worker, self._clock()
            self.mover.note_joined(beat.worker)
        worker.address, worker.last_seen = beat.address, self._clock()
        worker.run, worker.number = beat.run, beat.number
        for replica_id, model in worker.replicas.items():
            before, now = worker.stats.get(replica_id, {}), beat.stats.get(replica_id, {})
            model.crashes = 0 if now.get("completed", 0) > before.get("completed", 0) else model.crashes
        worker.free_bytes, worker.leaving, worker.stats = beat.free_bytes, beat.leaving, beat.stats
        if beat.replicas is not None:
            listed, worker.orphans = {info.replica_id for info in beat.replicas}, set()
            for info in beat.replicas:
                self._observe_replica(beat.worker, info)
            for replica_id, model in list(worker.replicas.items()):
                if replica_id not in listed and (model.replicas[replica_id].reported or beat.leaving):
                    self._lose(model, replica_id, "its worker no longer has it")
            if beat.leaving and all(info.exit for info in beat.replicas):
                self._drop_worker(beat.worker)
        return True

    def start_failed(self, action: Start, reason: str) -> None:
        """A worker that sends heartbeats and cannot be called would otherwise hold a launch for ever."""
        worker = self.workers.get(action.worker)
        model = worker and worker.replicas.get(action.replica_id)
        if model and (replica := model.replicas.get(action.replica_id)) and not replica.reported:
            replica.failed_starts += 1
            # A dead worker is dropped before this.
            if (replica.failed_starts - 1) * _REPEAT_SECONDS > self._worker_timeout:
                model.refused[self._remove(model, action.replica_id).worker] = reason

    def _observe_replica(self, worker: str, info: ReplicaInfo) -> None:
        if info.exit:
            kind = "INFO" if info.exit.cause == "stopped" else "ERROR"
            fields = {"replica_id": info.replica_id, "worker": worker, "exit": info.exit.model_dump()}
            self._state.history.note(info.model_uid, kind, info.exit.message, **fields)
        named = self.models.get(info.model_uid)
        if named is None or lineage_of(named.launch.id) != lineage_of(info.launch_id):
            if not info.exit and (info.status != "TERMINATING" or info.has_grace):
                self.workers[worker].orphans.add(info.replica_id)
            return
        model = self.workers[worker].replicas.get(info.replica_id) or next(
            (version for version in named.versions if version.launch.id == info.launch_id), named
        )
        if info.exit:
            if info.exit.cause in ("crash", "hang"):
                named.died.append(info.replica_id)
            if info.replica_id in model.replicas:
                self._after_exit(named, self._remove(model, info.replica_id), info.exit, info)
            return
        replica = model.replicas.setdefault(info.replica_id, ReplicaRecord(info, worker))
        self.workers[worker].replicas[info.replica_id] = model
        is_outdated = model.launch.id != info.launch_id  # an update has replaced it
        if not replica.stopping and (is_outdated or info.has_grace):
            replica.stop(None if named.terminating else self.updater.grace)
        if not replica.stopping and info.replica_id in self._dismissed:  # its stop may be on its way
            replica.stop(self._dismissed[info.replica_id])
        if is_outdated:
            replica.info, replica.reported = info, True
            return
        if info.answered and not replica.info.answered:
            model.crashes = 0
        if info.commit and not model.commit and not model.terminating:
            model.commit = info.commit
            self._state.note_changed(model.launch.name)
        if info.part_commits and not model.part_commits and not model.terminating:
            model.part_commits = info.part_commits
            self._state.note_changed(model.launch.name)
        if info.plan and not replica.info.plan:  # a worker has taken it
            model.problem = None
        replica.info, replica.reported = info, True
        if info.status == "READY" and replica.ready_at is None:
            replica.ready_at, model.loaded, model.rounds = self._clock(), info.loaded, 0
            if info.loaded and info.loaded.task != model.task:
                model.task = info.loaded.task
                self._state.note_changed(model.launch.name)

    def _after_exit(self, model: Deployment, replica: ReplicaRecord, how: Exit, info: ReplicaInfo) -> None:
        if how.cause == "stopped" or replica.stopping or self.updater.note_exit(model, replica, how, info):
            return
        if model.move and model.move.new_id == info.replica_id:
            model.refused[replica.worker] = how.message
            return
        is_trial = model.wanted > model.proven and len(model.ready) >= model.proven
        if info.loaded is None and (how.cause == "refused" or is_trial):
            model.refused[replica.worker] = how.message
            return
        lived = 0 if replica.ready_at is None else self._clock() - replica.ready_at
        is_fresh = lived > _STABLE_SECONDS or (info.answered and not replica.info.answered)
        model.crashes, model.restarts = (0 if is_fresh else model.crashes) + 1, model.restarts + 1
        if model.crashes > MAX_RESTARTS + model.wanted - 1 and not model.ready:
            model.failure = (
                f"It failed {model.crashes} times in a row, and is not started again. The last time: "
                f"{how.message} Launch it again to retry."
            )
            self._note(model, "ERROR", model.failure)
        elif model.crashes > model.wanted:  # all may die together, once, with no delay
            model.not_before = self._clock() + _back_off((model.crashes - 1) // model.wanted - 1)

    def _remove(self, model: Deployment, replica_id: str) -> ReplicaRecord:
        replica = model.replicas.pop(replica_id)
        del self.workers[replica.worker].replicas[replica_id]
        if replica.stopping:
            self._dismissed[replica_id] = replica.grace
        if replica.ready_at is not None:  # the count in it is no longer true
            model.shortfall = None
        return replica

    def _lose(self, model: Deployment, replica_id: str, why: str) -> None:
        replica = self._remove(model, replica_id)
        if replica.reported:
            model.restarts += replica.counts
            fields = {"replica_id": replica_id, "worker": replica.worker}
            self._note(model, "WARNING", f"A replica was lost: {why}.", **fields)

    def _drop_worker(self, name: str) -> None:
        """If it was only paused, it returns as new: its replicas are adopted, and any surplus stopped."""
        for replica_id, model in list(self.workers[name].replicas.items()):
            if (replica := model.replicas[replica_id]).is_ready:
                self.models[model.launch.name].unconfirmed[replica_id] = replica
            self._lose(model, replica_id, f"its worker was silent for {self._worker_timeout:g} s")
        del self.workers[name]
        self._gone[name] = None
        self._state.note_worker(name, False)

    # The difference.

    def actions(self) -> list[Start | Stop]:
        overdue = self._clock() - self._worker_timeout
        for name in [name for name, worker in self.workers.items() if worker.last_seen < overdue]:
            self._drop_worker(name)
        while self._awaited and self._started_at < overdue:
            self._state.note_worker(self._awaited.pop(), False)
        actions: list[Start | Stop] = [Stop(n, id_) for n, w in self.workers.items() for id_ in w.orphans]
        for model in list(self.models.values()):
            self._balance(model)
            actions += (action for own in model.versions for action in self._pending_actions(own))
            if model.terminating and not model.replicas and self.is_settled(model):
                del self.models[model.launch.name]
        return actions

    def _balance(self, model: Deployment) -> None:
        settled = self.is_settled(model)
        if model.unconfirmed and (len(model.serving) >= model.wanted or model.idle or model.terminating):
            model.unconfirmed = {}
        if model.update and settled and self.updater.advance(model):
            self._add_replicas(model, 0 if model.failure or model.idle else model.wanted)
        if model.update:
            return
        if settled:
            self.mover.advance(model)
        ready = model.ready
        if len(ready) >= model.wanted:
            model.refused, model.problem = {}, None
        proven = max(model.proven, min(len(ready), model.wanted))
        idle = model.idle or (settled and len(ready) >= model.wanted and all(r.info.idle for r in ready))
        if (proven, idle) != (model.proven, model.idle) and not model.terminating:
            if idle and not model.idle:
                self._note(model, "INFO", "It was idle, and is unloaded until the next request.")
            model.proven, model.idle = proven, idle
            self._state.note_changed(model.launch.name)

        goal = 0 if model.terminating or model.failure or model.idle else model.wanted
        if goal and settled:
            self._note_recovery(model, len(ready))
        self.placer.trim(model, goal + bool(goal and model.move))
        if settled:
            self._add_replicas(model, goal)

    def _note_recovery(self, model: Deployment, ready: int) -> None:
        if ready < model.proven:
            model.is_degraded = not model.is_waking
            return
        if model.is_degraded:
            self._note(model, "INFO", f"It has recovered. Replicas ready: {ready} of {model.wanted}.")
        model.is_degraded = model.is_waking = False

    def _add_replicas(self, model: Deployment, goal: int) -> None:
        """If a worker refuses, the next is asked."""
        missing = (goal if model.has_known_weights else min(goal, 1)) - len(model.counted)
        if missing > 0 and self._clock() >= model.not_before:
            if among := self.placer.open_workers(model.refused):
                self.placer.add(model, among, missing)
            elif refusal := self.placer.refusal(model.refused):
                self._after_all_refused(model, refusal)

    def _after_all_refused(self, model: Deployment, refusal: str) -> None:
        """A launch that has never worked is given up, unless a restart interrupted it. Else it is retried."""
        if any(replica.counts and replica.info.status != "READY" for replica in model.replicas.values()):
            return  # the outcome is known once those have loaded
        model.problem, model.refused = refusal, {}
        if model.wanted == model.proven or (model.restored and not model.proven):
            model.not_before, model.rounds = self._clock() + _back_off(model.rounds + 2), model.rounds + 1
        elif model.proven:  # it keeps as many as there is room for
            model.wanted = model.proven
            model.shortfall = f"Only {model.wanted} of its replicas run. {model.problem}"
            self._state.note_changed(model.launch.name)
            self._note(model, "ERROR", f"It stays at {model.wanted} replicas. {model.problem}")
            model.problem = None
        else:
            self._state.note_changed(model.launch.name)
            self._failures[model.launch.name] = model.failure = model.problem
            del self.models[model.launch.name]

    def _pending_actions(self, model: Deployment) -> Iterator[Start | Stop]:
        """Workers take both twice without harm, so each is repeated until it shows."""
        now = self._clock()
        for replica_id, replica in list(model.replicas.items()):
            if replica.stopping and not replica.reported:  # if it has started after all, it is stopped again
                self._remove(model, replica_id)
                yield Stop(replica.worker, replica_id)
            elif replica.asked_at is None or now - replica.asked_at > _REPEAT_SECONDS:
                is_too_slow = replica.info.has_grace and not replica.grace
                if replica.stopping and (replica.info.status != "TERMINATING" or is_too_slow):
                    replica.asked_at = now
                    yield Stop(replica.worker, replica_id, replica.grace)
                elif not replica.reported:
                    replica.asked_at = now
                    commits = model.commit, model.part_commits
                    yield Start(replica.worker, replica_id, model.launch, *commits, replica.replacing)

    def _note(self, model: Deployment, kind: Any, text: str, **fields: Any) -> None:
        self._state.history.note(model.launch.name, kind, text, **fields)


def _back_off(step: int) -> float:
    return float(min(_LONGEST_BACK_OFF, 0.5 * 2 ** min(step, 10)))
