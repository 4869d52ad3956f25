"""One launched model as the supervisor knows it: what should run, and what does."""

from collections import deque
from dataclasses import dataclass, field, replace

from vlplat.protocol.cluster import ModelVersion, Route
from vlplat.protocol.launch import Task
from vlplat.protocol.models import (
    LLAMACPP,
    Launch,
    Loaded,
    ModelInfo,
    Progress,
    Replacing,
    ReplicaInfo,
    Status,
    UpdateInfo,
)


@dataclass
class ReplicaRecord:
    info: ReplicaInfo  # as last reported
    worker: str
    reported: bool = False
    stopping: bool = False
    asked_at: float | None = None  # when its worker was last told to start or stop it
    failed_starts: int = 0
    ready_at: float | None = None
    replacing: Replacing | None = None
    grace: float | None = None  # seconds for its requests to finish, where that is not the usual

    @property
    def counts(self) -> bool:
        return not self.stopping and self.info.status != "TERMINATING"

    @property
    def is_ready(self) -> bool:
        return self.counts and self.info.status == "READY"

    def stop(self, grace: float | None = None) -> None:
        self.stopping, self.asked_at, self.grace = True, None, grace


@dataclass
class PendingUpdate:
    # These are stored.
    target: "Deployment"  # the new launch, with its own replicas
    stop_first: bool
    failure: str | None = None  # once it has one, the old replicas take over again

    has_switched: bool = False  # replicas of the one launch have begun to give way to the other's
    setback: str | None = None  # why those that are taking over cannot
    crashes: int = 0
    obstacle: str | None = None  # why the old replicas could not return, at the last try
    not_before: float = 0.0


@dataclass(frozen=True)
class Move:
    """One replica, whose replacement is starting on another worker."""

    old_id: str
    new_id: str
    worker: str
    reason: str


