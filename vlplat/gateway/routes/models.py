"""The routes that plan, launch, describe and terminate models. Field names follow Xinference's."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import PlainTextResponse
from pydantic import AliasChoices, Field, GetJsonSchemaHandler

from vlplat.cluster.supervisor.connection import SupervisorConnection
from vlplat.cluster.supervisor.service import Supervisor
from vlplat.gateway.access import Requires
from vlplat.gateway.keys.models import usable_models, usable_name
from vlplat.gateway.openapi import takes
from vlplat.gateway.routes.xinference import XinferenceFields
from vlplat.gateway.routing.router import Router
from vlplat.gateway.validation import Body, read_body
from vlplat.protocol.api.validation import validate
from vlplat.protocol.api.views import Launched, ModelList, ReplicaView
from vlplat.protocol.cluster import ModelEvent
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import LaunchOptions, ModelInfo, Progress, check_name
from vlplat.protocol.placement import Plan, parse_assumed

LogLines = Annotated[int, Query(ge=1, le=10**9)]
ReplicaCount = Annotated[int, Field(ge=1, le=10_000, validation_alias=AliasChoices("replicas", "replica"))]


class LaunchBody(XinferenceFields):
    model_config = Body.model_config | {"extra": "allow"}  # the rest is `LaunchOptions`

    replicas: ReplicaCount = 1

    def launch_options(self) -> LaunchOptions:
        own, translated = self.model_extra or {}, self.options()
        if twice := next((name for name in translated if name in own), None):
            raise VlplatError(f"{twice} is given in Xinference's words too. Leave one out.", param=twice)
        return validate(own | translated, LaunchOptions)

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = super().__get_pydantic_json_schema__(core_schema, handler)
        own = handler.resolve_ref_schema(schema)
        own["properties"] |= LaunchOptions.model_json_schema()["properties"]
        own["additionalProperties"] = False
        return schema


class PlanBody(LaunchBody):
    assume: str | None = None


class ScaleBody(Body):
    replicas: ReplicaCount


def _for_caller(info: ModelInfo, request: Request) -> ModelInfo:
    """Options can hold a worker's paths, and secrets among an engine's arguments."""
    if request.state.caller.role == "admin":
        return info
    update = info.update and info.update.model_copy(update={"options": {}})
    return info.model_copy(update={"options": {}, "update": update})


def model_routes(supervisor: SupervisorConnection, router: Router) -> APIRouter:
    routes, call = APIRouter(prefix="/v1"), supervisor.call

    @routes.post("/plan", openapi_extra=takes(PlanBody))
    @Requires("admin")
    async def plan(request: Request) -> Plan:
        """Where a launch would put a model, and whether it fits. Nothing is launched."""
        body = await read_body(request, PlanBody)
        assumed = [] if body.assume is None else parse_assumed(body.assume)
        if name := body.name():
            check_name(name)
        options = body.launch_options()
        return await call(Supervisor.plan, body.ref(), options, assumed, body.replicas, seconds=None)

    @routes.post("/models", openapi_extra=takes(LaunchBody))
    @Requires("admin")
    async def launch(request: Request, wait_ready: bool = True) -> Launched:
        """Launch a model, and return when it is ready."""
        body = await read_body(request, LaunchBody)
        replicas = body.replicas if "replicas" in body.model_fields_set else None
        ref, asked_name, options = body.ref(), body.name(), body.launch_options()
        name = await call(Supervisor.launch, ref, asked_name, options, replicas, seconds=20)
        if options.aliases:  # which only the table knows
            await router.table.refresh()
        if wait_ready:
            await call(Supervisor.wait_ready, name, seconds=None)
        return {"model_uid": name}

    @routes.get("/models")
    @Requires("chat")
    async def list_models(request: Request) -> ModelList:
        """The launched models."""
        try:
            models = await call(Supervisor.list_models, seconds=3)
        except VlplatError as error:  # clients list models before they chat, and chatting still works
            if error.code != "supervisor_unreachable" or not router.table.is_known:
                raise
            stale = "The supervisor cannot be reached, so this is the last that was heard of it."
            infos = (route.info for route in router.table.routes.values())
            models = [info.model_copy(update={"notices": [*info.notices, stale]}) for info in infos]
        if (usable := await usable_models(router.table, request.state.caller)) is not None:
            models = [info for info in models if info.id in usable]
        return {"object": "list", "data": [_for_caller(info, request) for info in models]}

    @routes.get("/models/{name}")
    @Requires("chat")
    async def describe(name: str, request: Request) -> ModelInfo:
        """One of them."""
        name = await usable_name(router.table, request.state.caller, name)
        return _for_caller(await call(Supervisor.describe, await router.table.resolve(name)), request)

    @routes.patch("/models/{name}", openapi_extra=takes(ScaleBody))
    @Requires("admin")
    async def scale(name: str, request: Request) -> ModelInfo:
        """Change its number of replicas, and return when so many run."""
        body = await read_body(request, ScaleBody)
        return await call(Supervisor.scale, name, body.replicas, seconds=None)

    @routes.delete("/models/{name}")
    @Requires("admin")
    async def terminate(name: str) -> None:
        """Stop it, and return when its name and memory are free."""
        await call(Supervisor.terminate, name, seconds=None)
        await router.table.refresh()

    @routes.get("/models/{name}/progress")
    @Requires("admin")
    async def progress(name: str) -> Progress:
        """How far its launch has come."""
        return await call(Supervisor.progress, name)

    @routes.get("/models/{name}/replicas", response_model=list[ReplicaView])
    @Requires("admin")
    async def replicas(name: str) -> list[dict[str, Any]]:
        """Its replicas. The contents of stats can change between releases."""
        found = await call(Supervisor.replicas, name)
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

    @routes.get("/models/{name}/events")
    @Requires("admin")
    async def events(name: str) -> list[ModelEvent]:
        """What has happened to it."""
        return await call(Supervisor.events, name)

    @routes.get("/models/{name}/logs", response_class=PlainTextResponse)
    @Requires("admin")
    async def logs(name: str, lines: LogLines = 200) -> PlainTextResponse:
        """The end of its log."""
        return PlainTextResponse(await call(Supervisor.read_log, name, lines))

    @routes.get("/models/{owner}/{repository}", include_in_schema=False)  # last, after /logs and its kin
    @Requires("chat")
    async def describe_by_hub_id(owner: str, repository: str, request: Request) -> ModelInfo:
        return await describe(f"{owner}/{repository}", request)

    return routes
