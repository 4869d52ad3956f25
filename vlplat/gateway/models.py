"""The routes that launch, describe and terminate models. Field names follow Xinference's."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import PlainTextResponse
from pydantic import AliasChoices, Field

from vlplat.cluster.joining import SupervisorLink
from vlplat.cluster.router import Router
from vlplat.gateway.validation import Body, read_body
from vlplat.protocol.errors import VlplatError, launch_error
from vlplat.protocol.models import LaunchOptions, ReplicaInfo
from vlplat.protocol.validation import validate

LogLines = Annotated[int, Query(ge=1)]


ReplicaCount = Annotated[int, Field(ge=1, le=10_000, validation_alias=AliasChoices("replicas", "replica"))]


class LaunchBody(Body):
    model_config = Body.model_config | {"extra": "allow"}  # the rest is `LaunchOptions`

    model_name: str
    model_uid: str | None = None
    replicas: ReplicaCount = 1


class ScaleBody(Body):
    replicas: ReplicaCount


def model_routes(supervisor: SupervisorLink, router: Router) -> APIRouter:
    routes, call = APIRouter(prefix="/v1/models"), supervisor.call

    @routes.post("")
    async def launch(request: Request, wait_ready: bool = True) -> dict[str, str]:
        body = await read_body(request, LaunchBody)
        options = validate(body.model_extra, LaunchOptions)
        replicas = body.replicas if "replicas" in body.model_fields_set else None
        name = await call("launch", body.model_name, body.model_uid, options, replicas, seconds=20)
        while wait_ready and (state := await call("progress", name)).stage != "ready":
            if state.error:
                raise launch_error(state.error)
            await asyncio.sleep(0.1)
        return {"model_uid": name}

    @routes.get("")
    async def list_models() -> dict[str, Any]:
        try:
            models = await call("list_models", seconds=3)
        except VlplatError as error:  # clients list models before they chat, and chatting still works
            if error.code != "supervisor_unreachable" or not router.table.is_known:
                raise
            stale = "The supervisor cannot be reached, so this is the last that was heard of it."
            infos = (route.info for route in router.table.routes.values())
            models = [info.model_copy(update={"notices": [*info.notices, stale]}) for info in infos]
        return {"object": "list", "data": models}

    @routes.get("/{name}")
    async def describe(name: str) -> Any:
        return await call("describe", name)

    @routes.patch("/{name}")
    async def scale(name: str, request: Request) -> Any:
        return await call("scale", name, (await read_body(request, ScaleBody)).replicas, seconds=None)

    @routes.delete("/{name}")
    async def terminate(name: str) -> None:
        await call("terminate", name, seconds=None)
        await router.table.refresh()

    @routes.get("/{name}/progress")
    async def progress(name: str) -> Any:
        return await call("progress", name)

    @routes.get("/{name}/replicas")
    async def replicas(name: str) -> list[dict[str, Any]]:
        found: list[tuple[str, ReplicaInfo]] = await call("replicas", name)
        stats = await asyncio.gather(*(router.stats(replica) for _, replica in found))
        return [
            replica.model_dump(include={"replica_id", "status", "pid", "plan"})
            | {
                "worker": worker,
                "device_map": replica.loaded.device_map if replica.loaded else {},
                "stats": own,
            }
            for (worker, replica), own in zip(found, stats, strict=True)
        ]

    @routes.get("/{name}/events")
    async def events(name: str) -> Any:
        return await call("events", name)

    @routes.get("/{name}/logs")
    async def logs(name: str, lines: LogLines = 200) -> PlainTextResponse:
        return PlainTextResponse(await call("read_log", name, lines))

    return routes
