"""From a request to a job. Everything that can refuse a request happens here, before its first event."""

import asyncio
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakValueDictionary

import torch

from vlplat.backends import heartbeat
from vlplat.backends.config import ModelConfig
from vlplat.backends.devices import hardware
from vlplat.backends.inputs.defaults import with_defaults
from vlplat.backends.inputs.drafts.index import DraftIndex, JobIndex, PromptIndex
from vlplat.backends.inputs.drafts.sources import DraftSources
from vlplat.backends.inputs.image_cache import ImageCache, RequestImages
from vlplat.backends.inputs.image_workers import ImageWorkers
from vlplat.backends.inputs.media_items import MediaItem
from vlplat.backends.inputs.pixel_cache import PixelCache
from vlplat.backends.inputs.preprocessor import Preprocessor
from vlplat.backends.inputs.validator import InputValidator
from vlplat.backends.outputs.processor import OutputProcessor
from vlplat.backends.sampling.grammar import Grammars
from vlplat.fairness import FairThreadPool
from vlplat.media.decoder_pool import DecoderPool
from vlplat.models.prompt.builder import SLICE_CHARACTERS, Prompt, PromptBuilder, PromptImage
from vlplat.models.prompt.output_format import OutputFormat
from vlplat.placement.footprint import Footprint
from vlplat.placement.limits import IMAGE_THREADS
from vlplat.protocol.chat import ChatRequest, RawPrompts
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.limits import check_characters, count_characters
from vlplat.protocol.media import Seen
from vlplat.protocol.placement import Plan

_LIGHT_CHARACTERS = 50_000
_ROUNDING = 1.2  # what an image's tokens can be over its pixels', as its sides are rounded up


@dataclass(frozen=True)
class Job:
    id: str
    prompt: Prompt
    answer: OutputProcessor
    request: ChatRequest  # with a part for each image's place
    index: JobIndex | None = None  # without one, nothing is drafted

    def with_index(self, drafts: DraftIndex | None) -> "Job":
        prompt = self.prompt
        ids = {prompt.placeholder_id, *(image.layout.placeholder_id for image in prompt.images)}
        placeholders = [own for own in ids if own is not None]
        return replace(self, index=JobIndex(PromptIndex(prompt.token_ids, placeholders), drafts))


