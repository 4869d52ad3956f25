"""Every reply has an `X-Request-Id`: the client's own, or else one of ours."""

import re
import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADER = b"x-request-id"
_USABLE = re.compile(rb"[^\x00-\x1f\x7f]{1,256}")


class RequestIds:
    """Middleware. `request.state.id` is always ours, since clients' ids need not be unique."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = "chatcmpl" if scope.get("path", "").startswith("/v1/chat/") else "req"
        ours = scope.setdefault("state", {})["id"] = f"{kind}-{uuid.uuid4().hex}"
        given = dict(scope.get("headers", ())).get(_HEADER, b"")
        header = _HEADER, given if _USABLE.fullmatch(given) else ours.encode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), header]}
            await send(message)

        await self._app(scope, receive, send_with_id)
