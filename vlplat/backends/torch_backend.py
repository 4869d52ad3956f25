"""What the backends share that run on our input and output stages: prompts go in, and logits come out."""

import asyncio
import queue
import threading
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable
from functools import cached_property

import torch

from vlplat.backends.base import Backend, warm_up_request
from vlplat.backends.config import ModelConfig
from vlplat.backends.devices import hardware
from vlplat.backends.devices.audit import check_copies
from vlplat.backends.inputs.inspector import Inspector
from vlplat.backends.inputs.processor import InputProcessor, Job
from vlplat.models.checkpoint import name_some
from vlplat.models.loader.device_spec import DeviceSpecs
from vlplat.models.loader.sizes import Sizes
from vlplat.models.prompt.builder import PromptBuilder
from vlplat.models.registry import load_registry
from vlplat.placement.footprint import Footprint
from vlplat.protocol import features
from vlplat.protocol.chat import (
    ChatRequest,
    Delta,
    Event,
    Events,
    Failed,
    Finished,
    InspectedPrompt,
    PromptSize,
    TokenCount,
    Tokenized,
)
from vlplat.protocol.errors import launch_error
from vlplat.protocol.media import MediaFile
from vlplat.protocol.placement import Plan


class TorchBackend(Backend[Job]):
    """Each replaces `submit`, `abort` and `stats`. With RESUMING, it starts from `answer.resumed_ids`."""

    supports = features.USUAL | {*features.OF_DECODING, features.COMPLETIONS, *features.OF_PROMPTS}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self.serve, name="model", daemon=True)
        self._readers: dict[str, Callable[[Event], object]] = {}  # of the jobs in `generate`

    @abstractmethod
    def sizes(self, config: ModelConfig) -> Sizes:
        """The model's, as this backend would hold it, with `batches` and `splits`."""

    @abstractmethod
    def load_model(self, plan: Plan, device_specs: DeviceSpecs) -> None: ...

    @abstractmethod
    def serve(self) -> None:
        """The model's thread: it calls what comes to `inbox`, until None, and gives its events to `send`."""

    def measure(self, config: ModelConfig) -> Footprint:
        family, checkpoint, sizes = config.family, config.checkpoint, self.sizes(config)
        built = {
            "cpu": True,
            "cuda": torch.backends.cuda.is_built(),
            "mps": torch.backends.mps.is_available(),
        }
        return Footprint(
            family=family.name,
            notices=list(load_registry().broken),
            device_types=[kind for kind, has in built.items() if has],
            sees_gpus=torch.cuda.device_count() > 0,
            cuda_build=hardware.cuda_build(),
            has_nccl=torch.distributed.is_available() and torch.distributed.is_nccl_available(),
            overflows_float16=family.overflows_float16(checkpoint),
            vision_overflows_float16=family.vision_overflows_float16(checkpoint),
            image=family.image_load(checkpoint),
            **sizes,
        )

    @cached_property
    def prompt_builder(self) -> PromptBuilder:
        family, checkpoint = self.config.family, self.config.checkpoint
        code = family.bundled_code(checkpoint) if self.runs_bundled_code else None
        template = code.template if code else self.config.options.chat_template
        return family.checked_prompt_builder(checkpoint, template)

    def check_files(self) -> None:
        self._check_tokens()

    def load(self, plan: Plan) -> None:
        self._check_tokens()
        self.notices += self.prompt_builder.notices
        device_specs = DeviceSpecs.of(plan)
        check_copies(device_specs.devices)
        # First, so that its workers start while the weights load.
        self.inputs = InputProcessor(
            self.config, self.prompt_builder, self.footprint, plan, self.stats, self._speculates
        )
        self._inspector = Inspector(self.inputs, self.prompt_builder, self.config.options.max_tokens)
        self.load_model(plan, device_specs)
        if self.config.adapter:
            self.notices += self.config.adapter.rounding_notices(plan.dtype)
        self.notices += self.inputs.wait_for_workers()
        self._thread.start()

    def close(self) -> None:
        self.inbox.put(None)
        self._thread.join()

    async def warm_up(self) -> None:
        job = await self.inputs.prepare(self._warm_up_request())
        if job.answer.max_tokens < 1:
            raise launch_error(
                f"The smallest prompt with an image needs {len(job.prompt.token_ids):,} tokens, and the "
                f"context holds {self.inputs.context:,}. Give a longer --context."
            )
        async for _ in self.generate(job):
            pass

    async def count(self, request: ChatRequest) -> TokenCount:
        job = await self.inputs.prepare(request, must_fit=False)
        return TokenCount(len(job.prompt.token_ids), job.answer.seen)

    async def thumbnail(self, file: MediaFile, page: int, side: int) -> bytes:
        return await self.inputs.thumbnail(file, page, side)

    async def inspect(self, request: ChatRequest, with_pngs: bool) -> InspectedPrompt:
        return await self._inspector.inspect(request, with_pngs)

    async def tokenize(self, request: ChatRequest, with_strs: bool) -> Tokenized:
        return await self._inspector.tokenize(request, with_strs)

    async def detokenize(self, token_ids: list[int]) -> str:
        return await self._inspector.detokenize(token_ids)

    async def prepare(self, request: ChatRequest) -> Job:
        job = await self.inputs.prepare(request)
        if job.answer.max_tokens < len(request.generated) + (request.max_tokens != 0):
            text = len(job.prompt.token_ids) + len(request.generated) - job.prompt.image_tokens
            raise self.inputs.overflow(text, job.answer.seen)
        return job

    def prompt_size(self, request: ChatRequest, job: Job) -> PromptSize:
        return PromptSize(len(job.prompt.token_ids), job.prompt.image_tokens, len(job.answer.seen))

    async def generate(self, job: Job) -> AsyncGenerator[Delta | Finished, None]:
        events, loop = asyncio.Queue[Event](), asyncio.get_running_loop()
        self._readers[job.id] = lambda event: loop.call_soon_threadsafe(events.put_nowait, event)
        self.submit(job.id, job)
        try:
            while isinstance(event := await events.get(), Delta):
                yield event
        finally:
            del self._readers[job.id]
            self.abort(job.id)
        if isinstance(event, Failed):
            raise event.error
        yield event

    def share_cores(self, count: int) -> None:
        hardware.share_cores(count)

    def _warm_up_request(self) -> ChatRequest:
        return warm_up_request()

    def _check_tokens(self) -> None:
        """PEFT does not always notice that a vision-language model's embeddings were resized."""
        added, last = self.prompt_builder.tokenizer.added, self.config.checkpoint.last_base_token()
        if self.config.adapter and last is not None:
            first = max(last + 1, self.footprint.vocabulary)
            if beyond := [token.content for id_, token in sorted(added.items()) if id_ >= first]:
                raise launch_error(
                    f"The adapter adds the tokens {name_some(beyond)}, and lacks their embeddings. Save it "
                    "with save_embedding_layers=True."
                )

    def send(self, events: Events) -> None:
        self.inputs.release(job_id for job_id, _ in events)
        submitted: Events = []
        for job_id, event in events:
            if reader := self._readers.get(job_id):
                reader(event)
            else:
                submitted.append((job_id, event))
        if submitted:
            self._emit(submitted)
