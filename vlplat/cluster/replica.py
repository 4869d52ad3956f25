"""The actor in a model's own process. It returns errors as values, because xoscar rewrites raised ones."""

from __future__ import annotations

import asyncio
import faulthandler
import gc
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from vlplat import system
from vlplat.cluster.actors import xo
from vlplat.cluster.outbox import LEASE_SECONDS, Outbox
from vlplat.placement.footprint import Footprint
from vlplat.protocol import settings
from vlplat.protocol.chat import ChatRequest, Events
from vlplat.protocol.errors import VlplatError, as_error, remote_code_forbidden
from vlplat.protocol.models import Launch, Loaded
from vlplat.protocol.placement import Plan

if TYPE_CHECKING:
    from vlplat.backends.runtime import Runtime

logger = logging.getLogger(__name__)

PULL_SECONDS = 2.0

Result = TypeVar("Result")


class ReplicaActor(xo.StatelessActor):  # type: ignore[misc]
    _runtime: Runtime

    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self._launch = launch
        self._outbox = Outbox()
        system.redirect_output(settings.model_log(launch.name))
        system.start_logging()
        system.exit_when_a_thread_dies()
        faulthandler.enable()  # a crash in native code leaves the Python stacks in the log

    async def examine(self, folder: Path, allow_remote_code: bool) -> Footprint | VlplatError:
        def examine() -> Footprint:
            from vlplat.backends.examination import Examination

            self._examined = Examination(folder, self._launch.options)
            if self._examined.backend.runs_bundled_code and not allow_remote_code:
                raise remote_code_forbidden()
            return self._examined.footprint

        logger.info("Loading %s from %s", self._launch.name, folder)
        return await _in_own_thread(examine, "Reading the model")

    async def load(self, plan: Plan) -> VlplatError | None:
        loop = asyncio.get_running_loop()

        def emit(events: Events) -> None:
            loop.call_soon_threadsafe(self._outbox.put, events)

        def load() -> None:
            from vlplat.backends.runtime import Runtime

            self._runtime = Runtime(self._launch.name, self._examined, plan, emit)

        return await _in_own_thread(load, "Loading the model")

    async def warm_up(self) -> Loaded | VlplatError:
        try:
            await self._runtime.warm_up()
        except Exception as error:  # noqa: BLE001 (returned)
            return _logged(error, "Warming up")
        gc.collect()
        gc.freeze()  # or every full collection walks all of torch and transformers, and stalls the streams
        self._reaper = asyncio.create_task(self._abort_orphans())
        logger.info("Ready: %s", self._runtime.loaded)
        return self._runtime.loaded

    async def submit(self, reader_id: str, request: ChatRequest) -> VlplatError | None:
        self._outbox.open(reader_id, request.id)
        try:
            job = await self._runtime.prepare(request)
        except asyncio.CancelledError:
            self._outbox.close(request.id)
            raise
        except Exception as error:  # noqa: BLE001 (returned)
            self._outbox.close(request.id)
            return _logged(error, f"Preparing {request.id}")
        if self._outbox.is_open(request.id):  # or it was aborted meanwhile
            self._runtime.backend.submit(job)
        return None

    async def pull(self, reader_id: str) -> Events:
        return await self._outbox.pull(reader_id, PULL_SECONDS)

    async def abort(self, request_id: str) -> None:
        self._outbox.close(request_id)
        self._runtime.backend.abort(request_id)

    async def stats(self) -> dict[str, int]:
        return self._runtime.backend.stats()

    async def _abort_orphans(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            for request_id in self._outbox.expire():
                logger.warning("Aborting %s: its gateway stopped reading", request_id)
                await self.abort(request_id)


async def _in_own_thread(work: Callable[[], Result], doing: str) -> Result | VlplatError:
    thread = ThreadPoolExecutor(1, "load")  # so that its OpenMP team ends with it
    try:
        return await asyncio.get_running_loop().run_in_executor(thread, work)
    except Exception as error:  # noqa: BLE001 (returned)
        return _logged(error, doing)
    finally:
        thread.shutdown(wait=False)


def _logged(error: Exception, doing: str) -> VlplatError:
    if isinstance(error, VlplatError):
        logger.info("%s was refused: %s", doing, error.code)
    else:
        logger.error("%s failed", doing, exc_info=error)
    return as_error(error, doing)
