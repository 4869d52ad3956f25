"""A backend that hands its requests to an engine's own server. Subclasses say how each engine differs."""

import asyncio
import tempfile
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from vlplat.backends import heartbeat
from vlplat.backends.base import Backend, warm_up_request
from vlplat.backends.external.images import EngineImages
from vlplat.backends.external.request import EngineDialect, EngineRequest, PromptFormat, write_request
from vlplat.backends.external.response import EngineResponse
from vlplat.backends.external.server import Command, EngineServer
from vlplat.backends.inputs.media_items import MediaItem
from vlplat.backends.inputs.validator import InputValidator
from vlplat.backends.stages import clock_of
from vlplat.fairness import FairSemaphore
from vlplat.media.decoder_pool import DecoderPool
from vlplat.models.prompt.chat_template import ChatTemplate
from vlplat.models.prompt.video import VideoFormat
from vlplat.placement.limits import IMAGE_THREADS
from vlplat.protocol import features
from vlplat.protocol.chat import ChatRequest, Delta, Finished, Json, PromptSize, TokenCount, Tokenized
from vlplat.protocol.errors import VlplatError, launch_error
from vlplat.protocol.limits import check_characters
from vlplat.protocol.media import MediaFile, Seen
from vlplat.protocol.placement import Plan

_CHAT_ROUTE = "/v1/chat/completions"
_SPARE_TOKENS = 32  # for what an engine adds to the template's text
_TOKEN_CHARACTERS = 100  # no vocabulary comes near this on average
_WARM_UP_SIZE = (256, 64)  # an engine may enlarge any image, and then a flat one has the fewest tiles


@dataclass(frozen=True)
class PreparedRequest:
    request: ChatRequest
    written: EngineRequest
    items: Sequence[MediaItem]
    seen: tuple[Seen, ...]


