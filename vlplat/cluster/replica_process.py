"""One replica's life on a worker: download, start its process, load, warm up, watch, clean up."""

import asyncio
import logging
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from vlplat import system
from vlplat.cluster.actors import PEER_GONE, xo
from vlplat.cluster.devices import cuda_variables
from vlplat.cluster.machine import Machine
from vlplat.cluster.replica import ReplicaActor
from vlplat.models.checkpoint import Checkpoint
from vlplat.models.download import needs_download, obtain
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError, as_error, launch_error, remote_code_forbidden
from vlplat.protocol.models import REMOTE_CODE, Launch, Progress, ReplicaInfo, Stage, Status

logger = logging.getLogger(__name__)

_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",  # nothing is imported from the folder that the server was started in
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_OFFLINE": "1",  # every file is on disk by now
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_DOWNLOAD_SHARE = 0.8
_STAGES: dict[Stage, tuple[Status, float]] = {
    "loading": ("LOADING", _DOWNLOAD_SHARE),
    "warming up": ("LOADING", 0.95),
    "ready": ("READY", 1.0),
    "failed": ("ERROR", 0.0),
}


class ReplicaProcess:
    """It reports ERROR, and `stop` returns, only once the process has gone."""

    def __init__(
        self, machine: Machine, replica_id: str, launch: Launch, on_change: Callable[[], None]
    ) -> None:
        self.info = ReplicaInfo(replica_id=replica_id, model_uid=launch.name)
        self._machine, self._pool, self._launch, self._on_change = machine, machine.pool, launch, on_change
        self._sub_pool: asyncio.Task[str] | None = None
        self._stopping = asyncio.Event()
        self._life = asyncio.create_task(self._live())

    async def stop(self) -> None:
        self._stopping.set()
        await asyncio.shield(self._life)

    async def _live(self) -> None:
        cleanup = ExitStack()
        run, stopping = asyncio.create_task(self._run(cleanup)), asyncio.create_task(self._stopping.wait())
        await asyncio.wait([run, stopping], return_when=asyncio.FIRST_COMPLETED)
        failure = run.exception() if run.done() else None
        run.cancel()
        stopping.cancel()
        await self._end_process()  # before waiting for `run`: a call to a frozen process cannot be cancelled
        await asyncio.gather(run, return_exceptions=True)
        self._machine.ledger.release(self.info.replica_id)
        await asyncio.to_thread(cleanup.close)
        if failure is not None:
            message = as_error(failure, "The launch").message
            unexpected = None if isinstance(failure, VlplatError) else failure
            logger.error("%s failed: %s", self._launch.name, message, exc_info=unexpected)
            try:
                self._note(f"Failed: {message}")
            finally:
                self._enter("failed", message)

    async def _run(self, cleanup: ExitStack) -> None:
        self._note(f"Launching {self._launch.source}")
        checkpoint = await self._obtain()
        self._enter("loading")
        # A replica is ended by force, so its temporary files are ours to remove.
        scratch = cleanup.enter_context(
            tempfile.TemporaryDirectory(prefix="vlplat-", ignore_cleanup_errors=True)
        )
        ledger = self._machine.ledger
        environment = _ENVIRONMENT | {"TMPDIR": scratch} | cuda_variables((await ledger.survey()).devices)
        # Shielded, because a cancelled start can leave a process that nobody knows of.
        self._sub_pool = asyncio.create_task(self._pool.append_sub_pool(env=environment))
        address = await asyncio.shield(self._sub_pool)
        process = self._pool.sub_processes[address]
        self._update(address=address, pid=process.pid)
        with suppress(*PEER_GONE):  # its exit status, below, says more
            actor = await xo.create_actor(
                ReplicaActor, self._launch, address=address, uid=self.info.replica_id
            )
            footprint = await actor.examine(checkpoint.folder, self._machine.allow_remote_code)
            if isinstance(footprint, VlplatError):
                raise footprint
            plan = await ledger.reserve(self.info.replica_id, process.pid, footprint, self._launch)
            self._update(plan=plan)
            if error := await actor.load(plan):
                raise error
            self._enter("warming up")
            if isinstance(loaded := await actor.warm_up(), VlplatError):
                raise loaded
            ledger.settle(self.info.replica_id)
            self._update(loaded=loaded)
            self._enter("ready")
            logger.info("%s is ready, in process %d", self._launch.name, process.pid)
        how = system.describe_exit(await process.wait())
        raise launch_error(f"The model's process {how}. `vlplat logs` shows its last words.")

    async def _obtain(self) -> Checkpoint:
        """What can be refused from the config alone is refused before a long download."""
        source, options = self._launch.source, self._launch.options
        if options.backend == REMOTE_CODE and not self._machine.allow_remote_code:
            raise remote_code_forbidden()
        if await needs_download(source):
            # What another model has loaded so far counts twice, so then only the later plan can tell.
            was_loading = self._machine.ledger.is_loading
            refusal = (await self._machine.planner.plan(source, options)).refusal
            if refusal and not was_loading and not self._machine.ledger.is_loading:
                raise launch_error(refusal)
        return await obtain(source, self._on_download, options.trust_remote_code)

    async def _end_process(self) -> None:
        if self._sub_pool is None:
            return
        await asyncio.wait([self._sub_pool])
        if self._sub_pool.exception():  # `_run` reports it
            return
        address = self._sub_pool.result()
        process = self._pool.sub_processes[address]
        if process.returncode is None:
            system.kill_descendants(process.pid)
        try:
            await self._pool.remove_sub_pool(address, force=True)
        except PEER_GONE:  # the process has been killed by then; a sibling could not be told
            logger.warning("Another replica was gone when %s was removed", self._launch.name)

    def _on_download(self, done: int, total: int) -> None:
        share = _DOWNLOAD_SHARE * done / max(total, 1)
        self._update(
            progress=Progress(stage="downloading", progress=share, downloaded_bytes=done, total_bytes=total)
        )

    def _enter(self, stage: Stage, error: str | None = None) -> None:
        status, share = _STAGES[stage]
        progress = self.info.progress.model_copy(update={"stage": stage, "progress": share, "error": error})
        self._update(status=status, progress=progress)

    def _update(self, **fields: object) -> None:
        self.info = self.info.model_copy(update=fields)
        self._on_change()

    def _note(self, line: str) -> None:
        path = settings.model_log(self._launch.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")
