"""vlplat serves vision-language models. This module is the public face of its SDK."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vlplat.client.client import Client
    from vlplat.client.wire import Reply, Usage
    from vlplat.protocol.errors import UnreachableError, VlplatError
    from vlplat.protocol.models import ModelInfo

__all__ = ["Client", "ModelInfo", "Reply", "UnreachableError", "Usage", "VlplatError"]

_HOMES = {
    "Client": "vlplat.client.client",
    "ModelInfo": "vlplat.protocol.models",
    "Reply": "vlplat.client.wire",
    "UnreachableError": "vlplat.protocol.errors",
    "Usage": "vlplat.client.wire",
    "VlplatError": "vlplat.protocol.errors",
}


def __getattr__(name: str) -> object:
    # Lazy, because `vlplat --help` and every helper process import this package first.
    if name not in _HOMES:
        raise AttributeError(f"module 'vlplat' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
