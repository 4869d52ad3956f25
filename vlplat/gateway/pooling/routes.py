"""The embedding and reranking routes, and their replies."""

import asyncio
import base64
import json
import struct
import time
from collections.abc import Sequence
from functools import partial

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from vlplat.gateway.access import Requires
from vlplat.gateway.chat import CancellableResponse, ChatService, fetch_files
from vlplat.gateway.errors import error_response
from vlplat.gateway.keys.models import usable_name
from vlplat.gateway.keys.permit import FILE_TOKENS, Permit, text_tokens
from vlplat.gateway.monitoring.metrics import RequestMetrics
from vlplat.gateway.openapi import takes
from vlplat.gateway.pooling.batch import AT_ONCE, PoolingBatch, PoolingJob, translate_items
from vlplat.gateway.pooling.request import EmbeddingBody, PoolingBody, RerankBody
from vlplat.gateway.validation import read_body
from vlplat.media.fetch import ByteBudget
from vlplat.protocol import features
from vlplat.protocol.api import pooling as shapes
from vlplat.protocol.chat import Finished
from vlplat.protocol.errors import VlplatError, as_logged_error
from vlplat.protocol.keys import Caller

Results = Sequence[tuple[PoolingJob, Finished]]


def pooling_routes(service: ChatService) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    async def respond(request: Request, body_type: type[PoolingBody]) -> Response:
        try:
            return PoolingResponse(service, request, await read_body(request, body_type))
        except VlplatError as refusal:
            service.count_refusal(request, refusal)
            raise

    @routes.post("/embeddings", response_model=shapes.Embeddings, openapi_extra=takes(EmbeddingBody))
    @Requires("chat")
    async def embeddings(request: Request) -> Response:
        """A vector for each text, image or document, from an embedding model."""
        return await respond(request, EmbeddingBody)

    @routes.post("/rerank", response_model=shapes.Ranking, openapi_extra=takes(RerankBody))
    @Requires("chat")
    async def rerank(request: Request) -> Response:
        """Documents in the order of their relevance to a query, from a reranking model."""
        return await respond(request, RerankBody)

    return routes


class PoolingResponse(CancellableResponse):
    def __init__(self, service: ChatService, request: Request, body: PoolingBody) -> None:
        super().__init__()
        self._service, self._body, self._items = service, body, body.items()
        self._id, self._started = request.state.id, time.monotonic()
        self._caller: Caller = request.state.caller
        self._permit: Permit | None = request.state.permit
        self._fetch = partial(fetch_files, service.fetcher, ByteBudget(request.state.reservation.take))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, router, outcome = self._body, self._service.router, "abandoned"
        name, batch, record = body.model, None, scope["state"]["record"]
        refusal: VlplatError | None = None
        try:
            name = await usable_name(router.table, self._caller, name)
            async with router.admit(
                name, self._caller.id, AT_ONCE if body.per_page else min(AT_ONCE, len(self._items))
            ) as route:
                name = record.model = route.info.id
                if route.info.task:  # the replica checks too, but only once the files are fetched
                    features.check_task(name, route.info.task, body.task)
                metrics = RequestMetrics(self._service.metrics, name, self._started)
                batch = PoolingBatch(router, route, metrics, record)
                reply = await self._reply(batch)
            outcome = record.outcome = "stop"
            await self._service.usage.count_before_reply(record, self._caller)
            await Response(reply, media_type="application/json")(scope, receive, send)
        except Exception as error:  # noqa: BLE001 (the client is told)
            refusal = as_logged_error(error, "The request", self._id)
            await error_response(refusal, scope)(scope, receive, send)
        finally:
            metrics = RequestMetrics(self._service.metrics, name, self._started)
            metrics.outcome = outcome
            if refusal:
                metrics.fail(refusal)
            metrics.close(batch.deaths if batch else 0)

    async def _reply(self, batch: PoolingBatch) -> str:
        body = self._body
        jobs = await translate_items(body, self._items, self._id, self._caller.id, self._fetch)
        if body.per_page:
            jobs = await batch.by_page(jobs)
        if self._permit and self._permit.counts_tokens:
            texts = [text_tokens(job.request) for job in jobs]
            files = sum(len(job.request.media) for job in jobs)
            await self._permit.reserve(sum(texts[:AT_ONCE]), sum(texts[AT_ONCE:]) + files * FILE_TOKENS)
        results = list(zip(jobs, await batch.run(jobs), strict=True))
        if isinstance(body, RerankBody):
            return json.dumps(_ranking(self._id, body, results).model_dump())  # a text may not be UTF-8
        assert isinstance(body, EmbeddingBody)
        return await asyncio.to_thread(lambda: _embeddings(self._id, body, results).model_dump_json())


def _embeddings(request_id: str, body: EmbeddingBody, results: Results) -> shapes.Embeddings:
    def encoded(packed: bytes) -> list[float] | str:
        return base64.b64encode(packed).decode() if body.encoding_format == "base64" else _numbers(packed)

    data = [
        shapes.InputEmbedding(index=job.index, page=job.page, embedding=encoded(end.pooled))
        for job, end in results
    ]
    return shapes.Embeddings(id=request_id, model=body.model, data=data, usage=_usage(results))


def _ranking(request_id: str, body: RerankBody, results: Results) -> shapes.Ranking:
    def ranked(job: PoolingJob, end: Finished) -> shapes.RankedDocument:
        text = "".join(part for part in job.request.messages[-1].parts if isinstance(part, str))
        document = shapes.RankedText(text=text) if body.return_documents else None
        [score] = _numbers(end.pooled)
        return shapes.RankedDocument(index=job.index, page=job.page, relevance_score=score, document=document)

    best = sorted((ranked(*own) for own in results), key=lambda own: -own.relevance_score)
    usage = _usage(results)
    meta = {"tokens": {"input_tokens": usage.prompt_tokens, "output_tokens": 0}}
    return shapes.Ranking(
        id=request_id, model=body.model, results=best[: body.top_n or None], usage=usage, meta=meta
    )


def _numbers(packed: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(packed) // 4}f", packed))


def _usage(results: Results) -> shapes.PoolingUsage:
    names = ("prompt_tokens", "cached_tokens", "image_tokens")
    sums = {name: sum(getattr(end, name) for _, end in results) for name in names}
    prompt = sums.pop("prompt_tokens")
    return shapes.PoolingUsage(prompt_tokens=prompt, total_tokens=prompt, prompt_tokens_details=sums)
