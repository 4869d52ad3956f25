"""Replacing a model's replicas with those of another launch, one at a time, and back if that fails."""

from collections.abc import Callable

from vlplat.cluster.supervisor.deployment import Deployment, PendingUpdate, ReplicaRecord
from vlplat.cluster.supervisor.rollout.placer import Placer
from vlplat.cluster.supervisor.state import ClusterState
from vlplat.protocol import settings
from vlplat.protocol.models import Exit, Progress, ReplicaInfo
from vlplat.protocol.placement import HOST, devices_in

_MOST_CRASHES = 3  # of replicas that had become ready
_RETRY_SECONDS = 30.0
_OUTAGE_GRACE = 300.0  # while nothing else serves: half of what a request waits, to leave time for loading


class Updater:
    """Going back is the same roll, with the two launches swapped."""

    def __init__(self, state: ClusterState, placer: Placer, clock: Callable[[], float]) -> None:
        self._state, self._placer, self._clock = state, placer, clock
        self.grace = settings.update_drain_timeout()

    def begin(self, model: Deployment, update: PendingUpdate) -> None:
        model.update, model.update_error, model.move = update, None, None
        update.target.refused = {}
        self._note(model, "INFO", f"Updating to {update.target.launch.source}.")

    def revert(self, model: Deployment, why: str) -> None:
        assert model.update
        model.update = PendingUpdate(model.update.target, model.update.stop_first, why, has_switched=True)
        model.refused, model.problem, model.not_before = {}, None, 0.0
        self._note(model, "ERROR", f"The update to {model.update.target.launch.source} is undone. {why}")

    def abandon(self, model: Deployment) -> None:
        """For a model that is being terminated, whose requests get no longer than the usual time."""
        if model.update:
            self._end(model, model.update.target)
        for replica in (replica for replica in model.replicas.values() if replica.grace):
            replica.stop()

    def note_exit(self, model: Deployment, replica: ReplicaRecord, how: Exit, info: ReplicaInfo) -> bool:
        """False leaves it to the usual recovery."""
        if (update := model.update) is None:
            return False
        _, coming = _sides(model, update)
        if info.launch_id != coming.launch.id:
            return bool(update.failure)
        if info.loaded is None:
            coming.refused[replica.worker] = how.message
            if info.replaces:  # another try would cost another replica that works
                update.setback = how.message
            return True
        model.restarts, update.crashes = model.restarts + 1, update.crashes + 1
        if update.crashes >= _MOST_CRASHES:
            update.setback = f"Its replicas died {update.crashes} times, the last as follows. {how.message}"
        return True

    def advance(self, model: Deployment) -> bool:
        """True while the old replicas alone serve, and so are replaced as usual if they die."""
        update = model.update
        assert update
        leaving, coming = _sides(model, update)
        if update.failure:
            self._placer.trim(leaving, len(leaving.ready))
            if model.idle or model.failure or len(model.serving) == len(model.ready):  # no new one serves
                self._finish(model, update)
                return False
        else:
            self._check_new_replicas(model, update)
        if update.setback and not update.failure:
            self.revert(model, update.setback)
            return self.advance(model)
        if update.setback:  # both launches serve on, since stopping either would cost capacity
            if not update.obstacle:
                self._note(model, "ERROR", f"The old replicas cannot return yet. {update.setback}")
            update.obstacle, update.setback, update.crashes, model.refused = update.setback, None, 0, {}
            update.not_before = self._clock() + _RETRY_SECONDS
        if len(coming.ready) >= coming.wanted:
            self._finish(model, update)
            return False

        starting = [replica for replica in coming.counted if replica.info.status != "READY"]
        displaced = [id_ for replica in starting for id_ in replica.info.replaces]
        for old in (leaving.replicas[id_] for id_ in displaced if id_ in leaving.replicas):
            if not old.stopping:
                old.stop(self.grace if len(model.serving) > 1 else min(self.grace, _OUTAGE_GRACE))
        update.has_switched = update.has_switched or bool(displaced or coming.ready)
        kept = max(0, leaving.wanted - len(coming.ready) - len(displaced))
        self._placer.trim(leaving, kept, self.grace, coming.counted)
        # A plan is made for the memory that is free, so the next waits until the last has given its own back.
        if not all(own.counts for side in model.versions for own in side.replicas.values()):
            if coming.ready and len(leaving.counted) < len(leaving.replicas):  # that may make room
                coming.refused = {}
        elif not starting and self._clock() >= update.not_before:
            self._start_next(update, leaving, coming)
        return not update.has_switched

    def _start_next(self, update: PendingUpdate, leaving: Deployment, coming: Deployment) -> None:
        if not (among := self._placer.open_workers(coming.refused)):
            update.setback = self._placer.refusal(coming.refused)
            return
        is_full = len(leaving.counted) + len(coming.ready) >= min(leaving.wanted, coming.wanted)
        holders = [name for name in among if any(old.worker == name for old in leaving.counted)]
        if update.stop_first and is_full and holders:
            self._placer.add(coming, holders, replacing="in_place")
        else:
            self._placer.add(coming, among, replacing="beside")

    def _check_new_replicas(self, model: Deployment, update: PendingUpdate) -> None:
        target, options = update.target, update.target.launch.options
        if model.task and target.task not in (None, model.task) and options.task == "auto":
            update.setback = (
                f"Its task is {target.task}, and {model.launch.name} serves {model.task}, so its clients "
                f"would fail. To change that, give --task {target.task}."
            )
        if options.devices == "auto" and not options.device_map and any(map(_has_gpu, model.ready)):
            for replica in (own for own in target.counted if own.info.plan and not _has_gpu(own)):
                target.refused[replica.worker] = "It would run on the CPU there. --devices cpu allows that."
                replica.stop()

    def _finish(self, model: Deployment, update: PendingUpdate) -> None:
        name = model.launch.name
        if update.failure:
            self._end(model, update.target)
            model.update_error = f"{name} was not updated, and keeps {model.launch.source}. {update.failure}"
            self._state.note_changed(name)
        else:
            self._promote(model, update.target)
            commit = f" Its commit is {model.commit}." if model.commit else ""
            self._note(model, "INFO", f"Updated to {model.launch.source}." + commit)

    def _promote(self, model: Deployment, target: Deployment) -> None:
        self._end(model, model)
        model.launch, model.commit, model.part_commits = target.launch, target.commit, target.part_commits
        # Only the first replica asks the hub, and each has its own plan.
        notices = (text for own in target.ready if own.info.loaded for text in own.info.loaded.notices)
        merged = {"notices": list(dict.fromkeys(notices))}
        model.task, model.loaded = target.task, target.loaded and target.loaded.model_copy(update=merged)
        model.wanted = model.proven = target.wanted
        model.idle, model.crashes, model.rounds, model.not_before = False, 0, 0, 0.0
        model.failure = model.problem = model.shortfall = None
        model.refused, model.unfit = {}, {}

    def _end(self, model: Deployment, loser: Deployment) -> None:
        """The model keeps the records of both launches' replicas, so that it sees the loser's out."""
        assert model.update
        self._placer.trim(loser, 0, self.grace)
        for replica_id, replica in model.update.target.replicas.items():
            model.replicas[replica_id] = replica
            self._placer.workers[replica.worker].replicas[replica_id] = model
        model.update = None

    def _note(self, model: Deployment, kind: str, text: str) -> None:
        self._state.note_changed(model.launch.name)
        self._state.history.note(model.launch.name, kind, text)


