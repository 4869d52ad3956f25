"""What differs between engines: how one is started, and how its requests are spelt."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from vlplat.backends.engines.server import Command
from vlplat.backends.loading import Examined, LoadedModel
from vlplat.models.text.chat_template import ChatTemplate
from vlplat.models.text.control_tokens import ControlTokenGuard
from vlplat.protocol import features
from vlplat.protocol.chat import Events, Json, Sampling
from vlplat.protocol.models import LaunchOptions
from vlplat.protocol.placement import Plan

SHARED_FEATURES = frozenset(
    {*features.OF_REQUESTS, features.BATCHING, "kv_cache", "chat_template", "engine_args"}
)


@dataclass(frozen=True)
class Wording:
    """The engine writes the prompt. This is what must be known of it beforehand."""

    template: ChatTemplate
    guard: ControlTokenGuard
    generation_config: Mapping[str, Any]


class Engine(Examined):
    supports: ClassVar[frozenset[str]]
    count_route: ClassVar[str]  # it takes a chat request
    count_field: ClassVar[str]
    parts_reasoning: ClassVar[bool]  # from the content
    ends_at_context: ClassVar[bool]  # exactly, where a request has no max_tokens

    options: LaunchOptions
    kernels: str

    @abstractmethod
    def wording(self) -> Wording: ...

    @abstractmethod
    def command(self, plan: Plan, template: ChatTemplate, folder: Path) -> Command:
        """All but its address and key. It runs in `folder`, which is its own."""

    @abstractmethod
    def requests_at_once(self, plan: Plan) -> int: ...

    @abstractmethod
    def own_fields(self, sampling: Sampling, has_logprobs: bool) -> Json:
        """What a request needs beyond the fields that both engines read."""

    def precision(self, plan: Plan) -> str:
        return plan.dtype

    def rehearse(self) -> None:
        self.wording()

    def load(self, name: str, plan: Plan, emit: Callable[[Events], None]) -> LoadedModel:
        from vlplat.backends.engines.model import EngineModel

        return EngineModel(name, self, plan, emit)
