"""Every backend's interface, in the order that a replica calls it. docs/extending.md says what is public."""

import asyncio
import io
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Generic, TypeVar

from PIL import Image

from vlplat.backends import heartbeat
from vlplat.backends.config import ModelConfig
from vlplat.placement.footprint import CacheSpec, Footprint, ImageLoad, LayerSize
from vlplat.protocol import features
from vlplat.protocol.chat import (
    ChatRequest,
    Delta,
    Events,
    Failed,
    Finished,
    InspectedPrompt,
    Message,
    PromptSize,
    TokenCount,
    Tokenized,
)
from vlplat.protocol.errors import as_logged_error
from vlplat.protocol.limits import count_characters
from vlplat.protocol.media import ImagePart, MediaFile, Size
from vlplat.protocol.models import Loaded
from vlplat.protocol.placement import Plan

logger = logging.getLogger(__name__)

_CHARACTERS_A_TOKEN = 4  # roughly, in English

Prepared = TypeVar("Prepared")


class Backend(ABC, Generic[Prepared]):
    """A method that is added here needs a default, so that no plugin breaks."""

    supports: frozenset[str] = frozenset()  # see `features`
    runs_bundled_code = False
    kernels = "unknown"
    _has_ignored_prediction = False
    times_encoding = False  # or the vision encoder's time counts as prefill

    @classmethod
    def refusal(cls, config: ModelConfig) -> str | None:
        """Why this backend cannot run the checkpoint, or None if it can."""
        return None

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.footprint = self.measure(config)
        self.notices: list[str] = []
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @abstractmethod
    def measure(self, config: ModelConfig) -> Footprint:
        """The model's sizes, from which the plan is made. The weights may not be downloaded yet."""

    def check_files(self) -> None:
        """Raise what `load` would, as far as that shows without the weights' data."""

    def start(self, plan: Plan, emit: Callable[[Events], None]) -> Loaded:
        """`emit` takes the events of submitted requests, from any thread."""
        self._emit = emit
        self.load(plan)
        return Loaded(
            **plan.model_dump(
                include={"family", "backend", "dtype", "device_map", "ranks", "context_length"}
            ),
            kernels=self.kernels,
            notices=[*plan.notices, *self.notices],
            resumes=features.RESUMING in self.supports,
            supports=sorted(self.supports),
            task=self.config.task,
            dimensions=self.footprint.hidden if self.config.task == "embed" else None,
        )

    @abstractmethod
    def load(self, plan: Plan) -> None: ...

    async def warm_up(self) -> None:
        """Answer about an image, so that "ready" is true of the vision encoder too."""
        async for _ in self.generate(await self.prepare(warm_up_request())):
            pass

    def check(self, request: ChatRequest) -> None:
        """Comes before `count` and `prepare`."""
        features.check_task(
            self.config.name, self.config.task, request.pooling.task if request.pooling else "chat"
        )
        features.check_request(self.footprint.backend, self.supports, request)
        if request.prediction and not (self._speculates or self._has_ignored_prediction):
            self._has_ignored_prediction = True  # it is not refused, since released versions took it
            logger.warning(
                "This replica, on the %s backend, ignores `prediction`. It takes the native backend, "
                "without --speculate off.",
                self.footprint.backend,
            )

    @property
    def _speculates(self) -> bool:
        return False

    @abstractmethod
    async def count(self, request: ChatRequest) -> TokenCount:
        """Of its prompt, which need not fit the context."""

    async def thumbnail(self, file: MediaFile, page: int, side: int) -> bytes:
        """Of a page that `count` saw, as JPEG of at most that side. Empty from a backend that draws none."""
        return b""

    # Each of the next three is called only where `supports` declares it.

    async def inspect(self, request: ChatRequest, with_pngs: bool) -> InspectedPrompt:
        raise NotImplementedError

    async def tokenize(self, request: ChatRequest, with_strs: bool) -> Tokenized:
        """Of its one raw prompt, or else of its messages."""
        raise NotImplementedError

    async def detokenize(self, token_ids: list[int]) -> str:
        raise NotImplementedError

    @abstractmethod
    async def prepare(self, request: ChatRequest) -> Prepared:
        """Everything that can refuse a request happens here, before its first event."""

    def prompt_size(self, request: ChatRequest, prepared: Prepared) -> PromptSize:
        """It is counted as usage if the client leaves. This is an estimate."""
        return PromptSize(math.ceil(count_characters(request) / _CHARACTERS_A_TOKEN), 0, len(request.media))

    @abstractmethod
    def generate(self, prepared: Prepared) -> AsyncGenerator[Delta | Finished, None]:
        """Deltas, then `Finished`. Closing it cancels the request."""

    # A backend with a loop of its own replaces the next three, and emits a whole step's events at once.

    def submit(self, request_id: str, prepared: Prepared) -> None:
        """Returns at once. Unless it is aborted, the request's last event is `Finished` or `Failed`."""
        self._tasks[request_id] = task = asyncio.create_task(self._forward(request_id, prepared))
        task.add_done_callback(lambda _: self._tasks.pop(request_id))

    def abort(self, request_id: str) -> None:
        """An unknown or finished request is no error."""
        if task := self._tasks.get(request_id):
            task.cancel()

    def stats(self) -> dict[str, int]:
        """At least `requests`: how many are queued or running."""
        return {"requests": len(self._tasks)}

    def share_cores(self, count: int) -> None:
        """Called each second with this replica's share of the machine's cores."""

    async def _forward(self, request_id: str, prepared: Prepared) -> None:
        try:
            async with aclosing(self.generate(prepared)) as events:
                async for event in events:
                    heartbeat.beat()
                    self._emit([(request_id, event)])
                    if isinstance(event, Finished):
                        return
            raise RuntimeError("generate returned before the answer was complete")
        except Exception as error:  # noqa: BLE001 (the request is told)
            self._emit([(request_id, Failed(as_logged_error(error, "Generating", request_id)))])


def fixed_footprint(
    family: str, memory_bytes: int, context_length: int, device_types: Sequence[str] = ("cpu",)
) -> Footprint:
    """Of a model that takes one device, and the same memory whatever it is asked."""
    return Footprint(
        family=family,
        device_types=list(device_types),
        batches=False,
        splits=False,
        context=context_length,
        longest_context=context_length,
        layers=[LayerSize(matrices=0, vectors=0, packed_bytes=memory_bytes, cache=CacheSpec(token_width=1))],
        image=ImageLoad(least_tokens=1, most_tokens=1, patches_per_token=1, width=1, inner=1, patch_pixels=1),
        hidden=1,
        inner=1,
        query_width=1,
        kv_width=1,
        vocabulary=1,
        vision=0,
        tied=True,
    )


def warm_up_request(size: Size = (256, 256)) -> ChatRequest:
    file = io.BytesIO()
    Image.radial_gradient("L").resize(size).save(file, "PNG")
    message = Message("user", (ImagePart.of(file.getvalue(), low_detail=True), "What is this?"))
    return ChatRequest("warm-up", (message,), max_tokens=2, ignore_eos=True)
