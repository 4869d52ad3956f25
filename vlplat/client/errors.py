"""The kinds of error that a caller may want to tell apart."""

from typing import Any, TypeVar, cast

import httpx

from vlplat.protocol.api import trust
from vlplat.protocol.errors import UnreachableError, VlplatError

Error = TypeVar("Error", bound=VlplatError)


class InvalidRequestError(VlplatError):
    """The request cannot succeed as it stands."""


class AccessError(VlplatError):
    """The key is missing, wrong or expired, or its role may not do this."""


class NotFoundError(VlplatError):
    """No model or key has that name."""


class BusyError(VlplatError):
    """The queue was full or no replica was ready through every retry, or the key's limit has a long wait."""


class LaunchError(VlplatError):
    """The model did not fit, download or load."""


class ServerError(VlplatError):
    """The server failed, or answered as vlplat does not."""


class ParseError(VlplatError):
    """An answer's text does not give an object of its schema, or its thought left no room for any."""


_BY_STATUS = {401: AccessError, 403: AccessError, 404: NotFoundError, 429: BusyError, 503: BusyError}


def id_of(response: httpx.Response) -> str | None:
    """What the server's log knows the request by."""
    return cast(str | None, response.headers.get("X-Request-Id"))


def of_request(error: Error, request_id: str | None) -> Error:
    error.request_id = request_id
    return error


def from_fields(fields: dict[str, Any], status: int) -> VlplatError:
    kind = LaunchError if fields["code"] == "launch_failed" else _kind(status)
    return kind(fields["message"], status, fields["code"], fields["param"])


def from_response(response: httpx.Response) -> VlplatError:
    try:
        return of_request(from_fields(response.json()["error"], response.status_code), id_of(response))
    except (ValueError, LookupError, TypeError):
        return unexpected(response)


def unexpected(response: httpx.Response) -> VlplatError:
    status = response.status_code
    kind = _kind(status) if response.is_error else ServerError
    message = f"{response.url} answered {status}, and not as vlplat does. Check the endpoint."
    return of_request(kind(message, status, "unexpected_reply"), id_of(response))


def unreachable(endpoint: str, error: httpx.RequestError) -> UnreachableError:
    if message := trust.explain_tls_failure(endpoint, error):
        return UnreachableError(message, 503, trust.TLS_FAILED)
    if isinstance(error, httpx.ReadTimeout):
        message = f"{endpoint} was silent for too long. Give the client a longer `timeout`."
    else:
        message = (
            f"No answer from a vlplat server at {endpoint} ({str(error) or type(error).__name__}). "
            "Start one with `vlplat launch --model …` or `vlplat serve`, or set VLPLAT_ENDPOINT."
        )
    return UnreachableError(message, 503, "unreachable")


def broken_off(endpoint: str, error: httpx.RequestError | None = None) -> UnreachableError:
    if isinstance(error, httpx.ReadTimeout):
        return unreachable(endpoint, error)
    return UnreachableError(f"{endpoint} broke off in mid-answer. Try again.", 503, "unreachable")


def is_about_input(error: VlplatError) -> bool:
    """Any other error would fail every request of a job alike, so it stops the job."""
    param = error.param or "messages"
    about_input = param.startswith(("messages", "images")) or param == "boxes.image"
    if error.code == trust.HTTPS_REQUIRED:
        return False
    return error.status in (413, 422, 500) or (error.status == 400 and about_input)


def _kind(status: int) -> type[VlplatError]:
    return _BY_STATUS.get(status, ServerError if status >= 500 else InvalidRequestError)