class ExternalBackend(Backend[PreparedRequest], EngineDialect):
    supports = frozenset(
        {
            *(*features.OF_REQUESTS, features.BATCHING, features.TOKENIZE),
            *("kv_cache", "chat_template", "engine_args", "stop_on_loop"),
        }
    )
    ends_at_context: ClassVar[bool]  # exactly, where a request has no max_tokens

    @abstractmethod
    def prompt_format(self) -> PromptFormat: ...

    @abstractmethod
    def command(self, plan: Plan, template: ChatTemplate, folder: Path) -> Command:
        """All but its address and key. It runs in `folder`, which is its own."""

    @abstractmethod
    def requests_at_once(self, plan: Plan) -> int: ...

    @abstractmethod
    def counter(self, server: EngineServer, plan: Plan) -> Callable[[Json], int]:
        """What gives the tokens of a chat request's prompt."""

    @abstractmethod
    def engine_tokenize(self, server: EngineServer, fields: Json, with_strs: bool) -> Tokenized:
        """`fields` are those of vLLM's /tokenize."""

    @abstractmethod
    def engine_detokenize(self, server: EngineServer, token_ids: list[int]) -> str: ...

    def check_files(self) -> None:
        self.prompt_format()

    def load(self, plan: Plan) -> None:
        assert self.footprint.engine
        self._format = self.prompt_format()
        if self._format.template.abilities.tool_syntax is None:
            self.supports -= {"tools"}
        folder = Path(tempfile.mkdtemp(prefix="engine-"))  # the worker removes the replica's scratch folder
        command = self.command(plan, self._format.template, folder)
        self._server = EngineServer(self.footprint.engine.name, command, folder)
        self._count = self.counter(self._server, plan)
        self._bare_tokens = self._count(_asking_about())
        decoders = DecoderPool(plan.image_workers or IMAGE_THREADS, on_wait=heartbeat.beat)
        self._images = EngineImages(decoders, self._count_image, plan.pixel_cache_bytes)
        self._inputs = InputValidator(self.config, self.footprint, plan, decoders)
        self._inputs.least_tokens = self._images.least_tokens()
        self._slots = FairSemaphore(self.requests_at_once(plan))

    async def warm_up(self) -> None:
        try:
            prepared = await self.prepare(warm_up_request(_WARM_UP_SIZE))
        except VlplatError as error:
            if error.code != "context_length_exceeded":
                raise
            raise launch_error(
                "The context holds no prompt with an image. Give a longer --context."
            ) from error
        if prepared.seen[0].tokens < 1:
            raise launch_error("The chat template leaves images out. Give another with --chat-template.")
        async for _ in self.generate(prepared):
            pass

    async def count(self, request: ChatRequest) -> TokenCount:
        prepared = await self._write(request, must_fit=False)
        return TokenCount(await asyncio.to_thread(self._count, await self._prompt(prepared)), prepared.seen)

    async def thumbnail(self, file: MediaFile, page: int, side: int) -> bytes:
        return await self._inputs.thumbnail(file, page, side)

    async def tokenize(self, request: ChatRequest, with_strs: bool) -> Tokenized:
        if raw := request.raw:
            fields: Json = {"prompt": raw.prompts[0], "add_special_tokens": raw.add_special_tokens}
        else:
            fields = await self._prompt(await self._write(request, must_fit=False))
            fields["add_generation_prompt"] = request.add_generation_prompt
        return await asyncio.to_thread(self.engine_tokenize, self._server, fields, with_strs)

    async def detokenize(self, token_ids: list[int]) -> str:
        self._inputs.check_token_ids(token_ids, "tokens")
        return await asyncio.to_thread(self.engine_detokenize, self._server, token_ids)

    async def prepare(self, request: ChatRequest) -> PreparedRequest:
        prepared, context = await self._write(request, must_fit=True), self._inputs.context
        # Counting costs the engine a second pass over the images, so it is asked only where that matters.
        image_tokens = sum(view.tokens for view in prepared.seen)
        answer = request.max_tokens or (1 if self.ends_at_context else context)
        if prepared.written.text_bytes + image_tokens + _SPARE_TOKENS + answer < context:
            return prepared
        tokens = await asyncio.to_thread(self._count, await self._prompt(prepared))
        if (room := context - tokens) < 1:
            raise self._inputs.overflow(tokens - image_tokens, prepared.seen)
        return replace(prepared, request=replace(request, max_tokens=min(request.max_tokens or room, room)))

    def prompt_size(self, request: ChatRequest, prepared: PreparedRequest) -> PromptSize:
        """The text is estimated: only the engine can count it, in a second pass over the images."""
        image_tokens = sum(view.tokens for view in prepared.seen)
        text_tokens = super().prompt_size(request, prepared).tokens
        return PromptSize(text_tokens + image_tokens, image_tokens, len(prepared.seen))

    async def generate(self, prepared: PreparedRequest) -> AsyncGenerator[Delta | Finished, None]:
        request, written = prepared.request, prepared.written
        hidden = self._format.hidden if request.skip_special_tokens else frozenset()
        markers = self._format.template.markers
        guard_after = request.min_tokens if request.stop_on_loop else None
        response = EngineResponse(
            written.reasons, request.top_logprobs, prepared.seen, hidden, markers, guard_after
        )
        (clock := clock_of(request.id)).enter("waiting")
        async with self._slots.slot(request.key_id):
            clock.enter("preprocessing")
            body = await self._prompt(prepared) | written.answer_fields
            clock.enter("prefill")
            body |= {"max_tokens": request.max_tokens} if request.max_tokens else {}
            async with aclosing(self._server.stream(_CHAT_ROUTE, body)) as chunks:
                async for chunk in chunks:
                    for delta in response.take(chunk):
                        yield delta
                    if response.has_looped:  # closing the connection ends the engine's work
                        break
        if response.has_looped and not response.has_usage:
            response.cut_off(await asyncio.to_thread(self._count, await self._prompt(prepared)))
        for event in response.finish():
            yield event

    def stats(self) -> dict[str, int]:
        """A frozen engine is also noticed where it is only asked to count."""
        return {"requests": len(self._tasks) or self._server.open_calls}

    async def _write(self, request: ChatRequest, must_fit: bool) -> PreparedRequest:
        check_characters(request, _TOKEN_CHARACTERS * self._inputs.context)
        form, process_item = VideoFormat(), self._images.process
        request, items, seen = await self._inputs.process(request, form, process_item, must_fit)
        written = await asyncio.to_thread(write_request, request, self, self._format)
        return PreparedRequest(request, written, items, seen)

    async def _prompt(self, prepared: PreparedRequest) -> Json:
        return prepared.written.prompt([await self._images.url(item) for item in prepared.items])

    def _count_image(self, url: str) -> int:
        image = {"type": "image_url", "image_url": {"url": url}}
        return self._count(_asking_about(image)) - self._bare_tokens


def _asking_about(*images: Json) -> Json:
    return {"messages": [{"role": "user", "content": [*images, {"type": "text", "text": "Look"}]}]}
