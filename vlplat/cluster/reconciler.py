"""What should run, what does run, and what to do about the difference. No I/O happens here."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from cachetools import LRUCache

from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import Launch, ModelInfo, Progress, ReplicaInfo, Status

MAX_RESTARTS = 3
RESTART_WINDOW_SECONDS = 600.0


@dataclass(frozen=True)
class Start:
    worker: str
    replica_id: str
    launch: Launch = field(hash=False)  # its options can hold a dict


@dataclass(frozen=True)
class Stop:
    worker: str
    replica_id: str


@dataclass
class Model:
    launch: Launch
    created: int
    replica: ReplicaInfo  # as last reported
    worker: str | None = None
    terminating: bool = False
    restarts: list[float] = field(default_factory=list)

    @property
    def status(self) -> Status:
        return "TERMINATING" if self.terminating else self.replica.status

    def describe(self) -> ModelInfo:
        loaded = self.replica.loaded.model_dump() if self.replica.loaded else {}
        return ModelInfo(
            id=self.launch.name, created=self.created, status=self.status, source=self.launch.source, **loaded
        )


class Reconciler:
    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.models: dict[str, Model] = {}
        self._clock = clock
        self._reports: dict[str, list[ReplicaInfo]] = {}
        self._failures: LRUCache[str, Progress] = LRUCache(256)  # the name is free, the cause still visible

    @property
    def workers(self) -> list[str]:
        return list(self._reports)

    def want(self, launch: Launch) -> None:
        if (model := self.models.get(launch.name)) is None:
            self._failures.pop(launch.name, None)
            self.models[launch.name] = Model(launch, int(self._clock()), _new_replica(launch))
        elif model.terminating:
            raise VlplatError(
                f"{launch.name} is being terminated. Launch it again in a moment.", 409, "name_taken"
            )
        elif model.launch != launch:
            other = "with other options" if model.launch.source == launch.source else model.launch.source
            raise VlplatError(
                f"{launch.name} is already running {other}. Terminate it first, or give another --name.",
                409,
                "name_taken",
                "model_uid",
            )

    def forget(self, model: Model) -> None:
        if self.models.get(model.launch.name) is model:
            del self.models[model.launch.name]

    def find(self, name: str) -> Model:
        if model := self.models.get(name):
            return model
        if failure := self._failures.get(name):
            raise VlplatError(f"{name} is not running. {failure.error}", 404, "model_not_found", "model")
        running = f"Running: {', '.join(self.models)}." if self.models else "Nothing is running."
        raise VlplatError(
            f"No model is named {name[:200]!r}. {running} `vlplat launch --model …` starts one.",
            404,
            "model_not_found",
            "model",
        )

    def progress(self, name: str) -> Progress:
        return self._failures.get(name) or self.find(name).replica.progress

    def observe(self, worker: str, replicas: list[ReplicaInfo]) -> None:
        self._reports[worker] = replicas
        for replica in replicas:
            model = self.models.get(replica.model_uid)
            if model and model.replica.replica_id == replica.replica_id and not model.terminating:
                model.replica = replica
                if replica.status == "ERROR":
                    self._after_failure(model)

    def actions(self) -> list[Start | Stop]:
        wanted = {model.replica.replica_id: model for model in self.models.values() if not model.terminating}
        present = {r.replica_id: worker for worker, replicas in self._reports.items() for r in replicas}
        actions: list[Start | Stop] = [Stop(w, id_) for id_, w in present.items() if id_ not in wanted]
        for replica_id, model in wanted.items():
            if replica_id not in present and self._reports:
                model.worker = model.worker or min(self._reports, key=lambda w: len(self._reports[w]))
                actions.append(Start(model.worker, replica_id, model.launch))
        return actions

    def _after_failure(self, model: Model) -> None:
        """A model that has worked is started again, unless it keeps failing. A failed launch is not."""
        now = self._clock()
        has_worked = model.replica.loaded is not None or bool(model.restarts)
        model.restarts = [at for at in model.restarts if now - at < RESTART_WINDOW_SECONDS]
        if has_worked and len(model.restarts) < MAX_RESTARTS:
            model.restarts.append(now)
            model.replica = _new_replica(model.launch)
        else:
            self._failures[model.launch.name] = model.replica.progress
            self.forget(model)


def _new_replica(launch: Launch) -> ReplicaInfo:
    return ReplicaInfo(replica_id=uuid.uuid4().hex[:12], model_uid=launch.name)
