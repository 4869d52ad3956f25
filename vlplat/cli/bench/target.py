"""The server under test: where it is, which fields it takes, and sending it requests."""

import json
from collections.abc import Sequence

import httpx

from vlplat.cli.bench.answer import TimedAnswer, quote_error
from vlplat.protocol import settings
from vlplat.protocol.api import trust
from vlplat.protocol.chat import Json
from vlplat.protocol.errors import UnreachableError, VlplatError

_TIMEOUT = httpx.Timeout(600.0, connect=10.0)  # of silence: many clients of a CPU wait long for a token
_OPTIONAL_FIELDS: Json = {"ignore_eos": True, "stream_options": {"include_usage": True}}
_FIELDS_TO_DROP = [(), ("ignore_eos",), ("stream_options",), ("ignore_eos", "stream_options")]


def base_url(url: str | None) -> str:
    """A path is kept, as not every server's ends in /v1."""
    given = (url or "").strip().rstrip("/").removesuffix("/chat/completions")
    parts = settings.parse_endpoint(given) if given else trust.own_endpoint()
    is_complete = given and parts.path and not given.endswith("/v1")
    return parts.geturl() + ("" if is_complete else "/v1")


def key_for(base: str, given: str | None) -> str | None:
    """Our own key goes to no other server."""
    return given or (settings.api_key() if base == base_url(None) else None)


class Target:
    def __init__(self, url: str | None, api_key: str | None) -> None:
        base = base_url(url)
        key, parts = key_for(base, api_key), settings.parse_endpoint(base)
        self.url = base.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)  # without a password
        self.model = ""
        self._tls_failure: str | None = None
        self.refused_fields: Sequence[str] = ()
        self._http = httpx.AsyncClient(
            base_url=base,
            headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
            timeout=_TIMEOUT,
            # No request waits for a connection here, or fails on one that the server has closed.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=not settings.is_loopback(parts.hostname or ""),
            verify=trust.client_context(parts),
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def only_model(self) -> str:
        try:
            response = await self._http.get("models")
        except httpx.HTTPError as error:
            raise self._failure(self._describe(error), None) from error
        if not response.is_success:
            cause = f"HTTP {response.status_code}: {quote_error(response.content)}"
            raise self._failure(cause, response.status_code)
        try:
            names = [str(model["id"]) for model in response.json()["data"]]
        except (ValueError, LookupError, TypeError) as error:
            raise VlplatError(
                f"{self.url}/models is no list of models. Check --url, or give NAME."
            ) from error
        if not names:
            raise VlplatError(f"{self.url} serves no model. Launch one first.")
        if len(names) > 1:
            listed = ", ".join(names[:10]) + ", ..." * (len(names) > 10)
            raise VlplatError(f"{self.url} serves {listed}. Name one: vlplat bench NAME.")
        return names[0]

    async def warm_up(self, messages: Sequence[Json], max_tokens: int) -> None:
        """It also finds the optional fields that the server refuses."""
        for fields in _FIELDS_TO_DROP:
            self.refused_fields = fields
            answer = await self.send(messages, max_tokens)
            if answer.status not in (400, 422):
                break
        if answer.error:
            raise self._failure(answer.error, answer.status)

    async def send(self, messages: Sequence[Json], max_tokens: int) -> TimedAnswer:
        """A failure is in the answer. Nothing is tried twice."""
        fields = {"model": self.model, "messages": messages, "max_tokens": max_tokens}
        fields |= {name: value for name, value in _OPTIONAL_FIELDS.items() if name not in self.refused_fields}
        body = json.dumps(fields | {"temperature": 0, "stream": True}).encode()
        headers, answer = {"Content-Type": "application/json"}, TimedAnswer()
        try:
            async with self._http.stream(
                "POST", "chat/completions", content=body, headers=headers
            ) as response:
                answer.status = response.status_code
                if response.is_success:
                    async for data in response.aiter_bytes():
                        answer.read(data)
                else:
                    answer.fail(f"HTTP {response.status_code}: {quote_error(await response.aread())}")
        except httpx.HTTPError as error:
            answer.fail(self._describe(error))
        answer.end()
        return answer

    def _failure(self, cause: str, status: int | None) -> VlplatError:
        cause = cause.rstrip(".")
        if self._tls_failure:
            return UnreachableError(self._tls_failure)
        if status is None:
            return UnreachableError(f"{self.url} did not answer ({cause}). Start the server, or check --url.")
        if status in (401, 403):
            fix = "Give its key with --api-key: VLPLAT_API_KEY is sent to VLPLAT_ENDPOINT alone."
        else:
            fix = "Check NAME and --url. For a model that takes no images, give --workload text."
        return VlplatError(f"The first request to {self.url} failed. {cause}. {fix}")

    def _describe(self, error: httpx.HTTPError) -> str:
        self._tls_failure = trust.explain_tls_failure(self.url, error)
        return f"{type(error).__name__}: {error}".removesuffix(": ")
