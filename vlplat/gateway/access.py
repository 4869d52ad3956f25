"""Who may call the server."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from vlplat.cluster.joining import JOIN_PATH
from vlplat.gateway.errors import error_response
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError

_OPEN_PATHS = {"/health", "/ready", JOIN_PATH}  # the last checks the cluster's token instead


class AccessGuard:
    """With a key, every caller needs it. Without one, only programs on this machine may call: no web page."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and scope["path"] not in _OPEN_PATHS
        refusal = self._refusal(Headers(scope=scope)) if guarded else None
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> VlplatError | None:
        if self._api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            given = key.strip().encode("latin-1")
            if scheme.lower() == "bearer" and hmac.compare_digest(given, self._api_key.encode()):
                return None
            message = (
                "This server needs its API key. Set VLPLAT_API_KEY, or send `Authorization: Bearer KEY`."
            )
            return VlplatError(message, 401, "invalid_api_key")
        host, origin = headers.get("host", ""), headers.get("origin")
        if _names_this_machine(host) and origin in (None, f"http://{host}"):
            return None
        return VlplatError(
            "A server with no API key answers only at a loopback address, and to no other site's pages. "
            "Start it with VLPLAT_API_KEY set to allow more.",
            403,
            "forbidden_origin",
        )


def _names_this_machine(host: str) -> bool:
    try:
        return settings.is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
