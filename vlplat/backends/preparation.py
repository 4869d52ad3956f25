"""From a request to a job. Everything that can refuse a request happens here, before its first event."""

import asyncio
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace

from vlplat.backends import hardware, pulse
from vlplat.backends.answer import Answer
from vlplat.backends.base import Job
from vlplat.backends.grammar import Grammars
from vlplat.backends.image_store import ImageStore
from vlplat.backends.sampler import with_defaults
from vlplat.backends.shots import Shot, ShotPlanner
from vlplat.media.decoder_pool import DecoderPool
from vlplat.models.prompter import SLICE_CHARACTERS, Prompter, PromptImage
from vlplat.placement.footprint import Footprint
from vlplat.placement.limits import IMAGE_WORKERS
from vlplat.protocol.chat import ChatRequest
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.media import Seen, VideoPart

_LIGHT_CHARACTERS = 50_000


class Preparer:
    def __init__(
        self, name: str, prompter: Prompter, footprint: Footprint, context: int, image_budget: int | None
    ) -> None:
        self.context = context
        self._name, self._prompter, self._image_budget = name, prompter, image_budget
        self._vocabulary_size, self._least_tokens = footprint.vocabulary, footprint.image.least_tokens
        self._grammars = Grammars(prompter.vocabulary, footprint.vocabulary)
        self._decoders = DecoderPool(IMAGE_WORKERS, start_thread=hardware.use_one_core, on_wait=pulse.beat)
        self._images = ImageStore(prompter, self._decoders)
        # So that a question never waits behind someone's book or schema.
        self._light_threads = ThreadPoolExecutor(2, "prompt", hardware.use_one_core)
        self._heavy_threads = ThreadPoolExecutor(2, "long-prompt", hardware.use_one_core)

    async def prepare(self, request: ChatRequest) -> Job:
        """The job's prompt may yet be too long for the context."""
        if (token := max(request.sampling.logit_bias, default=0)) >= self._vocabulary_size:
            raise VlplatError(
                f"logit_bias names token {token:,}, and {self._name} has {self._vocabulary_size:,}. Use its "
                "own tokenizer's ids.",
                param="logit_bias",
            )
        request, shots = await self._plan(request)
        images: list[PromptImage] = []
        seen: list[Seen] = []
        pictured = 0
        async with aclosing(self._images.prepare(shots)) as prepared:
            async for image, view in prepared:
                images.append(image)
                seen.append(view)
                pulse.beat()
                pictured += view.tokens
                if pictured > self.context and len(shots) - len(images) > 1 and not request.count_only:
                    raise self._too_many(len(shots), pictured)
                if request.needs_box_units and view.frame.units is None:
                    message = 'This model\'s scale is not known. Give it, like "boxes": {"scale": 1000}.'
                    raise VlplatError(message, 400, "unsupported_parameter", "boxes")
        threads = self._light_threads if _is_light(request) else self._heavy_threads
        return await asyncio.get_running_loop().run_in_executor(threads, self._job, request, images, seen)

    def overflow(self, text: int, images: Sequence[PromptImage], roughly: str = "") -> VlplatError:
        pictured, count = sum(image.layout.tokens for image in images), len(images)
        fix = _FEWER_IMAGES if pictured > text else "Send less text."
        return _overflow(
            f"The prompt needs {roughly}{pictured + text:,} tokens ({pictured:,} for {count} "
            f"image{'' if count == 1 else 's'}, {text:,} of text), and {self._name}'s context holds "
            f"{self.context:,}, the answer included. {fix}"
        )

    def close(self) -> None:
        self._decoders.close()
        self._light_threads.shutdown()
        self._heavy_threads.shutdown()

    async def _plan(self, request: ChatRequest) -> tuple[ChatRequest, list[Shot]]:
        """Every file's header is read before any is decoded, so that a refusal is quick."""
        surveys = {}
        for part in request.media:
            for file in (isinstance(part, VideoPart) and part.stills) or [part]:
                surveys[file.param] = await self._images.survey(file)
                pulse.beat()
        planner = ShotPlanner(self._prompter.video_form, self._least_tokens, self.context)
        messages, shots = planner.plan(
            request.messages, surveys, request.max_image_tokens or self._image_budget
        )
        if (least := planner.least_total(shots)) > self.context and len(shots) > 2 and not request.count_only:
            raise self._too_many(len(shots), least)
        if request.box_image is not None and request.box_image >= len(shots):
            message = f"boxes.image counts from 0, and the request has {len(shots)}. Lower it."
            raise VlplatError(message, param="boxes.image")
        return replace(request, messages=tuple(messages)), shots

    def _job(self, request: ChatRequest, images: Sequence[PromptImage], seen: Sequence[Seen]) -> Job:
        prompter = self._prompter
        if (characters := _characters(request)) > 100 * max(self.context, SLICE_CHARACTERS):
            raise _overflow(
                f"The messages have {characters:,} characters, which no context holds. Send less text."
            )
        text, form = prompter.render(request)
        # Closer to the context than this, the exact count decides.
        if len(text) > SLICE_CHARACTERS and (estimate := prompter.estimate_tokens(text)) > 1.1 * self.context:
            raise self.overflow(estimate, images, "about ")
        prompt = prompter.prompt(text, images)
        if not prompt.token_ids:
            raise VlplatError("The messages hold no text and no image. Send some.", param="messages")
        constraint = self._grammars.constrain(form) if form.is_constrained else None
        request = replace(
            request, sampling=with_defaults(request.sampling, prompter.checkpoint.generation_config)
        )
        room = self.context - len(prompt.token_ids)
        answer = Answer(request, prompt, prompter.vocabulary, room, form, constraint, seen)
        return Job(request.id, prompt, answer, request)

    def _too_many(self, count: int, tokens: int) -> VlplatError:
        return _overflow(
            f"The request's {count:,} images, pages and frames need at least {tokens:,} tokens, and "
            f"{self._name}'s context holds {self.context:,}. {_FEWER_IMAGES}"
        )


_FEWER_IMAGES = 'Send fewer images or pages, or set max_image_tokens or "detail": "low".'


def _overflow(message: str) -> VlplatError:
    return VlplatError(message, 400, "context_length_exceeded", "messages")


def _characters(request: ChatRequest) -> int:
    texts = (part for message in request.messages for part in (*message.parts, message.reasoning))
    return sum(len(text) for text in texts if isinstance(text, str))


def _is_light(request: ChatRequest) -> bool:
    has_json = request.tools.shown or request.template_variables or any(m.calls for m in request.messages)
    is_long = _characters(request) + len(json.dumps(request.schema)) * 20 > _LIGHT_CHARACTERS
    return not (has_json or is_long or request.generated)