def update_progress(model: Deployment) -> Progress:
    """It ends once the replicas that lost have gone, and after a failure, once the old ones are back."""
    if update := model.update:
        if update.obstacle:
            sentences = (
                f"{model.launch.name} was not updated.",
                *(update.failure or "", "The old replicas cannot return yet.", update.obstacle),
                "Until they can, new ones serve in their place.",
                "Running the same update again goes forward instead.",
            )
            error = " ".join(sentences)
            return Progress(stage="failed", error=error)
        _, coming = _sides(model, update)
        if starting := [own.info.progress for own in coming.counted if own.info.status != "READY"]:
            return starting[0]
        is_draining = any(not own.counts for side in model.versions for own in side.replicas.values())
        return Progress(stage="draining" if is_draining else "pending")
    if any(replica.info.launch_id != model.launch.id for replica in model.replicas.values()):
        return Progress(stage="draining", progress=0.0 if model.update_error else 1.0)
    if not model.update_error:
        return Progress(stage="ready", progress=1.0)
    if (now := model.progress()).error or model.problem:
        cause = f" Not all of its replicas are back. {now.error or model.problem}"
        return Progress(stage="failed", error=model.update_error + cause)
    return Progress(stage="failed", error=model.update_error) if now.stage == "ready" else now


def _sides(model: Deployment, update: PendingUpdate) -> tuple[Deployment, Deployment]:
    """The launch that gives way, and the one that takes over."""
    return (update.target, model) if update.failure else (model, update.target)


def _has_gpu(replica: ReplicaRecord) -> bool:
    return bool(replica.info.plan and set(devices_in(*replica.info.plan.device_map.values())) - {HOST})
