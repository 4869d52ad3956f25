"""The routes that update a model and drain a worker."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import AliasChoices, Field, GetJsonSchemaHandler, model_validator

from vlplat.cluster.supervisor.connection import SupervisorConnection
from vlplat.cluster.supervisor.service import Supervisor
from vlplat.gateway.access import Requires
from vlplat.gateway.openapi import takes
from vlplat.gateway.routing.route_table import RouteTable
from vlplat.gateway.validation import Body, read_body
from vlplat.protocol.api.views import UpdateStarted, WorkerView
from vlplat.protocol.cluster import UpdateRequest
from vlplat.protocol.launch import OPTIONS
from vlplat.protocol.models import LaunchOptions, Progress


class UpdateBody(Body):
    model_config = Body.model_config | {
        "extra": "allow"
    }  # the rest is `LaunchOptions`, each of them nullable

    model: str | None = Field(
        None, min_length=1, max_length=4096, validation_alias=AliasChoices("model", "model_name")
    )
    replicas: int | None = Field(None, ge=1, le=10_000)
    replace: bool = False
    stop_first: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_no_op_fields(cls, data: Any) -> Any:
        """Here an option's null is not its absence."""
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None or name in OPTIONS}

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = super().__get_pydantic_json_schema__(core_schema, handler)
        own = handler.resolve_ref_schema(schema)
        for name, option in LaunchOptions.model_json_schema()["properties"].items():
            kind = {key: value for key, value in option.items() if key not in ("default", "description")}
            own["properties"][name] = {
                "anyOf": [kind, {"type": "null"}],
                "description": option["description"],
            }
        own["additionalProperties"] = False
        return schema


def rollout_routes(supervisor: SupervisorConnection, table: RouteTable) -> APIRouter:
    routes, call = APIRouter(prefix="/v1"), supervisor.call

    @routes.post("/models/{name}/update", openapi_extra=takes(UpdateBody))
    @Requires("admin")
    async def update(name: str, request: Request, wait_ready: bool = True) -> UpdateStarted:
        """Replace its replicas while it answers, and return when the old ones have gone."""
        body = await read_body(request, UpdateBody)
        asked = UpdateRequest(
            body.model, body.model_extra or {}, body.replace, body.replicas, body.stop_first
        )
        started = await call(Supervisor.update, name, asked, seconds=20)
        if wait_ready:
            await call(Supervisor.wait_updated, name, seconds=None)
            await table.refresh()
        return started

    @routes.get("/models/{name}/update")
    @Requires("admin")
    async def update_progress(name: str) -> Progress:
        """How far its update has come, or how the last one ended."""
        return await call(Supervisor.update_progress, name)

    @routes.delete("/models/{name}/update")
    @Requires("admin")
    async def cancel_update(name: str) -> None:
        """Cancel its update, and return when the old replicas are back."""
        await call(Supervisor.cancel_update, name, seconds=None)

    @routes.post("/workers/{name}/drain")
    @Requires("admin")
    async def drain(name: str, wait: bool = True) -> WorkerView:
        """Move a worker's replicas away and give it no more. Return when it is empty."""
        return await call(Supervisor.drain, name, wait, seconds=None)

    @routes.delete("/workers/{name}/drain")
    @Requires("admin")
    async def undrain(name: str) -> None:
        """Let it take replicas again."""
        await call(Supervisor.undrain, name)

    return routes
