"""Letting other sites' pages call the server, where its operator names them."""

import re
from collections.abc import Collection

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from vlplat.gateway.keys.permit import RATE_LIMIT_HEADERS
from vlplat.protocol.errors import VlplatError

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_USUAL_PORTS = {"http": ":80", "https": ":443"}


def parse_origin(given: str) -> str:
    """As a browser writes it in `Origin`."""
    origin = given.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise VlplatError(
            f"--allow-origin {given} is no origin. Give a scheme, a host and any port, like "
            "http://localhost:5173."
        )
    return origin.removesuffix(_USUAL_PORTS.get(origin.partition(":")[0], ""))


def with_cors(app: ASGIApp, origins: Collection[str]) -> ASGIApp:
    """It goes around the key check, as a preflight has no key and a page must be able to read a refusal.

    Credentials stay off, or a page could use the password that the browser keeps for the dashboard.
    """
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=list(origins),
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["X-Request-Id", "Request-Id", "Retry-After", *RATE_LIMIT_HEADERS],
    )
