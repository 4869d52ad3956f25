"""Every error leaves the gateway in OpenAI's shape."""

import json

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vlplat.protocol.errors import VlplatError, as_error, error_body
from vlplat.protocol.validation import field_error

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "2"}}


def error_response(error: VlplatError) -> Response:
    return Response(
        json.dumps(error_body(error)), error.status, _HEADERS.get(error.status), "application/json"
    )


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):
            error = field_error(error.errors()[0])
        elif isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.url.path}. The OpenAI base URL ends in /v1."
            response = error_response(VlplatError(message, error.status_code, "unknown_route"))
            response.headers.update(error.headers or {})
            return response
        return error_response(as_error(error, "The request"))

    for kind in (VlplatError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond)
