"""Who may call the server."""

import base64
import hmac
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import TypeVar
from urllib.parse import urlsplit

from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import Scope

from vlplat.gateway.dialect import Dialect
from vlplat.gateway.routing.route_table import RouteTable
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import (
    ENVIRONMENT,
    KEYLESS,
    KEYS_LOST,
    OWNER_HEADER,
    Caller,
    KeyRole,
    has_expired,
    hash_key,
    key_id,
    own_key,
    owner_proof,
)

Endpoint = TypeVar("Endpoint", bound=Callable[..., object])


@dataclass(frozen=True)
class Requires:
    """Decorates every route's function. With the role None, anyone may call it."""

    role: KeyRole | None
    dialect: type[Dialect] | None = None  # which shapes its errors, a refused key's too
    takes_password: bool = False  # as a browser sends a key; on an API route, another site could use that
    asks_for_key: bool = False  # a page that must load without one
    allows_owner: bool = False  # whoever can read the server's home needs no key
    is_limited: bool = True  # by a key's rates, where it is a POST that a chat key may send

    def __call__(self, endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["requires"] = self
        return endpoint


def declared_by(route: APIRoute) -> Requires:
    if not isinstance(requires := getattr(route.endpoint, "requires", None), Requires):
        raise TypeError(f"{route.path} declares no role: decorate its function with `Requires`")
    return requires


def requirements_for(scope: Scope, routes: Sequence[APIRoute]) -> Requires:
    """Whoever has a key learns that a path does not exist."""
    wrong_method = None
    for route in routes:
        if (match := route.matches(scope)[0]) is Match.FULL:
            return declared_by(route)
        if match is Match.PARTIAL:
            wrong_method = wrong_method or declared_by(route)
    if wrong_method:
        return replace(wrong_method, asks_for_key=False)
    return Requires("chat", allows_owner=scope["path"].startswith("/v1/keys/"))


class Access:
    """Once there is a key, all need one. Until then, local programs may call, and named sites chat."""

    def __init__(
        self, table: RouteTable, is_public: bool, cluster_token: str | None, origins: Collection[str] = ()
    ) -> None:
        self._table, self._is_public = table, is_public
        self._origins = set(origins) - {"*"}  # which is for servers that have keys
        self._own_key = hash_key(key.encode()) if (key := own_key()) else None
        self._owner = owner_proof(cluster_token).encode() if cluster_token else None

    @property
    def has_keys(self) -> bool:
        return bool(self._own_key or self._table.keys)

    @property
    def needs_key(self) -> bool:
        return self.has_keys or self._is_public or self._table.has_lost_keys or not self._table.is_known

    async def check(self, requires: Requires, scope: Scope) -> Caller | None:
        """Gives the caller, where the route needs a role."""
        headers = Headers(scope=scope)
        if requires.role is None or (requires.allows_owner and self._is_owner(headers)):
            return None
        if requires.asks_for_key and self.needs_key:
            return None
        # Anthropic's clients send the second, and some send a stand-in in whichever they do not use.
        keys = _key_in(headers, requires.takes_password), headers.get("x-api-key", "").encode("latin-1")
        given = list(map(hash_key, keys))
        if (
            self._own_key not in given and not self._table.is_known
        ):  # with no keys to be had, nobody is let in
            await self._table.refresh()
        caller = scope.setdefault("state", {})["caller"] = self._caller(given)  # for a refusal's line too
        if not self.needs_key:
            return Caller(KEYLESS, KEYLESS, self._keyless_role(scope["scheme"], headers, requires.role))
        if caller is None and self._table.has_lost_keys:
            raise VlplatError(KEYS_LOST, 401, "invalid_api_key")
        if caller is None:
            raise VlplatError(
                "This server needs a valid API key. Set VLPLAT_API_KEY, or send `Authorization: Bearer KEY`. "
                "`vlplat keys create NAME` makes one, on the server's machine.",
                401,
                "invalid_api_key",
            )
        if caller.key and has_expired(caller.key):
            when = f"{datetime.fromtimestamp(caller.key.expires_at or 0, UTC):%Y-%m-%d %H:%M}"
            raise VlplatError(
                f"The key {caller.name} expired at {when} UTC. "
                "An admin can renew it with `vlplat keys update NAME --expires 30d`.",
                401,
                "expired_api_key",
            )
        if caller.role != "admin" and requires.role == "admin":
            raise VlplatError(
                "This key may only chat. Use one made with `vlplat keys create NAME --role admin`.",
                403,
                "insufficient_role",
            )
        return caller

    def _caller(self, digests: list[str]) -> Caller | None:
        if self._own_key in digests:
            return Caller(ENVIRONMENT, ENVIRONMENT, "admin")
        known = [(digest, key) for digest in digests if (key := self._table.keys.get(digest))]
        if not known:
            return None
        digest, key = min(known, key=lambda own: has_expired(own[1]))
        return Caller(key_id(digest), key.name, key.role, key)

    def _keyless_role(self, scheme: str, headers: Headers, needed: KeyRole) -> KeyRole:
        host, origin = headers.get("host", ""), headers.get("origin")
        if _names_this_machine(host):
            if origin in (None, f"{scheme}://{host}"):
                return "admin"
            if origin in self._origins and needed == "chat":
                return "chat"
        raise VlplatError(
            "A server with no API key answers only at a loopback address. Another site's pages may only "
            "chat, and only if --allow-origin names that site. To allow more, make a key with "
            "`vlplat keys create NAME`.",
            403,
            "forbidden_origin",
        )

    def _is_owner(self, headers: Headers) -> bool:
        proof = headers.get(OWNER_HEADER, "").encode("latin-1")
        return bool(self._owner and hmac.compare_digest(proof, self._owner))


def _key_in(headers: Headers, takes_password: bool) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic" and takes_password:
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


def _names_this_machine(host: str) -> bool:
    try:
        return settings.is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
