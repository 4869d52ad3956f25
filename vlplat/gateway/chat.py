"""One chat request in any dialect, from its body to its last byte."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from vlplat.cluster.replica.service import Replica
from vlplat.cluster.rpc.actors import Result
from vlplat.cluster.waiting import BatchQueue
from vlplat.gateway.dialect import Dialect, in_own_words
from vlplat.gateway.errors import error_response
from vlplat.gateway.keys.models import usable_name
from vlplat.gateway.keys.permit import ANSWER_TOKENS, Permit, text_tokens
from vlplat.gateway.monitoring.metrics import Metrics, RequestMetrics
from vlplat.gateway.monitoring.request_log import RequestRecord
from vlplat.gateway.monitoring.usage_reporter import UsageReporter
from vlplat.gateway.outputs import ChoiceOutput, join_deltas
from vlplat.gateway.routing.relay import Relay
from vlplat.gateway.routing.router import Router
from vlplat.gateway.validation import read_body
from vlplat.media.fetch import ByteBudget, Fetcher
from vlplat.protocol import limits
from vlplat.protocol.chat import ChatRequest, Delta, Event, Failed, InspectedPrompt, TokenCount
from vlplat.protocol.cluster import Route
from vlplat.protocol.errors import VlplatError, as_logged_error
from vlplat.protocol.keys import Caller
from vlplat.protocol.media import MediaFile

KEEP_ALIVE_SECONDS = 5.0
_FETCHES_AT_ONCE = 8
_COPIED_BYTES = 4 * limits.MEDIA_BYTES  # an external engine is sent the images again for each choice
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

AnyDialect = TypeVar("AnyDialect", bound=Dialect)
AskReplica = Callable[[Relay], Awaitable[Result]]
EncodeResult = Callable[[Result, int], object]  # from a replica's result and the model's context length


@dataclass(frozen=True)
class ChatService:
    """What a dialect's routes call."""

    router: Router
    fetcher: Fetcher
    metrics: Metrics
    usage: UsageReporter

    async def answer(self, request: Request, dialect: type[Dialect]) -> Response:
        return ChatResponse(self, request, await self.read(request, dialect), None)

    async def count(
        self,
        request: Request,
        dialect: type[Dialect],
        encode: EncodeResult[TokenCount],
        thumbnail_side: int = 0,
    ) -> Response:
        own = await self.read(request, dialect)
        return self.query(request, own, lambda relay: relay.ask(Replica.count, thumbnail_side), encode)

    def query(
        self, request: Request, dialect: Dialect, ask: AskReplica[Result], encode: EncodeResult[Result]
    ) -> Response:
        """It reaches a replica as a chat does, and nothing is generated."""
        return ChatResponse(self, request, dialect, (ask, encode))

    def count_refusal(self, request: Request, refusal: VlplatError) -> None:
        """Of a body."""
        model = self.metrics.label(getattr(request.state, "model", ""))
        self.metrics.requests.labels(model, refusal.code).inc()

    async def read(self, request: Request, dialect: type[AnyDialect]) -> AnyDialect:
        try:
            return dialect(request.state.id, await read_body(request, dialect.body_type))
        except VlplatError as refusal:
            self.count_refusal(request, refusal)
            if refusal.code == "unsupported_parameter":  # it names what the client wrote
                raise
            raise in_own_words(refusal, dialect) from None


class CancellableResponse(Response, ABC):
    """Does the work while it watches the socket, so that a client who leaves at any point cancels it."""

    _service: ChatService

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: RequestRecord = scope["state"]["record"]
        record.outcome = "abandoned"  # until it has another
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
            elif record.outcome == "abandoned":
                await record.trace.catch_up()
                answering.cancel()
                await asyncio.wait([answering])  # which records a batch's finished inputs as it ends
                if record.outcome == "abandoned":  # it may have ended meanwhile
                    record.abandon()
                    self._service.usage.count(record, scope["state"]["caller"])
        finally:
            leaving.cancel()
            answering.cancel()

    @abstractmethod
    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None: ...


