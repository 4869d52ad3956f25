"""Which worker gets a model's next replica, and which replica stops first."""

import uuid
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from vlplat.cluster.supervisor.deployment import Deployment, ReplicaRecord
from vlplat.protocol.cluster import Heartbeat, ReplicaStats
from vlplat.protocol.models import Replacing, ReplicaInfo

STOP_FIRST = "--stop-first"
_DRAINED = "It is drained. `vlplat drain WORKER --undo` lets it take replicas again."


@dataclass
class WorkerRecord:
    address: str
    last_seen: float
    machine: str = ""
    joined_at: float = 0.0
    free_bytes: int = 0
    leaving: bool = False
    replicas: dict[str, Deployment] = field(default_factory=dict)  # the model of each, by id
    orphans: set[str] = field(default_factory=set)  # replicas of models that we do not know
    stats: dict[str, ReplicaStats] = field(default_factory=dict)
    run: str = ""
    number: int = 0  # of its last heartbeat

    def takes(self, beat: Heartbeat) -> bool:
        """Not one that was overtaken, nor one that refers to a list which another process sent."""
        return beat.number >= self.number if beat.run == self.run else beat.replicas is not None


class Placer:
    def __init__(self, workers: dict[str, WorkerRecord], drained: set[str]) -> None:
        self.workers, self.drained = workers, drained

    def open_workers(self, but: Collection[str] = ()) -> list[str]:
        return [n for n, w in self.workers.items() if not (w.leaving or n in self.drained or n in but)]

    def refusal(self, refused: dict[str, str]) -> str | None:
        """Once no worker is open. None where there is no worker to refuse."""
        reasons = refused | {n: _DRAINED for n in self.workers if n in self.drained and n not in refused}
        if not reasons:
            return None
        worker = min(reasons, key=lambda name: STOP_FIRST not in reasons[name])  # that one has a way out
        if len(reasons) > 1:
            return f"None of {len(reasons)} workers can run it. {worker}: {reasons[worker]}"
        return reasons[worker] if refused else f"{worker}: {reasons[worker]}"

    def on_machines(self, replicas: Iterable[ReplicaRecord]) -> Counter[str]:
        return Counter(self.workers[replica.worker].machine for replica in replicas)

    def add(
        self, model: Deployment, among: Collection[str], count: int = 1, replacing: Replacing | None = None
    ) -> list[ReplicaRecord]:
        """The worker plans each against its own devices, and may refuse."""
        counted, added = model.counted, []
        on_machine, on_worker = self.on_machines(counted), Counter(replica.worker for replica in counted)

        def load(name: str) -> tuple[int, ...]:
            worker = self.workers[name]
            return on_machine[worker.machine], on_worker[name], len(worker.replicas), -worker.free_bytes

        for _ in range(count):
            name, launch, id_ = min(among, key=load), model.launch, uuid.uuid4().hex[:12]
            info = ReplicaInfo(replica_id=id_, model_uid=launch.name, launch_id=launch.id)
            added.append(ReplicaRecord(info, name, replacing=replacing))
            model.replicas[id_], self.workers[name].replicas[id_] = added[-1], model
            on_machine[self.workers[name].machine] += 1
            on_worker[name] += 1
        return added

    def trim(
        self, model: Deployment, goal: int, grace: float | None = None, beside: Iterable[ReplicaRecord] = ()
    ) -> None:
        """The least advanced first; then on a drained worker, the fullest machine, idle, the newest."""
        if len(counted := model.counted) <= goal:
            return
        both = [*counted, *beside]
        on_machine, on_worker = self.on_machines(both), Counter(replica.worker for replica in both)

        def rank(own: ReplicaRecord) -> tuple[float, ...]:
            place = (
                own.worker in self.drained,
                on_machine[self.workers[own.worker].machine],
                on_worker[own.worker],
            )
            return own.ready_at is None, *place, own.info.idle, own.ready_at or 0

        while len(counted) > goal:
            counted.remove(surplus := max(counted, key=rank))
            on_machine[self.workers[surplus.worker].machine] -= 1
            on_worker[surplus.worker] -= 1
            surplus.stop(grace)
