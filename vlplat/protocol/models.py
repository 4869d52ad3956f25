"""What to launch, and what the cluster says of it."""

import re
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal, Self
from urllib.parse import quote

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from vlplat.protocol.errors import VlplatError
from vlplat.protocol.launch import LaunchFields, Task
from vlplat.protocol.launch import Quantize as Quantize
from vlplat.protocol.placement import DEVICE_NAME, Plan
from vlplat.protocol.reading.settings import Reading
from vlplat.protocol.sizes import parse_size

Status = Literal["CREATING", "LOADING", "READY", "IDLE", "TERMINATING", "ERROR"]
ExitCause = Literal["stopped", "refused", "crash", "hang", "memory"]
Stage = Literal["pending", "downloading", "loading", "warming up", "draining", "ready", "failed"]
# Of an update's replica: whether it loads beside the model's old ones, or once one of them has stopped.
Replacing = Literal["beside", "in_place"]

REMOTE_CODE, VLLM, LLAMACPP = "remote-code", "vllm", "llamacpp"
REVISION = re.compile(r"\w[\w.+@=-]*(/\w[\w.+@=-]*)*")  # it becomes part of a path in the hub's cache


def check_name(name: str) -> str:
    """A name goes into URL paths, a file name and terminals."""
    usable = name.isprintable() and name.strip(". ") and name == name.strip() and not set(name) & set("/\\")
    if not usable or len(quote(name, safe="")) > 200:
        raise VlplatError(
            f"{name[:80]!r} cannot name a model. Give a short --name with no slash or control character.",
            param="model_uid",
        )
    return name


class LaunchOptions(BaseModel, LaunchFields):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @property
    def chooses_code(self) -> bool:
        """Whether it can make a worker run a program, or read a file, of the launcher's choosing."""
        return bool(self.engine_python or self.engine_args or self.pins or self.remote_python)

    @property
    def rank_count(self) -> int:
        """As asked for. With no --tp, the plan may still have more."""
        return self.tp or 1

    def given(self) -> dict[str, Any]:
        """Those that are not at their defaults, as JSON."""
        return self.model_dump(mode="json", exclude_defaults=True)

    @field_validator("revision")
    @classmethod
    def _is_revision(cls, value: str | None) -> str | None:
        if value is not None and not REVISION.fullmatch(value):
            raise ValueError("give a branch, a tag or a commit, like main or refs/pr/1")
        return value

    @field_validator("aliases")
    @classmethod
    def _are_names(cls, aliases: tuple[str, ...]) -> tuple[str, ...]:
        if not all(own.isprintable() and own == own.strip() and 0 < len(own) <= 4096 for own in aliases):
            raise ValueError("give names with no control character, and no space at either end")
        return aliases

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError("--min-pixels is above --max-pixels, so lower it")
        return self

    @field_validator("chat_template")
    @classmethod
    def _is_jinja(cls, value: str | None) -> str | None:
        if value is not None and "{{" not in value:
            raise ValueError("give the text of a Jinja template; this has no {{ … }} to write a message with")
        return value

    @field_validator("remote_python")
    @classmethod
    def _is_version(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"3\.(9|[1-9][0-9])", value):
            raise ValueError("give a version of Python like 3.10, from 3.9 on")
        return value

    @field_validator("pins")
    @classmethod
    def _are_requirements(cls, pins: tuple[str, ...]) -> tuple[str, ...]:
        for pin in pins:
            try:
                Requirement(pin)
            except InvalidRequirement:
                raise ValueError(f"{pin[:80]!r} is not a requirement like transformers==4.37.2") from None
        return pins

    @model_validator(mode="after")
    def _environment_has_a_use(self) -> Self:
        if (self.pins or self.remote_python) and self.backend not in (REMOTE_CODE, VLLM):
            raise ValueError(f"--pin and --remote-python are for --backend {REMOTE_CODE} or {VLLM}; add that")
        if (self.pins or self.remote_python) and self.engine_python:
            raise ValueError("--engine-python has its own packages, so leave out --pin and --remote-python")
        return self

    @field_validator("kv_cache", mode="before")
    @classmethod
    def _read_size(cls, value: object) -> object:
        return parse_size(value) if isinstance(value, str) else value

    @field_validator("devices")
    @classmethod
    def _are_devices(cls, value: str) -> str:
        names = ["cuda:0" if name.strip() == "cuda" else name.strip() for name in value.split(",")]
        if value != "auto" and not all(re.fullmatch(DEVICE_NAME, name) for name in names):
            raise ValueError("give cpu, mps, or GPUs like cuda:0,cuda:1")
        return ",".join(dict.fromkeys(names))

    @model_validator(mode="after")
    def _map_says_it_all(self) -> Self:
        if self.device_map is not None and (self.devices != "auto" or self.cpu_spill):
            raise ValueError("--device-map names every device, so leave out --devices and --cpu-spill")
        return self

    @model_validator(mode="after")
    def _ranks_hold_every_layer(self) -> Self:
        if self.rank_count > 1 and (self.device_map is not None or self.cpu_spill):
            flag = "--cpu-spill" if self.cpu_spill else "--device-map"
            raise ValueError(
                f"--tp puts a part of every layer on each of its GPUs, so leave out {flag} or --tp"
            )
        return self


