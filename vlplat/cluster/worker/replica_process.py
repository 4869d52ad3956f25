"""One replica's lifecycle on a worker: download, start, plan, load, warm up, watch, drain, clean up."""

import asyncio
import logging
import shutil
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from vlplat import logs, system
from vlplat.cluster.replica.notices import ANSWERED, CANNOT_LISTEN, LISTENING
from vlplat.cluster.replica.service import Replica
from vlplat.cluster.rpc.actors import LOOPBACK_OF, Peer, PeerGoneError
from vlplat.cluster.rpc.transport import member_variables
from vlplat.cluster.waiting import AwakeClock
from vlplat.cluster.worker.claims import Claim, HeldClaim
from vlplat.cluster.worker.context import WorkerContext
from vlplat.cluster.worker.devices import cuda_variables
from vlplat.cluster.worker.file_stamps import FileStamps
from vlplat.cluster.worker.planning import LIBRARY_VARIABLES
from vlplat.cluster.worker.replacement import find_room
from vlplat.cluster.worker.watchdog import Watchdog
from vlplat.cluster.worker.watched_process import WatchedProcess
from vlplat.models.hub.gather import gather
from vlplat.models.hub.obtain import find_local, find_newest, obtain_parts, obtain_preview
from vlplat.models.hub.repository import HubRef, Snapshot
from vlplat.models.parts import Parts
from vlplat.placement.footprint import Footprint
from vlplat.protocol import settings
from vlplat.protocol.cluster import LAGGING_PID, LAGGING_RANK, LOADED_PERCENT, ReplicaStats
from vlplat.protocol.errors import VlplatError, as_error, launch_error
from vlplat.protocol.models import Exit, ExitCause, Launch, Progress, Replacing, ReplicaInfo, Stage, Status
from vlplat.protocol.placement import HOST
from vlplat.protocol.sizes import format_size

logger = logging.getLogger(__name__)

