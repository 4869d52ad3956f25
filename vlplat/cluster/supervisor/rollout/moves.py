"""Moving replicas off drained workers, and apart from each other. The new one is always ready first."""

from collections.abc import Callable

from vlplat.cluster.supervisor.deployment import Deployment, Move, ReplicaRecord
from vlplat.cluster.supervisor.rollout.placer import Placer
from vlplat.cluster.supervisor.state import ClusterState
from vlplat.placement.replicas import shortcoming
from vlplat.protocol import settings

_OTHER_FILES = (
    "Its checkpoint's files are not those that the running replica loaded. Copy those there, or serve the "
    "new ones with `vlplat update`."
)


class Mover:
    """A worker that could not take a model's replica is not asked again, until it joins anew."""

    def __init__(
        self, state: ClusterState, placer: Placer, clock: Callable[[], float], settle_seconds: float
    ) -> None:
        self._state, self._placer, self._clock, self._settle_seconds = state, placer, clock, settle_seconds
        self._grace = settings.update_drain_timeout()
        self._spreading: Deployment | None = None

    def note_joined(self, worker: str) -> None:
        for model in self._state.models.values():
            model.spread_to.add(worker)
            model.unfit.pop(worker, None)
            if model.problem:
                model.not_before = 0.0  # it may fit there

    def set_drained(self, worker: str, is_drained: bool) -> None:
        if is_drained:
            self._placer.drained.add(worker)
            for model in self._state.models.values():
                model.unfit = {}  # memory may have been freed
        elif worker in self._placer.drained:
            self._placer.drained.remove(worker)
            self.note_joined(worker)
            for model in self._state.models.values():
                old = model.move and model.replicas.get(model.move.old_id)
                if old and old.worker == worker:
                    model.move = None  # the new replica is then a surplus

    def obstacle(self, worker: str) -> str | None:
        """Why a drained worker keeps some of its replicas."""
        names = sorted({model.launch.name for model in self._placer.workers[worker].replicas.values()})
        reasons = []
        for model in (self._state.models[name] for name in names):
            if model.update or model.move or not any(own.worker == worker for own in model.ready):
                continue
            if not self._placer.open_workers(model.unfit):
                why = " ".join(f"{name}: {reason}" for name, reason in list(model.unfit.items())[:3])
                reasons.append(f"{model.launch.name} cannot move. {why or 'No other worker takes replicas.'}")
            elif model.problem:
                reasons.append(f"{model.launch.name} cannot move. {model.problem}")
        return "\n".join(reasons) or None

    def advance(self, model: Deployment) -> None:
        if model.terminating or model.failure or model.idle:
            model.move = None
        elif model.move:
            self._follow(model, model.move)
        if not (model.move or model.terminating or model.failure or model.idle) and (
            (self._placer.drained or model.spread_to)
            and len(model.ready) == len(model.replicas) == model.wanted
        ):
            self._begin(model)

    def _begin(self, model: Deployment) -> None:
        among = self._placer.open_workers(model.unfit)
        if evicted := [replica for replica in model.ready if replica.worker in self._placer.drained]:
            if among:
                self._start(model, evicted[0], among, f"the worker {evicted[0].worker} is drained")
            return
        if self._spreading and self._spreading.move:
            return
        workers, on_machine = self._placer.workers, self._placer.on_machines(model.ready)
        fullest = max(model.ready, key=lambda replica: on_machine[workers[replica.worker].machine])
        most = on_machine[workers[fullest.worker].machine]
        # With a gap of one, a move would only shift the imbalance.
        model.spread_to &= {name for name in among if on_machine[workers[name].machine] + 2 <= most}
        settled_since = self._clock() - self._settle_seconds  # a worker that comes and goes gets nothing
        if settled := sorted(name for name in model.spread_to if workers[name].joined_at <= settled_since):
            self._spreading = model
            self._start(model, fullest, settled, f"{most} of them share a machine")

    def _start(self, model: Deployment, old: ReplicaRecord, among: list[str], reason: str) -> None:
        [new] = self._placer.add(model, among)
        model.move = Move(old.info.replica_id, new.info.replica_id, new.worker, reason)

    def _follow(self, model: Deployment, move: Move) -> None:
        old, new = model.replicas.get(move.old_id), model.replicas.get(move.new_id)
        if new is None or not new.counts:
            self._fail(model, move, model.refused.pop(move.worker, "The new replica was lost."))
        elif old is None or len(model.counted) <= model.wanted or not old.counts:
            model.move = None  # the new one takes the place of one that has died
        elif move.worker in self._placer.drained:
            model.move = None
            new.stop()
        elif fault := _fault(new, old):
            self._fail(model, move, fault)
            new.stop()
        elif new.info.status == "READY":
            model.move = None
            old.stop(None if old.info.loaded and old.info.loaded.resumes else self._grace)
            text = f"A replica moved from {old.worker} to {new.worker}, since {move.reason}."
            self._state.history.note(model.launch.name, "INFO", text)

    def _fail(self, model: Deployment, move: Move, why: str) -> None:
        model.move, model.unfit[move.worker] = None, why
        self._state.history.note(model.launch.name, "WARNING", f"No replica moved to {move.worker}. {why}")


def _fault(new: ReplicaRecord, old: ReplicaRecord) -> str | None:
    if new.info.digest and new.info.digest != old.info.digest:
        return _OTHER_FILES
    lack = new.info.plan and old.info.plan and shortcoming(new.info.plan, old.info.plan)
    return f"There it would have {lack}." if lack else None
