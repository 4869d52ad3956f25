"""A request's inputs, each relayed as a request of its own.

The engine batches them, replicas share them, and after a crash only the unfinished ones are sent again.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import TypeVar

from vlplat.cluster.replica.service import Replica
from vlplat.gateway.dialect import Fetch
from vlplat.gateway.monitoring.metrics import RequestMetrics
from vlplat.gateway.monitoring.request_log import RequestRecord
from vlplat.gateway.openai.request import ChatBody, ChatMessage, check_part_count
from vlplat.gateway.openai.translate import translate
from vlplat.gateway.pooling.request import PlacedParts, PoolingBody, PoolingItem
from vlplat.gateway.routing.relay import Relay, SharedVersion
from vlplat.gateway.routing.router import Router
from vlplat.protocol import limits
from vlplat.protocol.chat import ChatRequest, Event, Failed, Finished
from vlplat.protocol.cluster import ModelVersion, Route
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.media import ImagePart, VideoPart

AT_ONCE = 64  # of one request's inputs

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class PoolingJob:
    index: int  # of its input
    param: str
    request: ChatRequest
    page: int | None = None


async def translate_items(
    body: PoolingBody, items: Sequence[PoolingItem], request_id: str, key_id: str, fetch: Fetch
) -> list[PoolingJob]:
    """As one chat's messages, so that the files are fetched together and a query's only once."""
    distinct: dict[int, tuple[str, PlacedParts]] = {id(own): own for item in items for own in item.messages}
    placed = list(distinct.values())
    check_part_count(sum(len(parts) for _, parts in placed), None)
    chat = ChatBody.model_construct(
        model=body.model,
        messages=[
            ChatMessage.model_construct(role=role, content=[p for _, p in own]) for role, own in placed
        ],
        max_image_tokens=body.max_image_tokens,
        mm_processor_kwargs=body.mm_processor_kwargs,
    )
    try:
        whole = await translate(chat, request_id, fetch, lambda message, part: placed[message][1][part][0])
        limits.check_characters(whole, limits.TEXT_CHARACTERS)
    except VlplatError as error:
        raise _naming(items[0].param.partition("[")[0], error) from None
    messages = dict(zip(distinct, whole.messages, strict=True))

    def job(index: int, item: PoolingItem) -> PoolingJob:
        own = tuple(messages[id(message)] for message in item.messages)
        request = replace(
            whole, id=f"{request_id}-{index}", messages=own, pooling=item.pooling, key_id=key_id
        )
        return PoolingJob(index, item.param, request)

    return [job(index, item) for index, item in enumerate(items)]


class PoolingBatch:
    def __init__(self, router: Router, route: Route, metrics: RequestMetrics, record: RequestRecord) -> None:
        self.deaths = 0
        self._router, self._route, self._metrics, self._record = router, route, metrics, record

    async def by_page(self, jobs: Sequence[PoolingJob]) -> list[PoolingJob]:
        count = 0

        async def pages_of(job: PoolingJob) -> list[PoolingJob]:
            nonlocal count
            pages = await self._pages_of(job)
            if (count := count + len(pages)) > limits.POOLED:  # before the other files are opened
                raise limits.over_limit(
                    f"The request has more than {limits.POOLED:,} pages. Send fewer.", "per_page"
                )
            return pages

        return [job for own in await self._each(jobs, pages_of) for job in own]

    async def run(self, jobs: Sequence[PoolingJob]) -> list[Finished]:
        """Vectors and scores of two versions cannot be compared, so those of a replaced one are redone."""
        shared, done = SharedVersion(), dict[str, tuple[ModelVersion | None, Finished]]()

        async def pool(job: PoolingJob) -> None:
            done[job.request.id] = await self._pool(job, shared)

        try:
            left = jobs
            while left:
                await self._each(left, pool)
                left = [job for job in jobs if done[job.request.id][0] != shared.version]
        finally:
            for _, end in done.values():
                self._record.observe(0, end)
        return [done[job.request.id][1] for job in jobs]

    async def _each(
        self, jobs: Sequence[PoolingJob], work: Callable[[PoolingJob], Awaitable[Outcome]]
    ) -> list[Outcome]:
        """The first failure cancels the rest."""
        largest = max(_size(job.request) for job in jobs)  # a query, or a PDF, travels again with each job
        turn = asyncio.Semaphore(
            min(AT_ONCE, self._route.capacity, limits.MEDIA_BYTES // (largest or 1)) or 1
        )

        async def in_turn(job: PoolingJob) -> Outcome:
            async with turn:
                try:
                    return await work(job)
                except VlplatError as error:
                    raise _naming(job.param, error) from None

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(in_turn(job)) for job in jobs]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _pool(self, job: PoolingJob, shared: SharedVersion) -> tuple[ModelVersion | None, Finished]:
        ends, metrics = asyncio.Queue[tuple[int, Event]](), copy(self._metrics)

        def observe(_: int, event: Event) -> None:
            metrics.observe(event)

        trace = self._record.trace
        relay = Relay(
            self._router, self._route, job.request, 1, False, ends.put_nowait, observe, trace, shared
        )
        try:
            async with relay.answering():
                _, end = await ends.get()
        finally:
            self.deaths = max(self.deaths, relay.deaths)
        if isinstance(end, Failed):
            raise end.error
        assert isinstance(end, Finished)
        return relay.version, end

    async def _pages_of(self, job: PoolingJob) -> list[PoolingJob]:
        """Only a replica opens files. It counts this one's pages at their smallest."""
        *before, last = job.request.messages
        if not any(isinstance(part, ImagePart) for part in last.parts):
            return [job]
        counted = replace(job.request, id=f"{job.request.id}-pages", messages=(last,), max_image_tokens=1)
        relay = Relay(
            self._router, self._route, counted, 1, False, lambda _: None, lambda *_: None, self._record.trace
        )
        count = await relay.ask(Replica.count, 0)
        pages = list(dict.fromkeys((own.param, own.page) for own in count.seen if own.page))
        if len({param for param, _ in pages}) > 1:
            raise VlplatError(
                "per_page takes one PDF or TIFF in an input. Send each by itself.", param="messages"
            )

        def of_page(param: str, page: int) -> PoolingJob:
            parts = tuple(
                replace(own, pages=((page, page),))
                if isinstance(own, ImagePart) and own.param == param
                else own
                for own in last.parts
            )
            messages = (*before, replace(last, parts=parts))
            request = replace(job.request, id=f"{job.request.id}-page{page}", messages=messages)
            return replace(job, request=request, page=page)

        return [of_page(*own) for own in pages] or [job]


def _size(request: ChatRequest) -> int:
    stills = (still for part in request.media if isinstance(part, VideoPart) for still in part.stills)
    return sum(len(file.data) for file in (*request.media, *stills)) + limits.count_characters(request)


def _naming(param: str, error: VlplatError) -> VlplatError:
    """Chat's code and a replica know an input only as messages."""
    if error.param != "messages" and error.code != "request_kills_replica":
        return error
    return VlplatError(f"{param}: {error.message}", error.status, error.code, param)
