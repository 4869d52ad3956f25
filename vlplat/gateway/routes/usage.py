"""The route that tells what the keys have used."""

from datetime import date
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from vlplat.cluster.usage.counts import UsageFilter
from vlplat.gateway.access import Requires
from vlplat.gateway.monitoring.usage_reporter import UsageReporter
from vlplat.gateway.routing.route_table import RouteTable
from vlplat.protocol.api.usage import UsageList
from vlplat.protocol.errors import VlplatError

Day = Annotated[str, Query(description="A day in UTC, as YYYY-MM-DD. It is included.")]


def usage_routes(usage: UsageReporter, table: RouteTable) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.get("/usage", response_model=UsageList)
    @Requires("chat", allows_owner=True)
    async def read_usage(
        request: Request, since: Day = "", until: Day = "", key: str = "", model: str = ""
    ) -> Response:
        """Requests, tokens and images by day, key and model. A chat key sees only its own."""
        first, last = _day(since, "since"), _day(until, "until")
        if first and last and first > last:
            raise VlplatError(f"since ({first}) is after until ({last}). Swap them.", param="since")
        own_id = None
        if (caller := request.state.caller) and caller.role != "admin":
            own_id = caller.id
            if key not in ("", caller.name):
                message = "A chat key sees only its own usage. Name no key, or use an admin key."
                raise VlplatError(message, 403, "insufficient_role", "key")
        if model and len(names := table.names_for(model)) == 1:
            [model] = names
        rows = await usage.read_json(UsageFilter(first, last, own_id, key or None, model or None))
        return Response(f'{{"object": "list", "data": {rows}}}', media_type="application/json")

    return routes


def _day(text: str, param: str) -> str | None:
    try:
        return date.fromisoformat(text).isoformat() if text else None
    except ValueError:
        raise VlplatError(f"{param} is not a day. Write it as YYYY-MM-DD.", param=param) from None
