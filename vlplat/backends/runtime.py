"""A loaded model: the family's prompter in front of a backend."""

import asyncio
import io
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from PIL import Image

from vlplat.backends import hardware, pulse
from vlplat.backends.answer import Answer
from vlplat.backends.audit import check_copies
from vlplat.backends.base import Job, Setup
from vlplat.backends.examination import Examination
from vlplat.backends.image_store import ImageStore
from vlplat.backends.loading import Examined, LoadedModel
from vlplat.backends.sampler import with_defaults
from vlplat.media.budget import image_limit
from vlplat.media.decoder_pool import DecoderPool
from vlplat.models.prompter import SLICE_CHARACTERS, Prompt, PromptImage
from vlplat.models.sites import Sites
from vlplat.placement.limits import IMAGE_WORKERS
from vlplat.protocol.chat import ChatRequest, Event, Events, Failed, Finished, ImagePart, Message
from vlplat.protocol.errors import VlplatError, launch_error
from vlplat.protocol.models import LaunchOptions, Loaded
from vlplat.protocol.placement import Plan

_WARM_UP = "warm-up"


class ExaminedCheckpoint(Examined):
    def __init__(self, folder: Path, options: LaunchOptions) -> None:
        self._examination = Examination(folder, options)
        self.footprint, self.runs_bundled_code = (
            self._examination.footprint,
            self._examination.backend.runs_bundled_code,
        )

    def load(self, name: str, plan: Plan, emit: Callable[[Events], None]) -> "Runtime":
        return Runtime(name, self._examination, plan, emit)


class Runtime(LoadedModel):
    def __init__(self, name: str, examined: Examination, plan: Plan, emit: Callable[[Events], None]) -> None:
        subject, sites = examined.subject, Sites.of(plan)
        self._name, self._options, self._checkpoint = name, subject.options, subject.checkpoint
        self._context, self._emit = plan.context_length, emit
        self._warm_up_events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        code = subject.family.bundled_code(subject.checkpoint) if examined.backend.runs_bundled_code else None
        template = code.template if code else subject.options.chat_template
        self._prompter = subject.family.prompter(subject.checkpoint, template)
        check_copies([site.device for site in sites.distinct])
        self.backend = examined.backend(
            Setup(
                **vars(subject),
                footprint=examined.footprint,
                plan=plan,
                sites=sites,
                prompter=self._prompter,
                emit=self._route,
            )
        )

        self._decoders = DecoderPool(IMAGE_WORKERS)
        self._images = ImageStore(self._prompter, self._decoders)
        # Two pools, so that a text request never waits behind someone's pictures.
        self._image_threads = ThreadPoolExecutor(IMAGE_WORKERS, "image", hardware.use_one_core)
        self._text_threads = ThreadPoolExecutor(2, "prompt", hardware.use_one_core)
        self.loaded = Loaded(
            family=plan.family,
            backend=plan.backend,
            dtype=plan.dtype,
            device_map=plan.device_map,
            context_length=plan.context_length,
            kernels=self.backend.kernels,
            notices=[*plan.notices, *self._prompter.notices, *self.backend.notices],
            resumes=self.backend.resumes,
        )

    async def prepare(self, request: ChatRequest) -> Job:
        self.backend.check(request)
        job = await self._prepare(request)
        if job.answer.max_tokens <= len(request.generated):
            prompt = job.prompt
            raise self._overflow(
                len(prompt.token_ids) + len(request.generated) - prompt.image_tokens, prompt.images
            )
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
                f"context holds {self._context:,}. Give a longer --context."
            )
        self.backend.submit(job)
        while not isinstance(event := await asyncio.to_thread(self._warm_up_events.get), Finished):
            if isinstance(event, Failed):
                raise event.error

    def submit(self, job: Job) -> None:
        self.backend.submit(job)

    def abort(self, request_id: str) -> None:
        self.backend.abort(request_id)

    def stats(self) -> dict[str, int]:
        return self.backend.stats()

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
        budget = request.max_image_tokens or self._options.max_image_tokens
        images: list[PromptImage] = []
        for image in request.images:  # in turn, so that a request with many does not hold every thread
            limit = image_limit(image.low_detail, count, budget)
            images.append(await run(self._image_threads, self._images.prepare, image, limit, count == 1))
            pulse.beat()
        prompt = await run(self._text_threads, self._prompt, request.messages, images)
        if not prompt.token_ids:
            raise VlplatError("The messages hold no text and no image. Send some.", param="messages")
        request = replace(
            request, sampling=with_defaults(request.sampling, self._checkpoint.generation_config)
        )
        room = self._context - len(prompt.token_ids)
        answer = Answer(request, prompt, self._prompter.vocabulary, room)
        return Job(request.id, prompt, answer, request.messages)

    def _prompt(self, messages: Sequence[Message], images: Sequence[PromptImage]) -> Prompt:
        text = self._prompter.render(messages)
        if len(text) > SLICE_CHARACTERS:
            estimate = self._prompter.estimate_tokens(text)
            if estimate > 1.1 * self._context:  # closer than that, the exact count decides
                raise self._overflow(estimate, images, "about ")
        return self._prompter.prompt(text, images)

    def _overflow(self, text: int, images: Sequence[PromptImage], roughly: str = "") -> VlplatError:
        pictured, count = sum(image.layout.tokens for image in images), len(images)
        fix = 'Send fewer images or set "detail": "low".' if pictured > text else "Send less text."
        return VlplatError(
            f"The prompt needs {roughly}{pictured + text:,} tokens ({pictured:,} for {count} "
            f"image{'' if count == 1 else 's'}, {text:,} of text), and {self._name}'s context holds "
            f"{self._context:,}, the answer included. {fix}",
            400,
            "context_length_exceeded",
            "messages",
        )
