"""A model's own process: what its worker and the gateways call on it."""

import asyncio
import faulthandler
import gc
import logging
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from cachetools import LRUCache

from vlplat import fairness, logs, system
from vlplat.backends import Backend, ModelConfig, heartbeat
from vlplat.backends.inputs.defaults import with_launch_defaults
from vlplat.backends.selection import create_backend
from vlplat.backends.stages import StageClock, StageTimes, clock_of, start_clock
from vlplat.cluster.replica.admission import Admission
from vlplat.cluster.replica.event_queue import LEASE_SECONDS, MOVE_ON, EventQueue, pack_events
from vlplat.cluster.replica.notices import ANSWERED, CANNOT_LISTEN, LISTENING, fatal_notice
from vlplat.cluster.rpc.actors import actor_pool
from vlplat.cluster.rpc.ports import PortRange
from vlplat.cluster.rpc.transport import inherit_membership
from vlplat.models.parts import Parts
from vlplat.placement.footprint import Footprint
from vlplat.protocol import features
from vlplat.protocol.chat import (
    ChatRequest,
    ChoiceState,
    Delta,
    Events,
    Finished,
    InspectedPrompt,
    PromptSize,
    TokenCount,
    Tokenized,
)
from vlplat.protocol.cluster import LOADED_PERCENT, ReplicaStats
from vlplat.protocol.errors import VlplatError, as_error, overloaded, remote_code_forbidden
from vlplat.protocol.limits import LARGEST_THUMBNAIL_SIDE, THUMBNAIL_SIDE
from vlplat.protocol.models import Launch, Loaded
from vlplat.protocol.placement import Plan

logger = logging.getLogger("vlplat.cluster.replica")

PULL_SECONDS = 2.0
_PREPARING_SECONDS = 65.0  # past the deadline of an image's decoder, which shows no progress until then

Result = TypeVar("Result")


