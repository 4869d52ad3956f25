"""A loaded model: the family's prompter in front of a backend."""

import asyncio
import io
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from PIL import Image

from vlplat.backends import hardware
from vlplat.backends.answer import Answer
from vlplat.backends.base import Job, Setup, Subject
from vlplat.backends.choice import choose_backend
from vlplat.backends.image_store import ImageStore
from vlplat.backends.sampler import with_defaults
from vlplat.media.budget import image_limit
from vlplat.media.decoder_pool import DecoderPool
from vlplat.models.checkpoint import Checkpoint
from vlplat.models.prompter import SLICE_CHARACTERS, Prompt, PromptImage
from vlplat.models.registry import load_registry
from vlplat.models.weights.files import WeightFiles
from vlplat.models.weights.quantization import detect_scheme
from vlplat.protocol.chat import ChatRequest, Event, Events, Failed, Finished, ImagePart, Message
from vlplat.protocol.errors import VlplatError, launch_error, remote_code_forbidden
from vlplat.protocol.models import Launch, Loaded

_IMAGE_WORKERS = 2
_WARM_UP = "warm-up"


class Runtime:
    def __init__(
        self, launch: Launch, folder: Path, emit: Callable[[Events], None], allow_remote_code: bool = False
    ) -> None:
        self._launch, self._emit = launch, emit
        self._warm_up_events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._checkpoint = Checkpoint(folder)
        registry, options = load_registry(), launch.options
        family = registry.family_of(self._checkpoint.config)
        device = hardware.choose_device(options.devices)
        dtype = hardware.choose_dtype(options.dtype, device)
        files = WeightFiles(self._checkpoint)
        subject = Subject(self._checkpoint, family, options, detect_scheme(self._checkpoint, files.shapes))
        backend_name, backend_class, notices = choose_backend(subject)
        template = options.chat_template
        if backend_class.runs_bundled_code and (code := family.bundled_code(self._checkpoint)):
            if not allow_remote_code:
                raise remote_code_forbidden()
            template = code.template
        self._prompter = family.prompter(self._checkpoint, template)
        self.backend = backend_class(
            Setup(
                **vars(subject),
                files=files,
                prompter=self._prompter,
                device=device,
                dtype=dtype,
                emit=self._route,
            )
        )

        self._decoders = DecoderPool(_IMAGE_WORKERS)
        self._images = ImageStore(self._prompter, self._decoders)
        # Two pools, so that a text request never waits behind someone's pictures.
        self._image_threads = ThreadPoolExecutor(_IMAGE_WORKERS, "image", hardware.use_one_core)
        self._text_threads = ThreadPoolExecutor(2, "prompt", hardware.use_one_core)
        self.loaded = Loaded(
            family=family.name,
            backend=backend_name,
            dtype=str(dtype).removeprefix("torch."),
            device_map={"vision": str(device), "decoder": str(device)},
            context_length=self.backend.context,
            kernels=self.backend.kernels,
            notices=[*registry.broken, *self._prompter.notices, *notices, *self.backend.notices],
        )

    async def prepare(self, request: ChatRequest) -> Job:
        """Everything that can refuse a request happens here, before the first event."""
        self.backend.check(request)
        job = await self._prepare(request)
        if job.answer.max_tokens < 1:
            prompt = job.prompt
            raise self._overflow(len(prompt.token_ids) - prompt.image_tokens, prompt.images)
        return job

    async def warm_up(self) -> None:
        """Answer about an image, so that "ready" is true of the vision encoder too."""
        file = io.BytesIO()
        Image.radial_gradient("L").save(file, "PNG")
        message = Message("user", (ImagePart.of(file.getvalue(), low_detail=True), "What is this?"))
        job = await self._prepare(ChatRequest(_WARM_UP, (message,), max_tokens=2, ignore_eos=True))
        if job.answer.max_tokens < 1:
            raise launch_error(
                f"The smallest prompt with an image needs {len(job.prompt.token_ids):,} tokens, and the "
                f"context holds {self.backend.context:,}. Give a longer --context."
            )
        self.backend.submit(job)
        while not isinstance(event := await asyncio.to_thread(self._warm_up_events.get), Finished):
            if isinstance(event, Failed):
                raise event.error

    def close(self) -> None:
        self.backend.close()
        self._image_threads.shutdown()
        self._text_threads.shutdown()
        self._decoders.close()

    def _route(self, events: Events) -> None:
        if events and events[0][0] == _WARM_UP:  # it runs alone
            for _, event in events:
                self._warm_up_events.put(event)
        elif events:
            self._emit(events)

    async def _prepare(self, request: ChatRequest) -> Job:
        run = asyncio.get_running_loop().run_in_executor
        count = len(request.images)
        budget = request.max_image_tokens or self._launch.options.max_image_tokens
        images: list[PromptImage] = []
        for image in request.images:  # in turn, so that a request with many does not hold every thread
            limit = image_limit(image.low_detail, count, budget)
            images.append(await run(self._image_threads, self._images.prepare, image, limit, count == 1))
        prompt = await run(self._text_threads, self._prompt, request.messages, images)
        if not prompt.token_ids:
            raise VlplatError("The messages hold no text and no image. Send some.", param="messages")
        request = replace(
            request, sampling=with_defaults(request.sampling, self._checkpoint.generation_config)
        )
        room = self.backend.context - len(prompt.token_ids)
        answer = Answer(request, prompt, self._prompter.vocabulary, room)
        return Job(request.id, prompt, answer, request.messages)

    def _prompt(self, messages: Sequence[Message], images: Sequence[PromptImage]) -> Prompt:
        text = self._prompter.render(messages)
        if len(text) > SLICE_CHARACTERS:
            estimate = self._prompter.estimate_tokens(text)
            if estimate > 1.1 * self.backend.context:  # closer than that, the exact count decides
                raise self._overflow(estimate, images, "about ")
        return self._prompter.prompt(text, images)

    def _overflow(self, text: int, images: Sequence[PromptImage], roughly: str = "") -> VlplatError:
        pictured, count = sum(image.layout.tokens for image in images), len(images)
        fix = 'Send fewer images or set "detail": "low".' if pictured > text else "Send less text."
        return VlplatError(
            f"The prompt needs {roughly}{pictured + text:,} tokens ({pictured:,} for {count} "
            f"image{'' if count == 1 else 's'}, {text:,} of text), and {self._launch.name}'s context holds "
            f"{self.backend.context:,}, the answer included. {fix}",
            400,
            "context_length_exceeded",
            "messages",
        )