@dataclass(frozen=True)
class Launch:
    name: str
    source: str  # an absolute folder, or a hub id
    options: LaunchOptions
    id: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False)  # a name can be used again
    # Of an update: the commits that run, by source, to keep to if a hub cannot be asked for newer ones.
    running_commits: dict[str, str] = field(default_factory=dict, compare=False)

    def updated(self, source: str, options: LaunchOptions) -> "Launch":
        return Launch(self.name, source, options, f"{lineage_of(self.id)}.{uuid.uuid4().hex[:12]}")


def lineage_of(launch_id: str) -> str:
    """What the ids of a launch and of all its updates have in common."""
    return launch_id.partition(".")[0]


class Progress(BaseModel):
    stage: Stage = "pending"
    progress: float = 0.0
    downloaded_bytes: int = 0
    total_bytes: int = 0
    error: str | None = None


class Loaded(BaseModel):
    """What a replica settled on while it loaded."""

    family: str
    backend: str
    dtype: str
    device_map: dict[str, str]
    ranks: list[str] = []
    context_length: int
    kernels: str
    notices: list[str]
    resumes: bool = False  # it can continue an answer that another replica began
    supports: list[str] = []  # see `features`
    task: Task = "chat"
    dimensions: int | None = None  # of an embedding
    reading: Reading | None = None


class Exit(BaseModel):
    """How a replica ended. The fields from `code` on are of its process, if it had one."""

    cause: ExitCause
    message: str
    code: int | None = None
    signal: str | None = None
    out_of_memory: bool = False
    stacks: str = ""
    log: str = ""


class ReplicaInfo(BaseModel):
    replica_id: str
    model_uid: str
    launch_id: str
    status: Status = "CREATING"
    progress: Progress = Progress()
    address: str | None = None
    pid: int | None = None
    commit: str | None = None  # of the hub's repository, once that is known
    part_commits: dict[str, str] = {}  # of any other that holds its adapter, its base or its processor
    digest: str = ""  # of its checkpoint's files, which can change in a folder
    replaces: list[str] = []  # the old replicas whose memory it waits for
    has_grace: bool = False  # it is stopping, and its requests have longer than usual
    plan: Plan | None = None
    loaded: Loaded | None = None
    answered: bool = False  # it has completed a request
    idle: bool = False  # for its model's idle timeout
    exit: Exit | None = None


class UpdateInfo(BaseModel):
    """An update that is under way."""

    source: str
    options: dict[str, Any] = {}  # as in `ModelInfo`
    replicas: int
    ready_replicas: int  # of the new ones
    is_reverting: bool = False  # it failed or was cancelled, and the old replicas are returning


class ModelInfo(BaseModel):
    """A launched model. The fields from `family` on are set once it is ready."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "vlplat"
    model_type: str = "LLM"  # this and the next four are Xinference's
    model_name: str = ""
    model_format: str = "pytorch"
    max_tokens: int | None = None  # of an input, where it embeds or reranks
    model_ability: list[str] = ["chat", "vision"]
    status: Status
    source: str
    aliases: list[str] = []  # other names that requests may use
    commit: str | None = None  # of the hub's repository, which every replica loads
    options: dict[str, Any] = {}  # of its launch, where they are not the defaults; a chat key sees none
    replicas: int = 1
    ready_replicas: int = 0
    was_ready: bool = False  # at some time since its launch, also before a restart
    error: str | None = None
    update: UpdateInfo | None = None
    family: str | None = None
    task: Task | None = None
    dimensions: int | None = None
    backend: str | None = None
    dtype: str | None = None
    device_map: dict[str, str] = {}
    ranks: list[str] = []  # each one's device, under tensor parallelism
    context_length: int | None = None
    kernels: str | None = None
    reading: Reading | None = None  # how `read` asks it for a page
    supports: list[str] = []
    notices: list[str] = []