class ChatResponse(CancellableResponse):
    """No header is sent until the replica has accepted the request: a refusal is never inside a 200."""

    def __init__(
        self,
        service: ChatService,
        request: Request,
        dialect: Dialect,
        counting: tuple[AskReplica[Any], EncodeResult[Any]] | None,
    ) -> None:
        super().__init__()
        self._service, self._dialect, self._counting = service, dialect, counting
        self._id, self._started = request.state.id, time.monotonic()
        self._request_record: RequestRecord = request.state.record
        self._caller: Caller = request.state.caller
        self._permit: Permit | None = request.state.permit
        self._budget = ByteBudget(request.state.reservation.take)
        self._events: BatchQueue[tuple[int, Event]] = BatchQueue()  # each beside its choice's index
        self._deltas: defaultdict[int, list[Delta]] = defaultdict(list)
        self._outputs: list[ChoiceOutput] = []
        self._relay: Relay | None = None

    @cached_property
    def _metrics(self) -> RequestMetrics:
        """Not before it is needed: only then is a model that was launched a moment ago in the route table."""
        return RequestMetrics(self._service.metrics, self._dialect.model, self._started)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            name = await usable_name(self._service.router.table, self._caller, self._dialect.model)
            async with self._service.router.admit(name, self._caller.id, self._dialect.n) as route:
                request = replace(await self._translate(), key_id=self._caller.id)
                relay = self._relay = self._relay_for(route, request)
                if self._counting:
                    reply = await self._count(relay, route, *self._counting)
                else:
                    if self._permit and self._permit.counts_tokens:
                        await self._reserve_tokens(self._permit, route, request)
                    async with relay.answering():
                        if self._dialect.is_streamed:
                            return await self._stream(send)
                        reply = await self._collect()
                response = Response(json.dumps(reply), media_type="application/json")
            if not self._counting:
                await self._service.usage.count_before_reply(self._request_record, self._caller)
            await response(scope, receive, send)
        except Exception as error:  # noqa: BLE001 (the client is told)
            await error_response(self._failure(error), scope)(scope, receive, send)
        finally:
            self._metrics.close(self._relay.deaths if self._relay else 0)

    def _failure(self, error: Exception) -> VlplatError:
        self._metrics.fail(refusal := as_logged_error(error, "The request", self._id))
        self._request_record.refuse(refusal := in_own_words(refusal, self._dialect))
        return refusal

    async def _translate(self) -> ChatRequest:
        request = await self._dialect.translate(partial(fetch_files, self._service.fetcher, self._budget))
        limits.check_characters(request, limits.TEXT_CHARACTERS)
        if self._dialect.n * self._budget.spent > _COPIED_BYTES:
            raise limits.over_limit(
                f"n times the files' size is over {_COPIED_BYTES // 2**20:,} MiB. Lower n.", "n"
            )
        if not (boxes := self._dialect.boxes):
            return request
        if not request.media:
            raise VlplatError("boxes needs an image to measure them in. Send one.", param="boxes")
        return replace(request, needs_box_units=boxes.scale is None, box_image=boxes.image)

    def _relay_for(self, route: Route, request: ChatRequest) -> Relay:
        n, is_streamed = 1 if self._counting else self._dialect.n, self._dialect.is_streamed
        metrics = [self._metrics, *(copy(self._metrics) for _ in range(1, n))]  # each choice has its times
        record, sharing = self._request_record, request.raw.n if request.raw else n

        def observe(index: int, event: Event) -> None:
            metrics[index].observe(event)
            record.observe(index, event, shares_prompt=index % sharing > 0)

        router, deliver = self._service.router, self._events.put
        relay = Relay(router, route, request, n, is_streamed, deliver, observe, record.trace)
        relay.on_accepted = lambda sizes: record.accept(
            {i: own for i, own in sizes.items() if i % sharing == 0}
        )
        record.model = route.info.id
        return relay

    async def _reserve_tokens(self, permit: Permit, route: Route, request: ChatRequest) -> None:
        """Only a replica can tell what files and tools cost. It keeps the images that it has prepared."""
        if request.media or request.tools.shown:
            counted, trace = replace(request, id=f"{request.id}-count"), self._request_record.trace
            relay = Relay(
                self._service.router, route, counted, 1, False, lambda _: None, lambda *_: None, trace
            )
            prompt = (await relay.ask(Replica.count, 0)).prompt_tokens
        else:
            prompt = text_tokens(request)
        if route.info.context_length:  # a longer one is about to be refused
            prompt = min(prompt, route.info.context_length * (len(request.raw.prompts) if request.raw else 1))
        await permit.reserve(
            prompt, self._dialect.n * min(request.max_tokens or ANSWER_TOKENS, ANSWER_TOKENS)
        )

    async def _count(
        self, relay: Relay, route: Route, ask: AskReplica[Result], encode: EncodeResult[Result]
    ) -> object:
        count = await ask(relay)
        self._metrics.outcome = self._request_record.outcome = "counted"
        if isinstance(count, TokenCount | InspectedPrompt):
            self._request_record.tokens.update(prompt=count.prompt_tokens, image=count.image_tokens)
        now = self._service.router.table.routes.get(route.info.id, route)  # it may have been asleep
        return encode(count, now.info.context_length or 0)

    def _record(self, index: int, event: Event) -> ChoiceOutput | Delta:
        if isinstance(event, Delta):
            self._deltas[index].append(event)
            return event
        if isinstance(event, Failed):
            raise event.error
        self._outputs.append(output := join_deltas(index, self._deltas[index], event, self._dialect.boxes))
        self._outputs.sort(key=lambda output: output.index)
        if len(self._outputs) == self._dialect.n:
            self._request_record.outcome = ",".join(sorted({own.end.reason for own in self._outputs}))
        return output

    async def _collect(self) -> object:
        while len(self._outputs) < self._dialect.n:
            for index, event in await self._events.take():
                self._record(index, event)
        return self._dialect.reply(self._outputs)

    async def _stream(self, send: Send) -> None:
        """Events that have arrived together leave in one write."""
        dialect = self._dialect
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        text, events = dialect.stream_start(), self._events.take_now()
        try:
            with self._events.waking_after(KEEP_ALIVE_SECONDS):
                while True:
                    for index, event in events:
                        if isinstance(recorded := self._record(index, event), Delta):
                            text += dialect.stream_delta(index, recorded)
                        else:
                            text += dialect.stream_choice_end(recorded)
                    if len(self._outputs) == dialect.n:
                        break
                    if text:
                        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                    events = await self._events.take()
                    text = "" if events else ": keep-alive\n\n"
            text += dialect.stream_end(self._outputs)
            await self._service.usage.count_before_reply(self._request_record, self._caller)
        except Exception as error:  # noqa: BLE001 (the client is told)
            text += dialect.stream_error(self._failure(error))
        await send({"type": "http.response.body", "body": text.encode()})


async def fetch_files(
    fetcher: Fetcher, budget: ByteBudget, urls: Iterable[tuple[str, str]]
) -> dict[str, MediaFile]:
    if len(listed := list(islice(urls, limits.FILES + 1))) > limits.FILES:
        raise limits.over_limit(f"The request has more than {limits.FILES} files. Send fewer.")
    turn = asyncio.Semaphore(_FETCHES_AT_ONCE)

    async def fetch(url: str, param: str) -> MediaFile:
        async with turn:
            return await fetcher.fetch(url, param, budget)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = {param: group.create_task(fetch(url, param)) for param, url in listed}
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return {param: task.result() for param, task in tasks.items()}
