"""One chat completion, from its validated body to its last byte."""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import closing

from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from vlplat.cluster.relay import Relay
from vlplat.cluster.router import Router
from vlplat.gateway.errors import error_response
from vlplat.gateway.metrics import Meter, Metrics
from vlplat.gateway.openai_reply import Json, ReplyShapes
from vlplat.gateway.openai_request import ChatBody, translate
from vlplat.media.fetch import Fetcher
from vlplat.protocol.chat import Delta, Event, Failed
from vlplat.protocol.errors import VlplatError, as_error, error_body

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ChatResponse(Response):
    """Does the work while it watches the socket, so that a client who leaves at any point cancels it.

    No header is sent until the replica has accepted the request: a refusal is never inside a 200.
    """

    def __init__(self, body: ChatBody, router: Router, fetcher: Fetcher, metrics: Metrics) -> None:
        super().__init__()
        self._chat, self._router, self._fetcher, self._metrics = body, router, fetcher, metrics
        self._id = f"chatcmpl-{uuid.uuid4().hex}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            leaving.cancel()
            answering.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, deaths = time.monotonic(), 0
        meter: Meter | None = None

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], (b"x-request-id", self._id.encode())]}
            await send(message)

        try:
            async with self._router.admit(self._chat.model) as route:
                meter = self._metrics.meter(self._chat.model, started)
                request = await translate(self._chat, self._id, self._fetcher)
                with closing(Relay(self._router, route, request, self._chat.stream, meter.see)) as relay:
                    try:
                        await self._reply(relay, scope, receive, send_with_id)
                    finally:
                        deaths = relay.deaths
        except Exception as error:
            if not isinstance(error, VlplatError):
                logger.exception("%s failed", self._id)
            meter = meter or self._metrics.meter(self._chat.model, started)
            meter.outcome = (refusal := as_error(error, "The request")).code
            await error_response(refusal)(scope, receive, send_with_id)
        finally:
            if meter:
                meter.close(deaths)

    async def _reply(self, relay: Relay, scope: Scope, receive: Receive, send: Send) -> None:
        await relay.accepted()
        shapes = ReplyShapes(self._id, self._chat.model, self._chat.logprobs)
        if not self._chat.stream:
            await JSONResponse(await _whole(relay.events, shapes))(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async for text in self._stream(relay.events, shapes):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        await send({"type": "http.response.body"})

    async def _stream(self, events: asyncio.Queue[Event], shapes: ReplyShapes) -> AsyncIterator[str]:
        yield _data(shapes.opening_chunk())
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    event = await events.get()
            except TimeoutError:
                yield ": keep-alive\n\n"
                continue
            if not isinstance(event, Delta):
                break
            if event.text or self._chat.logprobs:
                yield _data(shapes.text_chunk(event))
        if isinstance(event, Failed):
            yield _data(error_body(event.error))
        else:
            yield _data(shapes.closing_chunk(event))
            if self._chat.stream_options.include_usage:
                yield _data(shapes.usage_chunk(event))
        yield "data: [DONE]\n\n"


async def _whole(events: asyncio.Queue[Event], shapes: ReplyShapes) -> Json:
    deltas = []
    while isinstance(event := await events.get(), Delta):
        deltas.append(event)
    if isinstance(event, Failed):
        raise event.error
    return shapes.completion(deltas, event)


def _data(payload: Json) -> str:
    # ASCII only: some clients' line readers also split at U+2028 and its kin.
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"