_ENVIRONMENT = LIBRARY_VARIABLES | {
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_POLL_SECONDS = 1.0
_DOWNLOAD_SHARE, _LOADED_SHARE = 0.8, 0.95
_STAGES: dict[Stage, tuple[Status, float]] = {
    "loading": ("LOADING", _DOWNLOAD_SHARE),
    "warming up": ("LOADING", _LOADED_SHARE),
    "ready": ("READY", 1.0),
}

ExitReason = tuple[ExitCause, str]


class ReplicaProcess:
    """Its `info` has an `exit` only once the process has gone, and its memory is free."""

    def __init__(
        self,
        context: WorkerContext,
        replica_id: str,
        launch: Launch,
        commit: str | None,
        part_commits: Mapping[str, str],
        on_change: Callable[[], None],
        replacing: Replacing | None = None,
    ) -> None:
        self.info = ReplicaInfo(replica_id=replica_id, model_uid=launch.name, launch_id=launch.id)
        self.stats: ReplicaStats = {}
        self.stamps: FileStamps | None = None
        self._id, self._context, self._launch, self._on_change = replica_id, context, launch, on_change
        self._ref = HubRef(launch.source, launch.options.revision, commit)
        self._part_commits, self._claim = part_commits, HeldClaim()
        self._replacing, self._notices = replacing, list[str]()
        self._grace: float | None = None
        self._hurried = asyncio.Event()
        self._scratch = context.scratch / replica_id  # it is ended by force, so its files are ours to remove
        self._spawning: asyncio.Task[WatchedProcess] | None = None
        self._peer: Peer[Replica] | None = None
        self._listening, self._why_not_listening, self._awaits_memory = asyncio.Event(), "", False
        self._stop_request: asyncio.Future[ExitReason] = asyncio.get_running_loop().create_future()
        self._lifecycle = asyncio.create_task(self._run_to_exit())

    def stop(
        self,
        cause: ExitCause = "stopped",
        message: str = "The replica was stopped.",
        grace: float | None = None,
    ) -> None:
        """It finishes the requests that it has, within `grace`. Without that, the drain timeout applies."""
        if not self._stop_request.done() and not self.info.exit:
            self._grace = grace
            self._stop_request.set_result((cause, message))
            self._context.reservations.expect_release(self._id)
            self._update(status="TERMINATING", has_grace=bool(grace))
        elif self.info.has_grace and not grace:
            self._hurried.set()
            self._update(has_grace=False)

    async def ended(self) -> None:
        await asyncio.shield(self._lifecycle)

    async def _run_to_exit(self) -> None:
        tasks = [asyncio.create_task(self._run()), asyncio.create_task(self._drain())]
        [first, *_], _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if (failure := first.exception()) and not isinstance(failure, VlplatError):
            logger.error("The launch of %s failed", self._launch.name, exc_info=failure)
        cause: ExitCause
        cause, message = ("refused", as_error(failure, "The launch").message) if failure else first.result()
        ending = Exit(cause=cause, message=message)
        try:
            with suppress(OSError):  # `_run` has reported that it could not start
                if self._spawning:
                    ending = await (await self._spawning).end(cause, message)
            await asyncio.to_thread(shutil.rmtree, self._scratch, ignore_errors=True)
        finally:
            self._claim.release()
            self._context.reservations.release(self._id)
            self._context.cores.note(self._id, is_busy=False)
            if ending.cause != "stopped":
                logger.error("Replica %s of %s failed: %s", self._id, self._launch.name, ending.message)
            self._note(ending.message if ending.cause == "stopped" else f"Failed: {ending.message}")
            self.info = self.info.model_copy(update={"status": "ERROR", "exit": ending})
            self._on_change()

    async def _run(self) -> ExitReason:
        self._note(f"Launching {self._launch.source}")
        parts = await self._obtain()
        self.stamps = await asyncio.to_thread(FileStamps, parts)
        self._update(digest=await asyncio.to_thread(self.stamps.digest))
        self._enter("loading")
        self._scratch.mkdir(parents=True)
        devices = (await self._context.reservations.survey()).devices
        own = {"TMPDIR": str(self._scratch)} | cuda_variables(devices)
        environment = system.python_environment() | _ENVIRONMENT | own | member_variables()
        ports = [str(self._context.ports)] if self._context.ports else []
        command = system.python_module(Replica.__module__, self._context.host, self._id, *ports)
        process = WatchedProcess(self._on_notice, self._on_output)
        # Shielded, because a cancelled start can leave a process that nobody knows of.
        self._spawning = asyncio.create_task(process.start(command, environment))
        await asyncio.shield(self._spawning)
        self._update(pid=process.pid)
        loading = asyncio.create_task(self._load(parts, process))
        tasks = [asyncio.create_task(self._watch(process)), asyncio.create_task(process.exited.wait())]
        try:
            await asyncio.wait([loading, *tasks], return_when=asyncio.FIRST_COMPLETED)
            if loading.done():
                loading.result()
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            is_stalled = tasks[0].done() or process.was_asked_for_stacks  # the dump may have ended it
            return await tasks[0] if is_stalled else ("crash", "")  # type: ignore[return-value]
        finally:
            for task in (loading, *tasks):
                task.cancel()

    async def _obtain(self) -> Parts:
        """What a preview can refuse is refused before a long download."""
        options, previews = self._launch.options, list[Snapshot]()
        planner = self._context.planner_for(self._launch)
        planner.check_allowed(options)

        async def look(ref: HubRef) -> Snapshot:
            local = await asyncio.to_thread(find_local, ref, options.trust_remote_code)
            found = local
            if self._replacing:
                # What a base's own revision was at the last launch is not known.
                is_comparable = ref.source == self._launch.source or not ref.revision
                running = self._launch.running_commits.get(ref.source) if is_comparable else None
                found = await find_newest(ref, local, running, self._notices.append)
            if local and found is local:
                return local
            previews.append(found or await obtain_preview(ref))
            return previews[-1]

        await self._claim.publish(Claim.of(self._launch, self._ref.commit, dict(self._part_commits)))
        seen = await gather(self._ref, options, look, self._part_commits)
        await self._claim.publish(Claim.of(self._launch, seen.named.commit, seen.commits))
        self._update(commit=seen.named.commit, part_commits=seen.commits)
        if previews:
            # What another model has loaded so far counts twice, so then only the later plan can tell.
            was_loading = self._context.reservations.is_loading
            old = self._context.reservations.predecessors(self._launch)
            room = await find_room(
                lambda ids: planner.plan_parts(seen, options, without=ids), old, self._replacing
            )
            refusal = room.refusal
            if refusal and not was_loading and not self._context.reservations.is_loading:
                raise launch_error(refusal)
        ref = replace(self._ref, commit=seen.named.commit, is_newest=bool(self._replacing))
        return (await obtain_parts(ref, options, self._on_download, seen.commits)).parts

    async def _load(self, parts: Parts, process: WatchedProcess) -> None:
        await self._listening.wait()
        if not self._peer:
            raise launch_error(self._why_not_listening)
        context, call = self._context, self._peer.call
        try:
            footprint = await call(
                Replica.examine, self._launch, parts, context.allows_code(self._launch), seconds=None
            )
            self._awaits_memory = True
            await self._make_room(footprint, process.pid)
            plan = await context.reservations.reserve(self._id, process.pid, footprint, self._launch)
            self._update(plan=plan)
            process.has_ranks = bool(plan.ranks)
            self._awaits_memory = False
            await call(Replica.load, plan, seconds=None)
            self._enter("warming up")
            loaded = await call(Replica.warm_up, seconds=None)
            loaded.notices = [*loaded.notices, *self._notices]
            if self.stamps and await asyncio.to_thread(self.stamps.digest) != self.info.digest:
                raise launch_error("Its files changed while it loaded them. Try again once they are written.")
            self._update(loaded=loaded)
        except PeerGoneError:
            await asyncio.wait_for(process.exited.wait(), 30)  # how it ended says more
            return
        context.reservations.settle(self._id)
        self._enter("ready")
        logger.info("Replica %s of %s is ready, in process %d", self._id, self._launch.name, process.pid)

    async def _make_room(self, footprint: Footprint, pid: int) -> None:
        """An old replica is stopped only now, when all that is left is to load."""
        reservations, options = self._context.reservations, self._launch.options
        while self._replacing and (old := reservations.predecessors(self._launch)):
            is_unsure, own_bytes = reservations.is_loading, system.resident_bytes(pid)
            plan_without = partial(reservations.plan, footprint, options, own_bytes, 1)
            room = await find_room(plan_without, old, self._replacing)
            if not room.refusal:
                self._notices += room.notices
                self._update(replaces=room.replaces)
                await reservations.wait_for_release(room.replaces)
                return
            if not (is_unsure or reservations.is_loading):
                raise launch_error(room.refusal)
            await reservations.wait_for_change()

    async def _watch(self, process: WatchedProcess) -> ExitReason:
        stall_seconds = self._context.stall_seconds
        watchdog = Watchdog(stall_seconds, AwakeClock())
        unanswered = beats = 0
        async for stats in self._poll(process):
            unanswered = 0 if stats else unanswered + 1
            if self.info.loaded and (plan := self.info.plan):
                stuck = watchdog.is_stuck(stats)
                resident = await asyncio.to_thread(system.resident_bytes, process.pid)
                planned = sum(use.used_bytes for use in plan.devices if use.name in (HOST, "mps"))
                self.stats = (stats or self.stats) | {"resident_bytes": resident, "planned_bytes": planned}
                uses_cuda = any(use.name.startswith("cuda") for use in plan.devices)
                if watchdog.has_outgrown(resident, planned, uses_cuda):
                    message = f"It grew to {format_size(resident)}, past its plan of {format_size(planned)}."
                    self.stop("memory", message)
                timeout = self._launch.options.idle_timeout
                if stats and timeout and (stats["idle_ms"] >= 1000 * timeout) != self.info.idle:
                    self._update(idle=not self.info.idle)
            else:
                work = await asyncio.to_thread(system.work_done, process.pid)
                before, beats = beats, stats["progress"] if stats else beats
                is_waiting = self._awaits_memory or beats != before
                stuck = watchdog.is_stuck_loading(stats is not None, work, is_waiting)
                self._on_loading((stats or {}).get(LOADED_PERCENT, 0) / 100)
            if stuck:
                break
        lagging = self.stats if unanswered < 2 else {}  # or it is rank 0 itself, which reports on the others
        await process.dump_stacks(lagging.get(LAGGING_PID))
        if process.has_ranks and self.info.loaded:
            rank = lagging.get(LAGGING_RANK, 0)
            return "hang", f"Rank {rank} made no progress for {stall_seconds:g} s, so all ranks were killed."
        return "hang", f"The model's process made no progress for {stall_seconds:g} s, and was killed."

    async def _poll(self, process: WatchedProcess) -> AsyncIterator[ReplicaStats | None]:
        """Its stats each second, or None. An answer that comes late still counts."""
        asking: asyncio.Task[ReplicaStats] | None = None
        try:
            while True:
                process.note_alive()
                if self._peer and not asking:
                    asking = asyncio.create_task(self._fetch_stats(self._peer))
                await asyncio.sleep(_POLL_SECONDS)
                stats = None
                if asking and asking.done():
                    with suppress(PeerGoneError):  # the watchdog is told
                        stats = asking.result()
                    asking = None
                yield stats
        finally:
            if asking and not asking.cancel():
                asking.exception()  # it is ending anyway

    async def _fetch_stats(self, peer: Peer[Replica]) -> ReplicaStats:
        stats = await peer.call(Replica.stats, self._context.cores.share(self._id), seconds=None)
        is_on_cpu = bool(self.info.plan and HOST in self.info.plan.device_map.values())
        self._context.cores.note(self._id, is_on_cpu and bool(stats["busy"]))
        return stats

    async def _drain(self) -> ExitReason:
        cause, message = await asyncio.shield(self._stop_request)
        if self._peer and self.info.loaded:
            seconds = self._context.drain_seconds
            try:
                if self._grace:
                    await self._drain_slowly(self._peer, self._grace)
                await self._peer.call(Replica.drain, seconds, seconds=seconds + 2)
            except PeerGoneError as error:
                message += f" Its requests had not all finished ({error})."
        return cause, message

    async def _drain_slowly(self, peer: Peer[Replica], seconds: float) -> None:
        draining = asyncio.create_task(peer.call(Replica.drain, seconds, True, seconds=seconds + 2))
        hurried = asyncio.create_task(self._hurried.wait())
        try:
            await asyncio.wait([draining, hurried], return_when=asyncio.FIRST_COMPLETED)
            if draining.done():
                draining.result()
        finally:
            draining.cancel()
            hurried.cancel()

    def _on_notice(self, line: str) -> None:
        word, _, rest = line.partition(" ")
        if word == LISTENING:
            host = self._context.host
            self._peer = Peer(f"{LOOPBACK_OF.get(host, host)}:{rest}", self._id)
            self._update(address=f"{self._context.advertised}:{rest}")
            self._listening.set()
        elif word == CANNOT_LISTEN:
            self._why_not_listening = rest
            self._listening.set()
        elif word == ANSWERED:
            self._update(answered=True)

    def _on_download(self, done: int, total: int) -> None:
        share = _DOWNLOAD_SHARE * done / max(total, 1)
        progress = Progress(stage="downloading", progress=share, downloaded_bytes=done, total_bytes=total)
        self._update(progress=progress)

    def _on_loading(self, done: float) -> None:
        share = _DOWNLOAD_SHARE + done * (_LOADED_SHARE - _DOWNLOAD_SHARE)
        if self.info.progress.stage == "loading" and share > self.info.progress.progress:
            self._update(progress=self.info.progress.model_copy(update={"progress": share}))

    def _enter(self, stage: Stage) -> None:
        status, share = _STAGES[stage]
        progress = self.info.progress.model_copy(update={"stage": stage, "progress": share})
        self._update(status="TERMINATING" if self._stop_request.done() else status, progress=progress)

    def _update(self, **fields: object) -> None:
        self.info = self.info.model_copy(update=fields)
        self._on_change()

    def _on_output(self, lines: list[str]) -> None:
        self._log(lines)
        if (own := self._context.own_launch) and own.name == self._launch.name:
            logs.terminal.info("\n".join(f"[{self._id[:6]}] {line}" for line in lines))

    def _note(self, line: str) -> None:
        self._log([f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}"])

    def _log(self, lines: list[str]) -> None:
        """A model's replicas share one log."""
        text = "".join(f"[{self._id[:6]}] {line}\n" for line in lines)
        try:
            logs.append_to_log(settings.model_log(self._launch.name), text)
        except OSError as error:  # a full disk must not stop a model
            logger.error("Cannot write the log of %s: %s", self._launch.name, error)
