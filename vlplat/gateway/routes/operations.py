"""The routes about the cluster itself: its health, what it has, joining it and shutting it down."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from typing_extensions import TypedDict

from vlplat.cluster.rpc.joining import JOIN_PATH, PROTOCOL
from vlplat.cluster.supervisor.connection import SupervisorConnection
from vlplat.cluster.supervisor.service import Supervisor
from vlplat.gateway.access import Requires
from vlplat.gateway.keys.models import usable_models
from vlplat.gateway.monitoring.metrics import Metrics
from vlplat.gateway.routing.router import Router
from vlplat.protocol.api.downloads import DeletedDownload, Downloads
from vlplat.protocol.api.views import Catalogue, Crash, Health, Stopping, WorkerDevice, WorkerView
from vlplat.protocol.errors import VlplatError


@dataclass(frozen=True)
class RpcEndpoint:
    """Where this process's supervisor listens. With no host, at the one that its URL names."""

    token: str
    host: str | None
    port: int


class Readiness(TypedDict):
    status: str


def operation_routes(
    supervisor: SupervisorConnection,
    router: Router,
    metrics: Metrics,
    rpc_endpoint: RpcEndpoint | None,
    stop: Callable[[], None],
) -> APIRouter:
    routes, release = APIRouter(), version("vlplat")

    @routes.get("/health")
    @Requires(None)
    async def health() -> Health:
        """Whether the gateway answers."""
        return Health(status="ok", service="vlplat", version=release)

    @routes.get("/ready")
    @Requires(None)
    async def ready(model: str | None = None) -> Readiness:
        """Whether some model, or the one that is named, would answer."""
        known = router.table.routes
        asked = [route for name, route in known.items() if model in (None, name)]
        if not any(route.replicas or route.info.status == "IDLE" for route in asked):
            raise VlplatError("No model is ready to answer.", 503, "model_not_ready")
        return {"status": "ready"}

    @routes.get("/metrics", response_class=PlainTextResponse)
    @Requires("chat")
    async def show_metrics(request: Request) -> Response:
        """For Prometheus."""
        usable = await usable_models(router.table, request.state.caller)
        return Response(await metrics.render(usable), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/v1/workers", response_model=list[WorkerView])
    @Requires("admin")
    async def workers() -> Any:
        """The workers that have joined."""
        return await supervisor.call(Supervisor.workers)

    @routes.get("/v1/devices", response_model=list[WorkerDevice])
    @Requires("admin")
    async def devices() -> list[dict[str, Any]]:
        """Every worker's devices."""
        found = await supervisor.call(Supervisor.devices)
        return [{"worker": worker} | device.model_dump() for worker in found for device in found[worker]]

    @routes.get("/v1/catalogue")
    @Requires("admin")
    async def catalogue() -> Catalogue:
        """The models that have short names, and the backends that the workers have."""
        return await supervisor.call(Supervisor.catalogue)

    @routes.get("/v1/downloads")
    @Requires("admin")
    async def downloads() -> Downloads:
        """What the workers have downloaded, the disk that each takes, and what uses it."""
        return await supervisor.call(Supervisor.downloads, seconds=30)

    @routes.delete("/v1/downloads")
    @Requires("admin")
    async def delete_download(model: Annotated[str, Query(max_length=4096)]) -> DeletedDownload:
        """Delete a download on every worker, unless it is in use."""
        return await supervisor.call(Supervisor.delete_download, model, seconds=None)

    @routes.get("/v1/crashes")
    @Requires("admin")
    async def crashes() -> list[Crash]:
        """The last 50 replicas that died or were lost, newest first. They outlive their models."""
        return await supervisor.call(Supervisor.crashes)

    @routes.get(JOIN_PATH, include_in_schema=False)
    @Requires(None)  # the port that it names checks the cluster's token
    async def join() -> dict[str, Any]:
        if rpc_endpoint is None:
            raise VlplatError("This is a gateway. Join the supervisor's URL.", 404, "unknown_route")
        return {
            "protocol": PROTOCOL,
            "version": f"{release} (protocol {PROTOCOL})",  # two builds of one version may differ in it
            "host": rpc_endpoint.host,
            "port": rpc_endpoint.port,
        }

    @routes.delete("/v1/clusters")
    @Requires("admin")
    async def shutdown(keep: bool = False) -> Stopping:
        """Terminate every model, unless they are kept, and stop the server."""
        models = [] if keep else await supervisor.call(Supervisor.list_models)
        endings = (supervisor.call(Supervisor.terminate, model.id, seconds=None) for model in models)
        for failure in await asyncio.gather(*endings, return_exceptions=True):
            if isinstance(failure, BaseException) and getattr(failure, "status", None) != 404:
                raise failure
        stop()
        return {"result": True, "pid": os.getpid()}

    return routes
