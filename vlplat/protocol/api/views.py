"""What the gateway says of itself and its cluster, and the SDK reads."""

from typing import Literal

from pydantic import BaseModel
from typing_extensions import TypedDict

from vlplat.protocol.cluster import ModelEvent
from vlplat.protocol.models import ModelInfo, Status
from vlplat.protocol.placement import Device, Plan


class Health(BaseModel):
    status: str
    service: str
    version: str


class LogText(BaseModel):
    text: str
    cursor: str  # as `after`, it asks for what has come since


class AuthProbe(TypedDict):
    auth: bool


class Stopping(TypedDict):
    result: bool
    pid: int


class Launched(TypedDict):
    model_uid: str


class UpdateStarted(BaseModel):
    model_uid: str
    dropped: list[str] = []  # options that belonged to the old checkpoint, and were not kept


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelInfo]


class ReplicaView(BaseModel):
    replica_id: str
    worker: str
    status: Status
    pid: int | None
    device_map: dict[str, str]
    plan: Plan | None
    stats: dict[str, int]


class WorkerView(BaseModel):
    name: str
    address: str
    models: list[str]
    drained: bool = False  # it takes no new replicas. Those in `models` have yet to move.
    drain_error: str | None = None  # why some of them cannot


class WorkerDevice(Device):
    worker: str


class CatalogueModel(BaseModel):
    ref: str
    alias: str | None = None
    hub_id: str
    family: str
    downloaded: bool = False  # on some worker


class Catalogue(BaseModel):
    models: list[CatalogueModel]
    backends: list[str]  # what a launch's `backend` can be, besides "auto"
    problems: list[str] = []  # a sentence for each plugin that failed to load


class Crash(ModelEvent):
    """A replica's end that nobody asked for. One that was lost with its worker has no `exit`."""

    model: str
