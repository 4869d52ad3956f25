"""What a replica needs of a model, before and after it is loaded. This module imports no torch."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from vlplat.placement.footprint import Footprint
from vlplat.protocol.chat import ChatRequest, Events
from vlplat.protocol.models import LaunchOptions, Loaded
from vlplat.protocol.placement import Plan


class LoadedModel(ABC):
    """While it has work, it must call `pulse.beat` every few seconds."""

    loaded: Loaded

    @abstractmethod
    async def warm_up(self) -> None: ...

    @abstractmethod
    async def prepare(self, request: ChatRequest) -> Any:
        """Gives a job. Everything that can refuse a request happens here, before the first event."""

    @abstractmethod
    def submit(self, job: Any) -> None: ...

    @abstractmethod
    def abort(self, request_id: str) -> None: ...

    @abstractmethod
    def stats(self) -> dict[str, int]: ...

    def share_cores(self, count: int) -> None:
        """Called each second with its share. Extend it where a model has threads besides torch's."""
        if "torch" in sys.modules:
            from vlplat.backends import hardware

            hardware.share_cores(count)


class Examined(ABC):
    """A checkpoint of which no weight has been read."""

    footprint: Footprint
    runs_bundled_code = False

    @abstractmethod
    def __init__(self, folder: Path, options: LaunchOptions) -> None: ...

    @abstractmethod
    def load(self, name: str, plan: Plan, emit: Callable[[Events], None]) -> LoadedModel: ...


def examine(folder: Path, options: LaunchOptions) -> Examined:
    """A backend that has no use for our prompter and sampler is an `Examined` itself."""
    for point in entry_points(group="vlplat.backends", name=options.backend):
        if issubclass(backend := point.load(), Examined):
            own: Examined = backend(folder, options)
            return own
    from vlplat.backends.runtime import ExaminedCheckpoint

    return ExaminedCheckpoint(folder, options)