class Replica:
    _backend: Backend[Any]

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._is_ready = False
        self._event_queue, self._admission = EventQueue(), Admission()
        self._admitting: dict[str, asyncio.Task[Any]] = {}
        self._preparing: dict[str, float] = {}  # since when
        self._generating: set[str] = set()
        self._key_ids: dict[str, str] = {}  # of all that are open
        self._clocks: dict[str, StageClock] = {}
        self._abandoned: LRUCache[str, None] = LRUCache(4096)
        self._draining, self._completed = False, 0
        self._used_at = time.monotonic()
        self._has_refused = False

    # For the worker.

    async def examine(self, launch: Launch, parts: Parts, allow_remote_code: bool) -> Footprint:
        def measure() -> Footprint:
            gc.disable()  # importing makes a million objects and no garbage
            self._backend = create_backend(ModelConfig(parts.model, launch.options, launch.name, parts))
            gc.freeze()
            gc.enable()
            if self._backend.runs_bundled_code and not allow_remote_code:
                raise remote_code_forbidden()
            return self._backend.footprint

        self._source = launch.source
        logger.info("Loading %s from %s", launch.name, parts.model)
        return await _in_own_thread(measure, "Reading the model")

    async def load(self, plan: Plan) -> None:
        loop = asyncio.get_running_loop()

        def emit(events: Events) -> None:
            loop.call_soon_threadsafe(self._deliver, events)

        def start() -> Loaded:
            loaded = self._backend.start(plan, emit)
            if loaded.task == "chat":
                loaded.reading = self._backend.config.reading(self._source, loaded.context_length)
            return loaded

        self._loaded = await _in_own_thread(start, "Loading the model")

    async def warm_up(self) -> Loaded:
        try:
            await self._backend.warm_up()
        except Exception as error:
            raise _logged(error, "Warming up") from error
        gc.collect()
        system.release_freed_memory()
        gc.freeze()  # or every full collection walks all of torch and transformers, and stalls the streams
        gc.set_threshold(20_000)  # a full batch's step has more objects alive than the usual 700
        self._is_ready, self._used_at = True, time.monotonic()
        self._reaper = asyncio.create_task(self._abort_orphans())
        logger.info("Ready: %s", self._loaded)
        return self._loaded

    async def stats(self, cores: int | None = None) -> ReplicaStats:
        """The worker's call brings this replica's share of the machine's cores."""
        if self._is_ready and cores:
            self._backend.share_cores(cores)
        stats = (
            self._backend.stats() if self._is_ready else {LOADED_PERCENT: int(100 * heartbeat.loaded_share())}
        )
        idle = 0 if self._event_queue.open_count else time.monotonic() - self._used_at
        overdue = any(time.monotonic() - since > _PREPARING_SECONDS for since in self._preparing.values())
        busy = bool(self._generating or stats.get("requests") or overdue)
        own = {"progress": heartbeat.count(), "busy": int(busy), "open": self._event_queue.open_count}
        return stats | own | {"idle_ms": int(idle * 1000), "completed": self._completed}

    async def drain(self, seconds: float, awaits_links: bool = False) -> None:
        """`awaits_links` is for answers that no other replica could finish."""
        self._draining, deadline = True, time.monotonic() + seconds
        while not self._event_queue.is_empty or (awaits_links and self._event_queue.has_unread_ends):
            if time.monotonic() > deadline and (late := list(self._generating)):
                logger.warning("%s did not finish within %g s of the stop", ", ".join(late), seconds)
                self._event_queue.dismiss(late, "its replica is stopping")
                await self.abort(late)
            await asyncio.sleep(0.05)
        if time.monotonic() - self._used_at < 1:  # the last reply may still be on its way out
            await asyncio.sleep(0.3)

    # For gateways. Each choice has an id of its own, and ends in an event or in `abort`.

    async def isolate(self, reader_id: str, ids: Sequence[str]) -> None:
        """Returns once the request would run alone. It then holds the replica until it ends."""
        await self._admit(reader_id, ids, "", lambda: self._admission.clear_for(ids), is_new=False)

    async def count(
        self, reader_id: str, request: ChatRequest, thumbnail_side: int, is_new: bool
    ) -> TokenCount:
        async def work() -> TokenCount:
            await self._admission.enter([request.id])
            count = await self._timed(request.id, self._backend.count(self._checked(request)))
            seen, files = list(count.seen), {file.param: file for file in request.media}
            pages = sum(bool(view.page) for view in seen) or 1  # which share the largest one's pixels
            side = min(thumbnail_side, max(THUMBNAIL_SIDE, LARGEST_THUMBNAIL_SIDE // math.isqrt(pages)))
            for index, view in enumerate(seen):
                if thumbnail_side and view.page:
                    drawing = self._backend.thumbnail(files[view.param], view.page, side)
                    seen[index] = replace(view, thumbnail=await self._timed(request.id, drawing))
            self._close(request.id)
            return replace(count, seen=tuple(seen))

        return await self._admit(reader_id, [request.id], request.key_id, work, is_new)

    async def inspect(
        self, reader_id: str, request: ChatRequest, with_pngs: bool, is_new: bool
    ) -> InspectedPrompt:
        self._check_route(features.INSPECT, "/v1/chat/inspect")
        return await self._query(
            reader_id, request, lambda: self._backend.inspect(self._checked(request), with_pngs), is_new
        )

    async def tokenize(
        self, reader_id: str, request: ChatRequest, with_strs: bool, is_new: bool
    ) -> Tokenized:
        """A raw prompt needs only a tokenizer, which a model that does not chat has too."""
        self._check_route(features.TOKENIZE, "/tokenize")
        if not request.raw:
            self._check_route(features.TOKENIZE_MESSAGES, "/tokenize with messages")

        def work() -> Awaitable[Tokenized]:
            return self._backend.tokenize(request if request.raw else self._checked(request), with_strs)

        return await self._query(reader_id, request, work, is_new)

    async def detokenize(
        self, reader_id: str, request: ChatRequest, token_ids: list[int], is_new: bool
    ) -> str:
        self._check_route(features.TOKENIZE, "/detokenize")
        return await self._query(reader_id, request, lambda: self._backend.detokenize(token_ids), is_new)

    async def submit(
        self, reader_id: str, request: ChatRequest, choices: Sequence[ChoiceState], is_new: bool
    ) -> list[PromptSize]:
        """All its choices start, or none does."""
        ids = [choice.id for choice in choices]

        async def work() -> list[PromptSize]:
            self._clocks |= {id_: start_clock(id_, self._backend.times_encoding) for id_ in ids}
            await self._admission.enter(ids)
            for id_ in ids:
                clock_of(id_).enter("preprocessing")
            checked = self._checked(request)
            prepared = [  # in turn, so that the later ones find the images prepared
                await self._timed(choice.id, self._backend.prepare(choice.own_request(checked)))
                for choice in choices
            ]
            requests = (choice.own_request(checked) for choice in choices)
            sizes = list(map(self._backend.prompt_size, requests, prepared))
            for choice_id, own in zip(ids, prepared, strict=True):
                self._generating.add(choice_id)
                clock_of(choice_id).enter("prefill")  # a backend with a queue knows better
                self._backend.submit(choice_id, own)
            return sizes

        return await self._admit(reader_id, ids, request.key_id, work, is_new)

    async def pull(self, reader_id: str, number: int) -> tuple[bytes, int]:
        """With how many choices it has from all gateways. xoscar would pickle each event apart, slowly."""
        events = await self._event_queue.pull(reader_id, number, PULL_SECONDS)
        return pack_events(events, self._event_queue.take_times(reader_id)), self._event_queue.open_count

    async def stage_times(self, choice_id: str) -> StageTimes | None:
        return clock.read() if (clock := self._clocks.get(choice_id)) else None

    async def abort(self, ids: Iterable[str]) -> None:
        for id_ in ids:
            if task := self._admitting.get(id_):  # stops the preparation of images that nobody waits for
                task.cancel()
            if id_ in self._generating:
                self._backend.abort(id_)
            self._close(id_)

    async def abandon(self, ids: Sequence[str]) -> None:
        """Attempts that a gateway gave up with its connection, which may still deliver them."""
        self._abandoned.update(dict.fromkeys(ids))
        await self.abort(ids)

    async def _admit(
        self,
        reader_id: str,
        ids: Sequence[str],
        key_id: str,
        work: Callable[[], Coroutine[Any, Any, Result]],
        is_new: bool,
    ) -> Result:
        if ids[0] in self._abandoned:
            raise VlplatError("It was aborted.", 503, MOVE_ON)
        config = self._backend.config
        is_full = is_new and self._event_queue.open_count >= (places := config.options.max_queue)
        if is_full and not fairness.has_room(Counter(self._key_ids.values()), key_id, 1, places):
            raise overloaded(config.name)
        if self._draining and not self._event_queue.is_open(ids[0]):
            raise VlplatError("It is draining.", 503, MOVE_ON)
        fairness.current_key.set(key_id)
        task = asyncio.create_task(work())
        for id_ in ids:
            self._key_ids[id_] = key_id
            self._event_queue.open(reader_id, id_)
            self._admitting[id_] = task
        await asyncio.wait([task])
        for id_ in ids:
            del self._admitting[id_]
        error = VlplatError("It was aborted.", 503, MOVE_ON) if task.cancelled() else task.exception()
        if isinstance(error, Exception):
            await self.abort(ids)
            self._has_refused = True
            raise _logged(error, f"Preparing {ids[0]}")
        return task.result()

    async def _query(
        self, reader_id: str, request: ChatRequest, ask: Callable[[], Awaitable[Result]], is_new: bool
    ) -> Result:
        """For a call that generates nothing."""

        async def work() -> Result:
            await self._admission.enter([request.id])
            result = await self._timed(request.id, ask())
            self._close(request.id)
            return result

        return await self._admit(reader_id, [request.id], request.key_id, work, is_new)

    def _check_route(self, feature: str, route: str) -> None:
        features.check_route(self._backend.footprint.backend, self._backend.supports, feature, route)

    def _checked(self, request: ChatRequest) -> ChatRequest:
        """As the backend is to be given it."""
        request = with_launch_defaults(request, self._backend.config.options)
        self._backend.check(request)
        return request

    async def _timed(self, request_id: str, preparing: Awaitable[Result]) -> Result:
        self._preparing[request_id] = time.monotonic()
        try:
            return await preparing
        finally:
            del self._preparing[request_id]

    def _deliver(self, events: Events) -> None:
        completed = sum(isinstance(event, Finished) for _, event in events)
        if completed and not self._completed:  # at once: it may die before it is next asked
            self._notify(ANSWERED)
        self._completed += completed
        self._event_queue.put(events)
        for request_id, event in events:
            if not isinstance(event, Delta):
                self._close(request_id)

    def _close(self, request_id: str) -> None:
        self._event_queue.close(request_id)
        self._generating.discard(request_id)
        self._clocks.pop(request_id, None)
        self._key_ids.pop(request_id, None)
        self._admission.leave(request_id)
        self._used_at = time.monotonic()

    async def _abort_orphans(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            for request_id in self._event_queue.expire():
                logger.warning("Aborting %s: its gateway stopped reading", request_id)
                await self.abort([request_id])
            if self._has_refused:  # its traceback holds its files in a cycle, and collections are rare
                self._has_refused = False
                gc.collect()


async def _in_own_thread(work: Callable[[], Result], doing: str) -> Result:
    thread = ThreadPoolExecutor(1, "load")  # so that its OpenMP team ends with it
    try:
        return await asyncio.get_running_loop().run_in_executor(thread, work)
    except Exception as error:
        raise _logged(error, doing) from error
    finally:
        thread.shutdown(wait=False)


def _logged(error: Exception, doing: str) -> VlplatError:
    if isinstance(error, VlplatError):
        logger.info("%s was refused: %s", doing, error.code)
    else:
        logger.error("%s failed", doing, exc_info=error)
    return as_error(error, doing)


async def _main(host: str, replica_id: str, ports: str = "") -> None:
    notices = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what libraries print belongs in the log
    system.end_group_with_input()
    logs.start_logging()

    def notify(line: str) -> None:
        notices.write(f"{line}\n")  # in one piece, since any thread may

    system.exit_when_a_thread_dies(lambda e: notify(fatal_notice(as_error(e, "The model's process").message)))
    faulthandler.enable()  # a crash in native code leaves the Python stacks in the log
    system.dump_stacks_on_request()
    inherit_membership()
    try:
        async with actor_pool(host, PortRange.parse(ports) if ports else 0) as pool:
            await pool.serve(replica_id, Replica(notify))
            notify(f"{LISTENING} {pool.port}")
            await asyncio.Event().wait()
    except VlplatError as error:
        notify(f"{CANNOT_LISTEN} {error.message}")
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
