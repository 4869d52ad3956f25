"""What is done for every request before its route runs, and after."""

import asyncio
import re
import uuid
from collections.abc import Sequence
from contextlib import closing

from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vlplat.gateway.access import Access, Requires, requirements_for
from vlplat.gateway.errors import error_body, error_response
from vlplat.gateway.in_flight import ByteReservation, BytesInFlight
from vlplat.gateway.keys.limiter import KeyAccount, Limiter
from vlplat.gateway.keys.permit import Permit
from vlplat.gateway.monitoring.request_log import CLIENT_GONE, RequestLog, RequestRecord
from vlplat.protocol.errors import VlplatError, as_logged_error

_ID_HEADER = b"x-request-id"
_USABLE_ID = re.compile(rb"[^\x00-\x1f\x7f]{1,256}")


class RequestMiddleware:
    """It checks the key and its limits, and logs the request once it has ended.

    It gives `request.state` an `id`, a `record`, a `caller`, a `permit`, a `reservation` and an `error_body`.
    The caller is None where the route needs no role, or no key matched; the permit, with no limit.
    That id is always ours, since clients' ids need not be unique. `X-Request-Id` is theirs, if they sent one.
    """

    def __init__(
        self, app: ASGIApp, routes: Sequence[APIRoute], access: Access, limiter: Limiter, log: RequestLog
    ) -> None:
        self._limiter, self._log = limiter, log
        self._app, self._routes, self._access, self._in_flight = app, routes, access, BytesInFlight()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        requires, state = requirements_for(scope, self._routes), scope.setdefault("state", {})
        state["caller"] = state["permit"] = None
        state["error_body"] = requires.dialect.error_body if requires.dialect else error_body
        state["id"] = f"{requires.dialect.id_prefix if requires.dialect else 'req'}-{uuid.uuid4().hex}"
        given = (asked := dict(scope["headers"])).get(_ID_HEADER, b"")
        is_kept = _USABLE_ID.fullmatch(given)
        header = _ID_HEADER, given if is_kept else state["id"].encode()
        ids = [header, (b"request-id", header[1])] if b"anthropic-version" in asked else [header]
        record = state["record"] = RequestRecord(
            state["id"], given.decode(errors="replace") if is_kept else None
        )

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
                record.status = message["status"]
            await send(message)

        try:
            await self._serve(requires, scope, receive, send_with_id)
        except Exception as error:
            response = error_response(as_logged_error(error, "The request", record.id), scope)
            if record.status != CLIENT_GONE:  # its headers have left
                raise
            await response(scope, receive, send_with_id)
        except asyncio.CancelledError:  # the server is stopping
            record.outcome = "cancelled"
            raise
        finally:
            self._log.write(record, scope, _is_inference(requires, scope))

    async def _serve(self, requires: Requires, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["state"]
        try:
            caller = state["caller"] = await self._access.check(requires, scope)
        except VlplatError as refusal:
            response = error_response(refusal, scope)
            if refusal.status == 401 and requires.takes_password:
                response.headers["WWW-Authenticate"] = 'Basic realm="Give an API key as the password"'
            await response(scope, receive, send)
        else:
            state["reservation"] = ByteReservation(self._in_flight, caller.id if caller else "")
            with closing(state["reservation"]):
                if _is_inference(requires, scope) and (account := self._limiter.account_of(caller)):
                    await self._serve_limited(account, scope, receive, send)
                else:
                    await self._app(scope, receive, send)

    async def _serve_limited(self, account: KeyAccount, scope: Scope, receive: Receive, send: Send) -> None:
        """It is refused before its body is read."""
        state = scope["state"]
        permit = state["permit"] = Permit(account, state["caller"].name, state["record"])
        try:
            await permit.admit()
        except VlplatError as refusal:
            self._log.count_unread(refusal)
            await error_response(refusal, scope)(scope, receive, permit.around(send))
        else:
            await self._app(scope, receive, permit.around(send))
        finally:
            await permit.close(state["record"].status)


def _is_inference(requires: Requires, scope: Scope) -> bool:
    return requires.role == "chat" and scope["method"] == "POST" and requires.is_limited