class InputProcessor(InputValidator):
    def __init__(
        self,
        config: ModelConfig,
        prompt_builder: PromptBuilder,
        footprint: Footprint,
        plan: Plan,
        stats: Callable[[], Mapping[str, int]] = dict,
        speculates: bool = False,
    ) -> None:
        """`stats` are the backend's. Only one that `speculates` is given drafts."""
        threads = max(IMAGE_THREADS, plan.image_workers // 2)  # beside workers, they read only headers
        decoders = DecoderPool(threads, start_thread=hardware.use_one_core, on_wait=heartbeat.beat)
        super().__init__(config, footprint, plan, decoders)
        self._prompt_builder = prompt_builder
        self._grammars = Grammars(prompt_builder.vocabulary, footprint.vocabulary)
        dtype = getattr(torch, plan.vision_dtype or plan.dtype) if footprint.batches else torch.float32
        self._in_threads = Preprocessor(prompt_builder, decoders, dtype, plan.preprocessed_images)
        self._workers = ImageWorkers(plan.image_workers, config, dtype) if plan.image_workers else None
        pixels = PixelCache(plan.pixel_cache_bytes, lambda: _has_queue(stats()))
        self._images = ImageCache(
            self._workers or self._in_threads, pixels, keeps_pixels=not footprint.batches
        )
        self._unanswered = WeakValueDictionary[str, RequestImages]()
        self._image_load, self._itemsize = footprint.image, dtype.itemsize
        self._token_pixels = prompt_builder.family.side_step(prompt_builder.checkpoint) ** 2
        # So that a short prompt never waits behind a long one, or a schema.
        self._light_threads = FairThreadPool(2, "prompt", hardware.use_one_core)
        self._heavy_threads = FairThreadPool(2, "long-prompt", hardware.use_one_core)
        self._drafts = (
            DraftSources(prompt_builder.tokenizer, prompt_builder.vocabulary, decoders)
            if speculates
            else None
        )

    def wait_for_workers(self) -> list[str]:
        """Returns notices."""
        if not self._workers or not (how := self._workers.wait_until_started()):
            return []
        self._images.preprocessor = self._in_threads
        return [
            f"The process that preprocesses images {how} as it started. Threads do its work, more slowly. "
            "`vlplat logs` shows its last words."
        ]

    async def prepare(
        self, request: ChatRequest, must_fit: bool = True, on_seen: Callable[[Seen], None] | None = None
    ) -> Job:
        """`must_fit` refuses early what clearly does not. The job's prompt may yet be too long.

        `on_seen` is told of each image once it is preprocessed, and can refuse the request.
        """
        budget = request.max_image_tokens or self._image_budget or self.context
        own = RequestImages(
            self._images, partial(self._pixel_bytes, budget) if must_fit else None, request.id
        )
        self._unanswered[request.id] = own
        with own.preparing():
            form = self._prompt_builder.video_format
            request, images, seen = await self.process(
                request, form, own.prepare, must_fit, own.expect, on_seen
            )
            threads = self._light_threads if _is_light(request) else self._heavy_threads
            job = await asyncio.get_running_loop().run_in_executor(threads, self._job, request, images, seen)
        if self._drafts and must_fit and job.answer.tokens_left > 1:
            drafts = await self._drafts.of(request, seen, threads)
            job = await asyncio.get_running_loop().run_in_executor(threads, job.with_index, drafts)
        return job

    def release(self, job_ids: Iterable[str]) -> None:
        """From any thread, once their answers have begun. Some of their pixels may not have been needed."""
        for job_id in job_ids if self._unanswered else ():
            if images := self._unanswered.pop(job_id, None):
                images.release()

    def stats(self) -> dict[str, int]:
        images, pixels = self._images, self._images.pixels
        return {
            "images_preprocessed": images.preprocessed,
            "pixel_bytes": pixels.bytes,
            "pixel_waits": pixels.waits,
        }

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self._decoders.close()
        self._light_threads.shutdown()
        self._heavy_threads.shutdown()

    def _pixel_bytes(self, budget: int, items: Sequence[MediaItem]) -> int:
        """About the most that these take. Only a picture that keeps its shape is cheaper for being small."""
        load, tokens = self._image_load, 0
        for item in items:
            is_sized = self._token_pixels > 1 and not item.page
            by_size = _ROUNDING * item.wanted_pixels / self._token_pixels if is_sized else math.inf
            tokens += load.tokens(math.ceil(min(item.limit, by_size)))
        tokens = min(tokens, self.context, max(budget, len(items) * load.least_tokens))
        return int(tokens * load.patches_per_token * load.patch_pixels * self._itemsize)

    def _job(self, request: ChatRequest, images: Sequence[PromptImage], seen: Sequence[Seen]) -> Job:
        prompt_builder = self._prompt_builder
        check_characters(request, 100 * max(self.context, SLICE_CHARACTERS))
        if request.raw:
            prompt = self._raw_prompt(request.raw)
            form = OutputFormat(schema=request.schema, pattern=request.pattern, continues=True)
        else:
            text, form = prompt_builder.render(request)
            self._check_estimate(text, seen)
            prompt = prompt_builder.prompt(text, images)
        if not prompt.token_ids:
            raise VlplatError("The messages hold no text and no image. Send some.", param="messages")
        constraint = self._grammars.constrain(form) if form.is_constrained else None
        sampling = with_defaults(request.sampling, prompt_builder.checkpoint.generation_config)
        request = replace(request, sampling=sampling)
        room = self.context - len(prompt.token_ids)
        answer = OutputProcessor(request, prompt, prompt_builder.vocabulary, room, form, constraint, seen)
        return Job(request.id, prompt, answer, request)

    def _raw_prompt(self, raw: RawPrompts) -> Prompt:
        [given] = raw.prompts
        if isinstance(given, str):
            self._check_estimate(given, ())
        else:
            self.check_token_ids(given, "prompt")
        prompt = self._prompt_builder.raw_prompt(given, raw.add_special_tokens)
        if not prompt.token_ids:
            raise VlplatError("The prompt has no tokens. Send some text.", param="prompt")
        if self._prompt_builder.placeholder_id in prompt.token_ids:
            message = "The prompt has an image's placeholder. Send images to /v1/chat/completions."
            raise VlplatError(message, param="prompt")
        self.check_token_ids(prompt.token_ids, "prompt")  # a control token may lie past the embeddings
        return prompt

    def _check_estimate(self, text: str, seen: Sequence[Seen]) -> None:
        estimate = self._prompt_builder.estimate_tokens(text) if len(text) > SLICE_CHARACTERS else 0
        # Closer to the context than this, the exact count decides.
        if estimate > 1.1 * self.context:
            raise self.overflow(estimate, seen, "about ")


def _has_queue(stats: Mapping[str, int]) -> bool:
    return bool(stats.get("waiting", stats.get("requests")))


def _is_light(request: ChatRequest) -> bool:
    has_json = request.tools.shown or request.template_variables or any(m.calls for m in request.messages)
    is_long = (
        count_characters(request) + len(request.prediction) + len(json.dumps(request.schema)) * 20
        > _LIGHT_CHARACTERS
    )
    return not (has_json or is_long or request.generated or request.pattern or request.bad_words)
