"""The routes that launch, describe and terminate models. Field names follow Xinference's."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import PlainTextResponse

from vlplat.cluster.router import Router
from vlplat.gateway.validation import Body, read_body
from vlplat.protocol.errors import launch_error
from vlplat.protocol.models import LaunchOptions, ModelInfo, Progress, ReplicaInfo
from vlplat.protocol.validation import validate

LogLines = Annotated[int, Query(ge=1)]


class LaunchBody(Body):
    model_config = Body.model_config | {"extra": "allow"}  # the rest is `LaunchOptions`

    model_name: str
    model_uid: str | None = None


def model_routes(supervisor: Any, router: Router) -> APIRouter:
    routes = APIRouter(prefix="/v1/models")

    @routes.post("")
    async def launch(request: Request, wait_ready: bool = True) -> dict[str, str]:
        body = await read_body(request, LaunchBody)
        options = validate(body.model_extra, LaunchOptions)
        name = await supervisor.launch(body.model_name, body.model_uid, options)
        while wait_ready and (state := await supervisor.progress(name)).stage != "ready":
            if state.error:
                raise launch_error(state.error)
            await asyncio.sleep(0.1)
        return {"model_uid": name}

    @routes.get("")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": await supervisor.list_models()}

    @routes.get("/{name}")
    async def describe(name: str) -> ModelInfo:
        info: ModelInfo = await supervisor.describe(name)
        return info

    @routes.delete("/{name}")
    async def terminate(name: str) -> None:
        await supervisor.terminate(name)

    @routes.get("/{name}/progress")
    async def progress(name: str) -> Progress:
        state: Progress = await supervisor.progress(name)
        return state

    @routes.get("/{name}/replicas")
    async def replicas(name: str) -> list[dict[str, Any]]:
        found: list[ReplicaInfo] = await supervisor.replicas(name)
        return [
            replica.model_dump(include={"replica_id", "status", "pid"})
            | {"device_map": replica.loaded.device_map if replica.loaded else {}}
            | {"plan": replica.plan}
            | {"stats": await router.stats(replica)}
            for replica in found
        ]

    @routes.get("/{name}/logs")
    async def logs(name: str, lines: LogLines = 200) -> PlainTextResponse:
        return PlainTextResponse(await supervisor.read_log(name, lines))

    return routes
