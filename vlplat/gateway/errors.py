"""Every error leaves the gateway in the shape of its route's dialect, or else in OpenAI's."""

import json
from collections.abc import Callable
from typing import Literal

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope
from typing_extensions import TypedDict

from vlplat.gateway.monitoring.request_log import CLIENT_GONE
from vlplat.gateway.phrased import Phrases
from vlplat.protocol.api.phrases import phrases_of
from vlplat.protocol.api.validation import field_error
from vlplat.protocol.errors import VlplatError, as_error
from vlplat.protocol.keys import KeyRole

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "2"}}


class Problem(TypedDict):  # generated clients know it by this name
    message: str
    type: Literal["invalid_request_error", "server_error"]
    code: str
    param: str | None
    phrases: Phrases


class Error(TypedDict):
    error: Problem
    detail: str


def error_body(error: VlplatError) -> Error:
    """OpenAI's error shape, plus the message's phrases and the `detail` that Xinference's client reads."""
    detail = Problem(
        message=error.message,
        type="server_error" if error.status >= 500 else "invalid_request_error",
        code=error.code,
        param=error.param,
        phrases={"message": phrases_of(error.message)},
    )
    return {"error": detail, "detail": error.message}


def error_response(error: VlplatError, scope: Scope) -> Response:
    scope["state"]["record"].refuse(error)
    body = json.dumps(scope["state"]["error_body"](error))
    return Response(body, error.status, _HEADERS.get(error.status), "application/json")


def handle_errors(app: FastAPI, routes_for: Callable[[KeyRole | None], str]) -> None:
    """`routes_for` lists what a caller of that role may call."""

    async def respond(request: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):
            error = field_error(error.errors()[0])
        elif isinstance(error, ClientDisconnect):
            error = VlplatError("The client has gone.", CLIENT_GONE, "abandoned")
        elif isinstance(error, HTTPException):
            message = (
                f"{error.detail}: {request.method} {request.url.path}. "
                "The OpenAI base URL ends in /v1, and Anthropic's does not."
            )
            if error.status_code == 404:
                caller = request.state.caller
                message += f" The routes are {routes_for(caller and caller.role)}."
            response = error_response(VlplatError(message, error.status_code, "unknown_route"), request.scope)
            response.headers.update(error.headers or {})
            return response
        return error_response(as_error(error, "The request"), request.scope)

    for kind in (VlplatError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, respond)
