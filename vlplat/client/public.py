"""The names that `vlplat` offers."""

from vlplat.client.async_client import AsyncClient
from vlplat.client.client import Client
from vlplat.client.conversation import AsyncConversation, Conversation
from vlplat.client.errors import (
    AccessError,
    BusyError,
    InvalidRequestError,
    LaunchError,
    NotFoundError,
    ParseError,
    ServerError,
)
from vlplat.client.reply import Reply, Usage
from vlplat.protocol.cluster import ModelEvent
from vlplat.protocol.errors import UnreachableError, VlplatError
from vlplat.protocol.keys import KeyInfo, NewKey
from vlplat.protocol.models import ModelInfo, Progress
from vlplat.protocol.openai_shapes import Count
from vlplat.protocol.overview import Catalogue, Crash
from vlplat.protocol.placement import Plan
from vlplat.protocol.views import Health, ReplicaView, WorkerDevice, WorkerView

__all__ = [
    "AccessError",
    "AsyncClient",
    "AsyncConversation",
    "BusyError",
    "Catalogue",
    "Client",
    "Conversation",
    "Count",
    "Crash",
    "Health",
    "InvalidRequestError",
    "KeyInfo",
    "LaunchError",
    "ModelEvent",
    "ModelInfo",
    "NewKey",
    "NotFoundError",
    "ParseError",
    "Plan",
    "Progress",
    "ReplicaView",
    "Reply",
    "ServerError",
    "UnreachableError",
    "Usage",
    "VlplatError",
    "WorkerDevice",
    "WorkerView",
]
