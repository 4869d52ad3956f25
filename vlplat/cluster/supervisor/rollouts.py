"""What users ask of updates and drains: each is checked, saved, and then waited for."""

from collections.abc import Callable
from dataclasses import replace

from vlplat.cluster.supervisor import conflicts
from vlplat.cluster.supervisor.deployment import Deployment, PendingUpdate
from vlplat.cluster.supervisor.reconciler import Reconciler
from vlplat.cluster.supervisor.rollout.updates import update_progress
from vlplat.cluster.supervisor.store import Store
from vlplat.cluster.supervisor.writer import StoreWriter
from vlplat.cluster.waiting import Notifier
from vlplat.models.registry import load_registry
from vlplat.protocol.api.validation import validate
from vlplat.protocol.api.views import UpdateStarted, WorkerView
from vlplat.protocol.cluster import UpdateRequest
from vlplat.protocol.errors import VlplatError, launch_error
from vlplat.protocol.launch import OF_A_CHECKPOINT, OPTIONS
from vlplat.protocol.models import Launch, LaunchOptions, Progress

_CANCELLED = "It was cancelled."


class Rollouts:
    def __init__(
        self,
        reconciler: Reconciler,
        store: Store,
        writer: StoreWriter,
        reconciled: Notifier,
        on_change: Callable[[], None],
    ) -> None:
        self._reconciler, self._store, self._writer = reconciler, store, writer
        self._reconciled, self._on_change = reconciled, on_change

    async def update(self, name: str, request: UpdateRequest) -> UpdateStarted:
        source = request.ref and load_registry().resolve(request.ref).location
        async with self._writer.locked():
            model = self._reconciler.find(name)
            launch, dropped = updated_launch(model.launch, source, request)
            commits = {own: commit for own, commit in model.part_commits.items() if own != launch.source}
            if model.commit and launch.options.revision == model.launch.options.revision:
                commits[model.launch.source] = model.commit
            launch = replace(launch, running_commits=commits)
            target = Deployment(launch, model.created, request.replicas or model.wanted)
            if update := self._reconciler.check_update(model, PendingUpdate(target, request.stop_first)):
                await self._writer.save(name, replace(model, update=update, update_error=None))
                self._reconciler.updater.begin(model, update)
        self._on_change()
        return UpdateStarted(model_uid=name, dropped=dropped)

    def progress(self, name: str) -> Progress:
        if (model := self._reconciler.find(name)).terminating:
            raise conflicts.terminated(name, "it was updated")
        # Until every worker has reported, old replicas may be draining unseen.
        return update_progress(model) if self._reconciler.is_settled(model) else Progress()

    async def wait_updated(self, name: str) -> None:
        if error := (await self._outcome(self._reconciler.find(name))).error:
            raise launch_error(error)

    async def cancel_update(self, name: str) -> None:
        async with self._writer.locked():
            model = self._reconciler.find(name)
            if (update := model.update) and not update.failure:
                await self._writer.save(name, replace(model, update=replace(update, failure=_CANCELLED)))
            if not model.update:  # it may have ended during the write
                raise VlplatError(
                    f"{name} is not being updated, so there is nothing to cancel.", 409, "no_update"
                )
            if not model.update.failure:
                self._reconciler.updater.revert(model, _CANCELLED)
        self._on_change()
        if (error := (await self._outcome(model)).error) and model.update:
            raise launch_error(error)

    def workers(self) -> list[WorkerView]:
        return [self._view(name) for name in self._reconciler.workers]

    async def drain(self, name: str, wait: bool) -> WorkerView:
        placer = self._reconciler.placer
        async with self._writer.locked():
            if (count := len(self._view(name).models)) and not placer.open_workers([name]):
                raise VlplatError(
                    f"{name} is not drained: no other worker takes replicas, and it runs {count}. Start "
                    "another with `vlplat worker --join URL`, or terminate its models.",
                    409,
                    "drain_failed",
                )
            await self._set_drained(name, True)

        def is_over() -> bool:
            view = self._view(name)
            return bool(view.drain_error or not view.models or not view.drained)

        if not wait:
            return self._view(name)
        await self._reconciled.until(is_over)
        if (view := self._view(name)).drain_error:
            raise VlplatError(view.drain_error, 409, "drain_failed")
        if not view.drained:
            raise VlplatError(f"The drain of {name} was undone before it was empty.", 409, "drain_failed")
        return view

    async def undrain(self, name: str) -> None:
        async with self._writer.locked():
            if name not in self._reconciler.placer.drained:  # a drained one may be away
                self._view(name)
            await self._set_drained(name, False)

    async def _set_drained(self, name: str, is_drained: bool) -> None:
        await self._writer.write(lambda: self._store.set_drained(name, is_drained))
        self._reconciler.mover.set_drained(name, is_drained)
        self._on_change()

    async def _outcome(self, model: Deployment) -> Progress:
        await self._reconciled.until(
            lambda: model.terminating or self.progress(model.launch.name).stage in ("ready", "failed")
        )
        if model.terminating:
            raise conflicts.terminated(model.launch.name, "it was updated")
        return update_progress(model)

    def _view(self, name: str) -> WorkerView:
        if (worker := self._reconciler.workers.get(name)) is None:
            message = f"No worker named {name[:200]!r} is in the cluster. `vlplat workers` lists them."
            raise VlplatError(message, 404, "worker_not_found")
        models = sorted(model.launch.name for model in worker.replicas.values())
        view = WorkerView(name=name, address=worker.address, models=models)
        view.drained = name in self._reconciler.placer.drained
        if view.drained and (obstacle := self._reconciler.mover.obstacle(name)):
            view.drain_error = (
                f"{name} takes no new replicas, but is not empty. {obstacle}\nAdd a worker or make room, and "
                "drain it again; or give --undo."
            )
        return view


def updated_launch(running: Launch, source: str | None, request: UpdateRequest) -> tuple[Launch, list[str]]:
    """With the options that were the old checkpoint's, and are not kept."""
    kept = {} if request.replace else running.options.given()
    is_other = source not in (None, running.source)
    dropped = [name for name in OF_A_CHECKPOINT if is_other and name in kept and name not in request.options]
    merged = {name: value for name, value in kept.items() if name not in dropped} | request.options
    given = {name: value for name, value in merged.items() if value is not None or name not in OPTIONS}
    return running.updated(source or running.source, validate(given, LaunchOptions)), dropped
