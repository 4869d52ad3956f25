"""The synchronous client."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import httpx

from vlplat.client import wire
from vlplat.client.wire import ImageSource, Prompt, Reply
from vlplat.protocol import settings
from vlplat.protocol.errors import UnreachableError, VlplatError, launch_error
from vlplat.protocol.models import ModelInfo, Progress

_POLL_SECONDS = 0.2
_TIMEOUT = httpx.Timeout(None, connect=10.0)  # an answer takes as long as it takes


class Client:
    """Talks to a vlplat server. It is safe to share between threads."""

    def __init__(self, endpoint: str | None = None, api_key: str | None = None) -> None:
        url = settings.parse_endpoint(endpoint or settings.endpoint())
        self.endpoint = url.geturl()
        key = api_key or settings.api_key()
        self._http = httpx.Client(
            base_url=self.endpoint,
            headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
            timeout=_TIMEOUT,
            trust_env=not settings.is_loopback(url.hostname or ""),  # a proxy cannot reach our loopback
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def launch(self, model: str | os.PathLike[str], *, name: str | None = None, **options: Any) -> ModelInfo:
        """Launch a model and wait until it is ready. The options are `vlplat launch`'s, with underscores."""
        return self._wait_ready(self._start_launch(model, name, options), lambda _: None)

    def list_models(self) -> list[ModelInfo]:
        return [ModelInfo.model_validate(model) for model in self._call("GET", "/v1/models").json()["data"]]

    def terminate(self, name: str) -> None:
        """Returns once the name and the memory are free."""
        self._call("DELETE", wire.model_path(name))

    def chat(
        self,
        model: str,
        prompt: Prompt,
        *,
        images: Sequence[ImageSource] = (),
        detail: str | None = None,
        **options: Any,
    ) -> Reply:
        """`prompt` is a question or a list of OpenAI messages; the options are the chat route's."""
        body = wire.chat_body(model, prompt, images, detail, options)
        if body.get("stream"):
            raise VlplatError("`chat` returns a whole reply. Call `stream` for its pieces.", param="stream")
        return wire.read_reply(self._call("POST", "/v1/chat/completions", body).json())

    def stream(
        self,
        model: str,
        prompt: Prompt,
        *,
        images: Sequence[ImageSource] = (),
        detail: str | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """As `chat`, but gives the text as it comes. Closing the iterator cancels the request."""
        body = wire.chat_body(model, prompt, images, detail, options | {"stream": True})
        with self._request("POST", "/v1/chat/completions", body) as response:
            for line in response.iter_lines():
                if (text := wire.read_stream_line(line)) is None:
                    return
                if text:
                    yield text
        raise UnreachableError(f"{self.endpoint} broke off in mid-answer. Try again.", 503, "unreachable")

    def _start_launch(self, model: str | os.PathLike[str], name: str | None, options: dict[str, Any]) -> str:
        body = wire.launch_body(model, name, options)
        return str(self._call("POST", "/v1/models?wait_ready=false", body).json()["model_uid"])

    def _wait_ready(self, name: str, on_progress: Callable[[Progress], None]) -> ModelInfo:
        while True:
            progress = Progress.model_validate(self._call("GET", wire.model_path(name, "/progress")).json())
            if progress.error:
                raise launch_error(progress.error)
            on_progress(progress)
            if progress.stage == "ready":
                return self._describe(name)
            time.sleep(_POLL_SECONDS)

    def _describe(self, name: str) -> ModelInfo:
        return ModelInfo.model_validate(self._call("GET", wire.model_path(name)).json())

    def _call(self, method: str, path: str, body: wire.Json | None = None, **options: Any) -> httpx.Response:
        with self._request(method, path, body, **options) as response:
            response.read()
            return response

    @contextmanager
    def _request(
        self, method: str, path: str, body: wire.Json | None, **options: Any
    ) -> Iterator[httpx.Response]:
        if body is not None:  # as ASCII, so that text with a lone surrogate still travels
            headers = {"Content-Type": "application/json"} | options.get("headers", {})
            options |= {"content": json.dumps(body), "headers": headers}
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    response.read()
                    raise wire.read_error(response)
                yield response
        except httpx.TransportError as error:
            raise UnreachableError(
                f"No answer from a vlplat server at {self.endpoint} ({error or type(error).__name__}). "
                "Start one with `vlplat launch --model …` or `vlplat serve`, or set VLPLAT_ENDPOINT.",
                503,
                "unreachable",
            ) from error
