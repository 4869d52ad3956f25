"""The calls that update a model and drain a worker."""

import os
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from vlplat.client import errors
from vlplat.client.launching import model_path, model_ref, options_json
from vlplat.client.progress import launch_bar
from vlplat.client.steps import BaseClient, IsAsync, Pause, Steps, call
from vlplat.protocol.api.views import UpdateStarted, WorkerView
from vlplat.protocol.models import ModelInfo, Progress

_POLL_SECONDS = 0.2


class RolloutRoutes(BaseClient[IsAsync]):
    @call
    def update(
        self,
        /,
        name: str,
        model: str | os.PathLike[str] | None = None,
        *,
        replace: bool = False,
        stop_first: bool = False,
        on_progress: Callable[[Progress], None] | None = None,
        **options: Any,
    ) -> Steps[ModelInfo]:
        """Replace a model while it answers. Options left out are kept, unless `replace`; None resets one."""
        yield from self._start_update(name, model, options | {"replace": replace, "stop_first": stop_first})
        return (yield from self._follow(name, "/update", on_progress))

    @call
    def start_update(
        self, /, name: str, model: str | os.PathLike[str] | None = None, **options: Any
    ) -> Steps[UpdateStarted]:
        """As `update`, but returns at once."""
        return self._start_update(name, model, options)

    @call
    def wait_updated(
        self, name: str, *, on_progress: Callable[[Progress], None] | None = None
    ) -> Steps[ModelInfo]:
        """Wait for an update. One that failed raises `LaunchError`, once the old replicas are back."""
        return self._follow(name, "/update", on_progress)

    @call
    def cancel_update(self, name: str) -> Steps[None]:
        """Returns once the old replicas are back."""
        yield from self._send(self._request("DELETE", model_path(name, "/update")))

    @call
    def drain(self, worker: str, *, wait: bool = True) -> Steps[WorkerView]:
        """Move a worker's replicas away, and give it no more. Returns once it is empty."""
        return self._fetch(WorkerView, "POST", _drain_path(worker), wait=wait)

    @call
    def undrain(self, worker: str) -> Steps[None]:
        """Let a drained worker take replicas again."""
        yield from self._send(self._request("DELETE", _drain_path(worker)))

    def _start_update(
        self, name: str, model: str | os.PathLike[str] | None, options: dict[str, Any]
    ) -> Steps[UpdateStarted]:
        body = options_json(options) | {"model": None if model is None else model_ref(model)}
        return self._fetch(UpdateStarted, "POST", model_path(name, "/update"), body, wait_ready=False)

    def _follow(
        self, name: str, route: str, on_progress: Callable[[Progress], None] | None
    ) -> Steps[ModelInfo]:
        """A launch's progress or an update's, until the model is ready."""
        if on_progress is None:
            with launch_bar(name) as show:
                return (yield from self._follow(name, route, show))
        while True:
            progress = yield from self._fetch(Progress, "GET", model_path(name, route))
            if progress.error:
                raise errors.LaunchError(progress.error, 400, "launch_failed")
            on_progress(progress)
            if progress.stage == "ready":
                return (yield from self._fetch(ModelInfo, "GET", model_path(name)))
            yield Pause(_POLL_SECONDS)


def _drain_path(worker: str) -> str:
    if not worker.strip(".") or "/" in worker or not worker.isprintable():
        message = f"No worker can be named {worker!r}. `vlplat workers` lists them."
        raise errors.NotFoundError(message, 404, "worker_not_found")
    return f"/v1/workers/{quote(worker, safe='')}/drain"