@dataclass
class Deployment:
    # These are stored.
    launch: Launch
    created: int
    wanted: int
    proven: int = 0  # the most of those that have been ready together
    idle: bool = False
    commit: str | None = None  # of the hub's repository, as the first replica found it
    part_commits: dict[str, str] = field(default_factory=dict)  # likewise, of a fine-tune's other parts
    task: Task | None = None  # as last loaded, so that it is known while the model is idle
    update: PendingUpdate | None = None
    update_error: str | None = None  # why the last one failed

    replicas: dict[str, ReplicaRecord] = field(default_factory=dict)
    loaded: Loaded | None = None
    restored: bool = False  # from the store, so replicas that we have not heard of yet may be running
    terminating: bool = False
    failure: str | None = None  # of a crash loop; nothing more is started
    problem: str | None = None  # why no worker would take the last replica
    shortfall: str | None = None  # why it has fewer than were last asked for
    scaled_to: int | None = None  # as last asked for, where that was not by its launch
    is_waking: bool = False
    is_degraded: bool = False  # it has lost replicas, which are not all back
    refused: dict[str, str] = field(default_factory=dict)  # by worker, in this round of attempts
    rounds: int = 0
    crashes: int = 0  # since the last completed request
    restarts: int = 0
    not_before: float = 0.0
    move: Move | None = None
    spread_to: set[str] = field(default_factory=set)  # workers that have joined, and may take a replica
    unfit: dict[str, str] = field(default_factory=dict)  # by worker, why no replica could move there
    unconfirmed: dict[str, ReplicaRecord] = field(
        default_factory=dict
    )  # ready when their workers fell silent
    died: deque[str] = field(default_factory=lambda: deque(maxlen=64))

    @property
    def versions(self) -> list["Deployment"]:
        return [self, self.update.target] if self.update else [self]

    @property
    def counted(self) -> list[ReplicaRecord]:
        return [replica for replica in self.replicas.values() if replica.counts]

    @property
    def serving(self) -> list[ReplicaRecord]:
        """An update's replicas take requests as they become ready, unless theirs is another task."""
        target = self.update and self.update.target
        return self.ready + (target.ready if target and self.task in (None, target.task) else [])

    @property
    def ready(self) -> list[ReplicaRecord]:
        return [replica for replica in self.replicas.values() if replica.is_ready]

    @property
    def has_known_weights(self) -> bool:
        """Until then, two workers could each take another commit. Even a folder can name a base on a hub."""
        is_past_download = any(replica.info.status != "CREATING" for replica in self.counted)
        return bool(self.commit or self.part_commits) or is_past_download

    @property
    def status(self) -> Status:
        if self.terminating:
            return "TERMINATING"
        if self.update and self.serving:
            return "READY"
        if self.failure:
            return "ERROR"
        if self.idle or self.ready:
            return "IDLE" if self.idle else "READY"
        replicas = (replica for version in self.versions for replica in version.replicas.values())
        return "LOADING" if any(replica.info.status == "LOADING" for replica in replicas) else "CREATING"

    def satisfies(self, launch: Launch) -> bool:
        """With no ranks, `--tp 1` and no `--tp` are the same launch."""
        own, has_ranks = self.launch.options, bool(self.loaded and self.loaded.ranks)
        if own.rank_count == launch.options.rank_count == 1 and not has_ranks:
            launch = replace(launch, options=launch.options.model_copy(update={"tp": own.tp}))
        return launch == self.launch

    def scale(self, replicas: int) -> None:
        self.wanted, self.scaled_to, self.proven = replicas, replicas, min(self.proven, replicas)
        self.refused, self.not_before, self.problem, self.shortfall = {}, 0.0, None, None
        self.move = None
        self.wake()

    def wake(self) -> None:
        self.idle, self.is_waking = False, self.idle or self.is_waking

    def progress(self) -> Progress:
        """That of the replica which is furthest behind."""
        if self.shortfall and not self.scaled_to:  # a scaling's caller has been told
            return Progress(stage="failed", error=self.shortfall)
        if self.idle or len(self.ready) >= self.wanted:
            return Progress(stage="ready", progress=1.0)
        if self.failure:
            return Progress(stage="failed", error=self.failure)
        coming = [r.info.progress for r in self.replicas.values() if r.counts and r.info.status != "READY"]
        return min(coming, key=lambda progress: progress.progress, default=Progress(error=self.problem))

    def describe(self) -> ModelInfo:
        ready = len(self.serving)
        info = ModelInfo(
            id=self.launch.name,
            created=self.created,
            status=self.status,
            source=self.launch.source,
            aliases=list(self.launch.options.aliases),
            commit=self.commit,
            options=self.launch.options.given(),
            replicas=self.wanted,
            ready_replicas=ready,
            was_ready=bool(self.proven or ready),
            error=self.failure or (self.problem if ready < self.wanted else None),
            **self.loaded.model_dump() if self.loaded else {},
        )
        info.task = info.task or self.task
        if self.update:
            target = self.update.target
            info.update = UpdateInfo(
                source=target.launch.source,
                options=target.launch.options.given(),
                replicas=target.wanted,
                ready_replicas=len(target.ready),
                is_reverting=bool(self.update.failure),
            )
        return _in_xinferences_words(info, info.task or self.launch.options.task)

    def route(self, complete: bool) -> Route:
        info, name = self.describe(), self.launch.name
        refusal = None
        if self.terminating:
            refusal = f"{name} is being terminated."
        elif info.error and (self.failure or not self.update):
            refusal = f"{name} is not running. {info.error}"
        elif not self.proven:
            refusal = f"{name} is not ready ({self.progress().stage}). Try again shortly."
        serving = [] if self.terminating else [replica.info for replica in self.serving]
        unconfirmed = [r.info for r in self.unconfirmed.values() if r.info.launch_id == self.launch.id]
        return Route(
            info,
            self.launch.id,
            {own.replica_id: own.address or "" for own in serving},
            self.launch.options.max_queue * self.wanted,
            bool(self.loaded and self.loaded.resumes),
            refusal,
            complete,
            {
                own.replica_id: ModelVersion(
                    own.launch_id, own.digest, bool(own.loaded and own.loaded.resumes)
                )
                for own in (*serving, *unconfirmed)
            },
            self.update.target.launch.id if self.update else None,
            {own.replica_id: own.address or "" for own in unconfirmed},
            tuple(self.died),
            tuple(
                id_ for version in self.versions for id_, own in version.replicas.items() if not own.counts
            ),
        )


def _in_xinferences_words(info: ModelInfo, task: str) -> ModelInfo:
    """Its client chooses a handle by these, and Dify reads what a model can do."""
    info.model_name = info.id
    info.model_format = "ggufv2" if info.backend == LLAMACPP else "pytorch"
    if task in ("embed", "rerank"):
        info.model_type, info.model_ability = "embedding" if task == "embed" else task, [task, "vision"]
        info.max_tokens = info.context_length
    elif "tools" in info.supports:
        info.model_ability = [*info.model_ability, "tools"]
    return info
