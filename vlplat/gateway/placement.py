"""The routes that show devices, and plan a launch without making it."""

from typing import Any

from fastapi import APIRouter, Request

from vlplat.cluster.joining import SupervisorLink
from vlplat.gateway.models import LaunchBody
from vlplat.gateway.validation import read_body
from vlplat.protocol.models import LaunchOptions
from vlplat.protocol.placement import Device, Plan, parse_assumed
from vlplat.protocol.validation import validate


class PlanBody(LaunchBody):
    assume: str | None = None


def placement_routes(supervisor: SupervisorLink) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.post("/plan")
    async def plan(request: Request) -> Plan:
        body = await read_body(request, PlanBody)
        assumed = [] if body.assume is None else parse_assumed(body.assume)
        options = validate(body.model_extra, LaunchOptions)
        made: Plan = await supervisor.call("plan", body.model_name, options, assumed, seconds=None)
        return made

    @routes.get("/devices")
    async def devices() -> list[dict[str, Any]]:
        found: dict[str, list[Device]] = await supervisor.call("devices")
        return [{"worker": worker} | device.model_dump() for worker in found for device in found[worker]]

    return routes
