"""The routes about API keys."""

from fastapi import APIRouter, Request

from vlplat.cluster.supervisor.connection import SupervisorConnection
from vlplat.cluster.supervisor.service import Supervisor
from vlplat.gateway.access import Access, Requires
from vlplat.gateway.openapi import takes
from vlplat.gateway.routing.route_table import RouteTable
from vlplat.gateway.validation import Body, read_body
from vlplat.protocol.api.views import AuthProbe
from vlplat.protocol.keys import KeyInfo, KeyLimits, KeyRole, NewKey


class KeyBody(Body, KeyLimits):
    name: str
    role: KeyRole = "chat"


def key_routes(supervisor: SupervisorConnection, table: RouteTable, access: Access) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.get("/cluster/auth")
    @Requires(None)
    async def probe() -> AuthProbe:
        """Whether the server needs a key."""
        return {"auth": access.needs_key}

    @routes.get("/keys")
    @Requires("admin", allows_owner=True)
    async def list_keys() -> list[KeyInfo]:
        """The keys that exist, without their secrets."""
        return await supervisor.call(Supervisor.keys)

    @routes.post("/keys", openapi_extra=takes(KeyBody))
    @Requires("admin", allows_owner=True)
    async def create_key(request: Request) -> NewKey:
        """Make a key. This reply is the only place where it is ever shown."""
        body = await read_body(request, KeyBody)
        made = await supervisor.call(Supervisor.create_key, body.name, body.role, body.changes())
        await table.refresh()
        return made

    @routes.patch("/keys/{name}", openapi_extra=takes(KeyLimits))
    @Requires("admin", allows_owner=True)
    async def update_key(name: str, request: Request) -> KeyInfo:
        """Change the limits that are given. Null lifts one."""
        body = await read_body(request, KeyLimits)
        changed = await supervisor.call(Supervisor.update_key, name, body.changes())
        await table.refresh()
        return changed

    @routes.delete("/keys/{name}")
    @Requires("admin", allows_owner=True)
    async def revoke_key(name: str, allow_keyless: bool = False) -> None:
        """Revoke a key. The last one goes only with allow_keyless."""
        await supervisor.call(Supervisor.revoke_key, name, allow_keyless)
        await table.refresh()

    return routes
