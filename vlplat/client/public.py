"""The names that `vlplat` offers."""

from vlplat.client.async_client import AsyncClient, AsyncConversation
from vlplat.client.chat.reply import Reply, Usage
from vlplat.client.client import Client, Conversation
from vlplat.client.errors import (
    AccessError,
    BusyError,
    InvalidRequestError,
    LaunchError,
    NotFoundError,
    ParseError,
    ServerError,
)
from vlplat.client.read.records import PageRecord, ReadResult
from vlplat.protocol.api.downloads import DeletedDownload, Downloads
from vlplat.protocol.api.inspection import Inspection, Tokenization
from vlplat.protocol.api.openai import Count
from vlplat.protocol.api.pooling import Embeddings, Ranking
from vlplat.protocol.api.usage import DailyUsage
from vlplat.protocol.api.views import (
    Catalogue,
    Crash,
    Health,
    LogText,
    ReplicaView,
    UpdateStarted,
    WorkerDevice,
    WorkerView,
)
from vlplat.protocol.chat import Loop
from vlplat.protocol.cluster import ModelEvent
from vlplat.protocol.deployments.result import ApplyResult
from vlplat.protocol.errors import UnreachableError, VlplatError
from vlplat.protocol.keys import KeyInfo, NewKey
from vlplat.protocol.models import ModelInfo, Progress
from vlplat.protocol.placement import Plan

__all__ = [
    "AccessError",
    "ApplyResult",
    "AsyncClient",
    "AsyncConversation",
    "BusyError",
    "Catalogue",
    "Client",
    "Conversation",
    "Count",
    "Crash",
    "DailyUsage",
    "DeletedDownload",
    "Downloads",
    "Embeddings",
    "Health",
    "Inspection",
    "InvalidRequestError",
    "KeyInfo",
    "LaunchError",
    "LogText",
    "Loop",
    "ModelEvent",
    "ModelInfo",
    "NewKey",
    "NotFoundError",
    "PageRecord",
    "ParseError",
    "Plan",
    "Progress",
    "Ranking",
    "ReadResult",
    "ReplicaView",
    "Reply",
    "ServerError",
    "Tokenization",
    "UnreachableError",
    "UpdateStarted",
    "Usage",
    "VlplatError",
    "WorkerDevice",
    "WorkerView",
]
