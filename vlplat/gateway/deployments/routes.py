"""The routes that export the deployments and apply a file of them."""

import asyncio
from contextlib import nullcontext
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from pydantic import Field

from vlplat.cluster.supervisor.connection import SupervisorConnection
from vlplat.cluster.supervisor.service import Supervisor
from vlplat.gateway.access import Requires
from vlplat.gateway.deployments.applier import Applier
from vlplat.gateway.deployments.changes import declared
from vlplat.gateway.openapi import takes
from vlplat.gateway.routing.route_table import RouteTable
from vlplat.gateway.validation import Body, read_body
from vlplat.protocol.deployments.result import ApplyResult
from vlplat.protocol.deployments.writing import write_file
from vlplat.protocol.errors import VlplatError


class ApplyBody(Body):
    text: str = Field(description="The YAML file.")
    prune: bool = False
    dry_run: bool = False
    stop_first: bool = False
    local: dict[str, dict[str, Any]] = Field(
        {}, description="By model and key, values in place of the file's: whole paths, and files' contents."
    )


def deployment_routes(supervisor: SupervisorConnection, table: RouteTable) -> APIRouter:
    routes, applying = APIRouter(prefix="/v1"), asyncio.Lock()

    @routes.get("/export", response_class=PlainTextResponse)
    @Requires("admin")
    async def export() -> PlainTextResponse:
        """The launched models, as the YAML file that /v1/apply takes."""
        infos = await supervisor.call(Supervisor.list_models)
        models = [declared(info) for info in infos if info.status != "TERMINATING"]
        return PlainTextResponse(await asyncio.to_thread(write_file, models))

    @routes.post("/apply", openapi_extra=takes(ApplyBody))
    @Requires("admin")
    async def apply(request: Request) -> ApplyResult:
        """Launch, scale, update and terminate models until they are as a YAML file says."""
        body = await read_body(request, ApplyBody)
        if applying.locked() and not body.dry_run:
            message = "Another file is being applied. Try again once `vlplat list` shows that it is done."
            raise VlplatError(message, 409, "apply_in_progress")
        async with nullcontext() if body.dry_run else applying:
            result = await Applier(supervisor, body.stop_first).apply(
                body.text, body.local, body.prune, body.dry_run
            )
        await table.refresh()
        return result

    return routes
