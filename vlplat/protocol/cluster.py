"""What workers, the supervisor and gateways tell each other."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

from vlplat.protocol.keys import KeyInfo
from vlplat.protocol.models import ModelInfo, ReplicaInfo

ReplicaStats = dict[str, int]  # a replica's counters and sizes, which change all the time
LOADED_PERCENT = "loaded_percent"  # among them, until the replica is ready
# Among them, under tensor parallelism:
RANK_ROUNDS = "rank_rounds"  # it rises whenever all the ranks but 0 have worked, or been ready to
LAGGING_RANK, LAGGING_PID = "lagging_rank", "lagging_pid"  # if the others wait for one of those


@dataclass(frozen=True)
class Heartbeat:
    worker: str  # the same after a restart
    address: str
    replicas: list[ReplicaInfo] | None  # None: as in the last heartbeat that was taken
    free_bytes: int = 0  # on its GPUs, or else on its host
    leaving: bool = False
    stats: dict[str, ReplicaStats] = field(default_factory=dict)
    machine: str = ""  # the same for workers that would fail together
    run: str = ""  # another after each restart
    number: int = 0  # it rises, since a frozen link can deliver one after a later one


@dataclass(frozen=True)
class UpdateRequest:
    ref: str | None = None  # None keeps the model's
    options: dict[str, Any] = field(default_factory=dict)  # None stands for an option's default
    replace: bool = False  # the options that are not given return to their defaults
    replicas: int | None = None
    stop_first: bool = False


@dataclass(frozen=True)
class ModelVersion:
    """Replicas of one version give the same answers, so one can continue another's."""

    launch_id: str
    digest: str
    resumes: bool = field(compare=False)


@dataclass(frozen=True)
class Route:
    """What a gateway needs to serve a model without the supervisor."""

    info: ModelInfo
    launch_id: str
    replicas: dict[str, str]  # the ready ones' addresses, by id
    capacity: int  # requests, running and waiting
    resumes: bool
    refusal: str | None  # why a request should not wait for a replica
    complete: bool = True  # False while a restarted supervisor has yet to hear from some workers
    versions: dict[str, ModelVersion] = field(default_factory=dict)  # of `replicas`
    update_id: str | None = None  # of the launch that is taking over
    # The addresses of silent workers' replicas, until they are replaced. A gateway may still reach them.
    unconfirmed: dict[str, str] = field(default_factory=dict)
    died: tuple[str, ...] = ()  # the last replicas that crashed or hung
    draining: tuple[str, ...] = ()  # replicas that take no request, and still finish their own

    def version_of(self, replica_id: str) -> ModelVersion:
        return self.versions.get(replica_id) or ModelVersion(self.launch_id, "", self.resumes)


@dataclass(frozen=True)
class RouteUpdate:
    supervisor: str  # another after each restart
    version: int
    changed: dict[str, Route]
    names: list[str] | None  # of all models, where any has gone
    keys: dict[str, KeyInfo] | None = None  # all of them by their hashes, where any has changed
    has_lost_keys: bool = False  # there are none, and the server must stay closed


class ModelEvent(BaseModel):
    """The first three fields are Xinference's."""

    event_type: Literal["INFO", "WARNING", "ERROR"]
    event_ts: float
    event_content: str
    replica_id: str | None = None
    worker: str | None = None
    exit: dict[str, Any] | None = None
