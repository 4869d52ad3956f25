"""A call is written once, as a generator of steps. Each client carries the steps out in its own way."""

import json
import os
import time
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import cache, update_wrapper
from types import MethodType
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, cast, overload

import httpx
from pydantic import TypeAdapter

from vlplat.client import errors
from vlplat.protocol import settings
from vlplat.protocol.api import trust
from vlplat.protocol.chat import Json
from vlplat.protocol.keys import RATE_LIMITED

P = ParamSpec("P")
T = TypeVar("T")
IsAsync = TypeVar("IsAsync", bound=bool)

_CONNECT_SECONDS = 10.0
_USUAL_PAUSE = 1.0
_LONGEST_PAUSE = 300.0  # told to wait longer, the caller would rather know
LIMIT_PAUSE = 10.0  # of a job that was told to wait longer: the limit may be raised meanwhile


@dataclass(frozen=True)
class Send:
    """Gives the response: still open where it is a stream that has begun, and otherwise read."""

    request: httpx.Request
    is_stream: bool


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class Work:
    """Gives a function's result. It reads files or encodes images, so an event loop must not run it."""

    function: Callable[[], Any]


@dataclass(frozen=True)
class SideBySide:
    """Ends when all have, or with the first exception."""

    branches: Sequence["Steps[None]"]


Step = Send | Pause | Work | SideBySide
Steps = Generator[Step, Any, T]


class call(Generic[P, T]):
    """Makes steps a plain method of `Client`, and a coroutine of `AsyncClient`."""

    def __init__(self, steps: Callable[Concatenate[Any, P], Steps[T]]) -> None:
        def blocking(client: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return cast(T, client._run(steps(client, *args, **kwargs)))

        async def awaitable(client: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return cast(T, await client._run(steps(client, *args, **kwargs)))

        self._blocking, self._awaitable = update_wrapper(blocking, steps), update_wrapper(awaitable, steps)

    @overload
    def __get__(self, client: "BaseClient[Literal[False]]", owner: Any) -> Callable[P, T]: ...
    @overload
    def __get__(
        self, client: "BaseClient[Literal[True]]", owner: Any
    ) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, client: None, owner: Any) -> Callable[..., Any]: ...
    def __get__(self, client: Any, owner: Any) -> Any:
        method = self._awaitable if owner._is_async else self._blocking
        return method if client is None else MethodType(method, client)


class BaseClient(Generic[IsAsync]):
    """Where a server is, and the steps of one request to it."""

    _is_async: IsAsync

    def __init__(
        self,
        endpoint: str | None = None,
        api_key: str | None = None,
        *,
        max_retries: int = 5,
        timeout: float | None = None,
        headers: Mapping[str, str] | None = None,
        ca_cert: str | os.PathLike[str] | None = None,
    ) -> None:
        url = settings.parse_endpoint(endpoint) if endpoint else trust.own_endpoint()
        self.endpoint = url.geturl()
        self._max_retries, self._headers = max_retries, httpx.Headers(headers, encoding="utf-8")
        if key := (api_key or settings.api_key() or "").strip():
            self._headers["Authorization"] = f"Bearer {key}"
        self._http_options: Json = {
            "timeout": httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
            "limits": httpx.Limits(max_connections=None),  # the server's queue is the one that counts
            "trust_env": not settings.is_loopback(url.hostname or ""),  # a proxy cannot reach our loopback
            "verify": trust.client_context(url, ca_cert),
        }
        self._open()

    def _open(self) -> None:
        raise NotImplementedError

    def _request(self, method: str, path: str, body: Json | None = None, **query: Any) -> httpx.Request:
        params = {name: value for name, value in query.items() if value is not None}
        headers, content = self._headers.copy(), None
        if body is not None:
            headers["Content-Type"] = "application/json"
            try:
                content = json.dumps(body)  # as ASCII, so that text with a lone surrogate still travels
            except (TypeError, ValueError) as error:
                raise errors.InvalidRequestError(f"{error}. Give options that JSON can hold.") from error
        return httpx.Request(method, self.endpoint + path, params=params, headers=headers, content=content)

    def _send(self, request: httpx.Request, is_stream: bool = False) -> Steps[httpx.Response]:
        retries, limited_seconds = 0, 0.0
        while True:
            response: httpx.Response = yield Send(request, is_stream)
            if response.is_closed:  # its stream refers back to it, which would keep the request's files alive
                response.stream = httpx.ByteStream(response.content)
            if response.is_success:
                return response
            error, pause = errors.from_response(response), _retry_after(response)
            is_limited = error.code == RATE_LIMITED  # which is no fault, and passes by itself
            limited_seconds += pause if is_limited else 0
            is_temporary = (
                isinstance(error, errors.BusyError) and max(pause, limited_seconds) <= _LONGEST_PAUSE
            )
            if not is_temporary or retries >= self._max_retries:
                raise error
            retries += not is_limited
            yield Pause(pause)

    def _fetch(
        self, kind: type[T], method: str, path: str, body: Json | None = None, **query: Any
    ) -> Steps[T]:
        return read(kind, (yield from self._send(self._request(method, path, body, **query))))


def when_allowed(attempt: Callable[[], Steps[T]]) -> Steps[T]:
    """For one request of a job, which outwaits its key's limit however long that takes."""
    while True:
        try:
            return (yield from attempt())
        except errors.BusyError as error:
            if error.code != RATE_LIMITED:
                raise
        yield Pause(LIMIT_PAUSE)


def read(kind: type[T], response: httpx.Response) -> T:
    try:
        return cast(T, _adapter(kind).validate_python(response.json()))  # type: ignore[arg-type]
    except ValueError as error:
        raise errors.unexpected(response) from error


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _retry_after(response: httpx.Response) -> float:
    """The header holds seconds or, from some proxies, a date."""
    text = response.headers.get("Retry-After", "").strip()
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    return max(0.0, mktime_tz(date) - time.time()) if (date := parsedate_tz(text)) else _USUAL_PAUSE
