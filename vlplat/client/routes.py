"""The calls that both clients have, each written once."""

import os
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from typing import Any
from urllib.parse import quote

import httpx

from vlplat.client import errors
from vlplat.client.chat.reply import Reply
from vlplat.client.chat.request import Prompt, RequestBody, beyond_text
from vlplat.client.deployments import DeploymentRoutes
from vlplat.client.launching import launch_body, model_path
from vlplat.client.media.files import ImageSource
from vlplat.client.pooling import Input, input_json, inputs_json
from vlplat.client.read.records import PageRecord, ReadResult
from vlplat.client.rollout import RolloutRoutes
from vlplat.client.steps import IsAsync, Send, Steps, Work, call, read, when_allowed
from vlplat.protocol.api.downloads import DeletedDownload, Downloads
from vlplat.protocol.api.inspection import Detokenization, Inspection, Tokenization
from vlplat.protocol.api.openai import Count
from vlplat.protocol.api.pooling import Embeddings, Ranking
from vlplat.protocol.api.usage import DailyUsage, UsageList
from vlplat.protocol.api.views import (
    AuthProbe,
    Catalogue,
    Crash,
    Health,
    Launched,
    LogText,
    ModelList,
    ReplicaView,
    Stopping,
    WorkerDevice,
    WorkerView,
)
from vlplat.protocol.cluster import ModelEvent
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.features import check_task
from vlplat.protocol.keys import KeyInfo, KeyRole, NewKey
from vlplat.protocol.models import ModelInfo, Progress
from vlplat.protocol.placement import Plan

Ref = str | os.PathLike[str]
OnProgress = Callable[[Progress], None]


class Routes(DeploymentRoutes[IsAsync], RolloutRoutes[IsAsync]):
    @call
    def launch(
        self, /, model: Ref, *, name: str | None = None, on_progress: OnProgress | None = None, **options: Any
    ) -> Steps[ModelInfo]:
        """Launch a model and wait until it is ready. The options are `vlplat launch`'s, with underscores."""
        name = yield from self._start_launch(model, name, options)
        return (yield from self._follow(name, "/progress", on_progress))

    @call
    def start_launch(self, /, model: Ref, *, name: str | None = None, **options: Any) -> Steps[str]:
        """As `launch`, but gives the model's name at once."""
        return self._start_launch(model, name, options)

    @call
    def wait_ready(self, name: str, *, on_progress: OnProgress | None = None) -> Steps[ModelInfo]:
        """Wait for a launch. Without `on_progress`, a terminal shows a bar."""
        return self._follow(name, "/progress", on_progress)

    @call
    def progress(self, name: str) -> Steps[Progress]:
        """How far a launch has come."""
        return self._fetch(Progress, "GET", model_path(name, "/progress"))

    @call
    def plan(self, /, model: Ref, *, assume: str | None = None, **options: Any) -> Steps[Plan]:
        """Where a launch would put a model, and whether it fits."""
        return self._fetch(Plan, "POST", "/v1/plan", launch_body(model, None, options | {"assume": assume}))

    @call
    def list_models(self) -> Steps[list[ModelInfo]]:
        """The launched models."""
        return (yield from self._fetch(ModelList, "GET", "/v1/models"))["data"]

    @call
    def describe(self, name: str) -> Steps[ModelInfo]:
        """One launched model."""
        return self._describe(name)

    @call
    def scale(self, name: str, replicas: int) -> Steps[ModelInfo]:
        """Returns once exactly so many run."""
        return self._fetch(ModelInfo, "PATCH", model_path(name), {"replicas": replicas})

    @call
    def terminate(self, name: str) -> Steps[None]:
        """Stop a model or cancel its launch. Returns once the name and the memory are free."""
        yield from self._send(self._request("DELETE", model_path(name)))

    @call
    def replicas(self, name: str) -> Steps[list[ReplicaView]]:
        """A model's replicas."""
        return self._fetch(list[ReplicaView], "GET", model_path(name, "/replicas"))

    @call
    def events(self, name: str) -> Steps[list[ModelEvent]]:
        """What has happened to a model."""
        return self._fetch(list[ModelEvent], "GET", model_path(name, "/events"))

    @call
    def logs(self, name: str, lines: int = 200) -> Steps[str]:
        """The end of a model's log."""
        return (yield from self._send(self._request("GET", model_path(name, "/logs"), lines=lines))).text

    @call
    def read_logs(
        self,
        name: str | None = None,
        *,
        request: str | None = None,
        lines: int = 200,
        after: str | None = None,
    ) -> Steps[LogText]:
        """What `vlplat logs` shows. To follow it, give each result's `cursor` as the next `after`."""
        return self._fetch(LogText, "GET", "/v1/logs", model=name, request=request, lines=lines, after=after)

    @call
    def count(
        self, /, model: str, prompt: Prompt, *, images: Sequence[ImageSource] = (), **options: Any
    ) -> Steps[Count]:
        """The tokens that `chat` would spend on a prompt and each of its images."""
        body = RequestBody.of(model, prompt, images=images, **options)
        return read(Count, (yield from self._post_chat(body, "/v1/chat/count")))

    @call
    def inspect(
        self,
        /,
        model: str,
        prompt: Prompt,
        *,
        images: Sequence[ImageSource] = (),
        pngs: bool = True,
        **options: Any,
    ) -> Steps[Inspection]:
        """The prompt, sampling settings and pixels that `chat` would give the model. Nothing is generated."""
        body = RequestBody.of(model, prompt, images=images, **options)
        response = yield from self._post_chat(body, "/v1/chat/inspect", pngs=pngs)
        inspection: Inspection = yield Work(lambda: read(Inspection, response))
        return inspection

    @call
    def tokenize(self, /, model: str, prompt: Prompt, **options: Any) -> Steps[Tokenization]:
        """A string is tokenised with no template, and messages as `chat` would send them."""
        if isinstance(prompt, str):
            body = options | {"model": model, "prompt": prompt}
            return (yield from self._fetch(Tokenization, "POST", "/tokenize", body))
        response = yield from self._post_chat(RequestBody.of(model, prompt, **options), "/tokenize")
        return read(Tokenization, response)

    @call
    def detokenize(self, model: str, tokens: Sequence[int]) -> Steps[str]:
        """Their text, control tokens included."""
        body = {"model": model, "tokens": list(tokens)}
        return (yield from self._fetch(Detokenization, "POST", "/detokenize", body)).prompt

    @call
    def embed(self, /, model: str, inputs: Sequence[Input], **options: Any) -> Steps[Embeddings]:
        """A string is text, and a file is a `Path`, bytes or a PIL image. The options are the route's."""
        if options.get("encoding_format") == "base64":
            raise errors.InvalidRequestError(
                "`embed` gives numbers. Leave out encoding_format.", param="encoding_format"
            )
        body = yield Work(lambda: options | {"model": model, "input": inputs_json(inputs, "inputs")})
        request = yield Work(lambda: self._request("POST", "/v1/embeddings", body))
        return read(Embeddings, (yield from self._send(request)))

    @call
    def rerank(
        self, /, model: str, query: Input, documents: Sequence[Input], **options: Any
    ) -> Steps[Ranking]:
        """The query and the documents are as `embed`'s inputs. The options are the route's."""
        given = yield Work(
            lambda: {"query": input_json(query), "documents": inputs_json(documents, "documents")}
        )
        request = yield Work(lambda: self._request("POST", "/v1/rerank", options | given | {"model": model}))
        return read(Ranking, (yield from self._send(request)))

    @call
    def read(
        self,
        /,
        model: str,
        files: Ref | Iterable[Ref],
        *,
        out: Ref,
        pages: str | int | Iterable[int] | None = None,
        prompt: str | None = None,
        concurrency: int | None = None,
        on_page: Callable[[PageRecord], object] | None = None,
        **options: Any,
    ) -> Steps[ReadResult]:
        """Turn documents and folders into Markdown under `out`, or resume that. The options are `chat`'s."""
        from vlplat.client.read.job import ReadJob  # with the libraries for PDFs and images

        job = ReadJob(RequestBody.of(model, prompt or "", **options), out, on_page)
        return job.run(
            files, pages, concurrency, self._chat_when_allowed, lambda: self._describe_reader(model)
        )

    @call
    def workers(self) -> Steps[list[WorkerView]]:
        """The workers that have joined."""
        return self._fetch(list[WorkerView], "GET", "/v1/workers")

    @call
    def devices(self) -> Steps[list[WorkerDevice]]:
        """Every worker's devices."""
        return self._fetch(list[WorkerDevice], "GET", "/v1/devices")

    @call
    def crashes(self) -> Steps[list[Crash]]:
        """The replicas that died or were lost of late, newest first."""
        return self._fetch(list[Crash], "GET", "/v1/crashes")

    @call
    def catalogue(self) -> Steps[Catalogue]:
        """The models and backends that the server knows by name."""
        return self._fetch(Catalogue, "GET", "/v1/catalogue")

    @call
    def downloads(self) -> Steps[Downloads]:
        """What the workers have downloaded, the disk that each takes, and what uses it."""
        return self._fetch(Downloads, "GET", "/v1/downloads")

    @call
    def delete_download(self, model: str) -> Steps[DeletedDownload]:
        """Delete a download on every worker, unless it is in use."""
        return self._fetch(DeletedDownload, "DELETE", "/v1/downloads", model=model)

    @call
    def health(self) -> Steps[Health]:
        """The server's version, if it answers."""
        return self._fetch(Health, "GET", "/health")

    @call
    def is_ready(self, name: str | None = None) -> Steps[bool]:
        """Whether some model, or the one that is named, would answer now."""
        response: httpx.Response = yield Send(self._request("GET", "/ready", model=name), False)
        if not response.is_success and (error := errors.from_response(response)).code != "model_not_ready":
            raise error
        return response.is_success

    @call
    def metrics(self) -> Steps[str]:
        """In Prometheus's text format."""
        return (yield from self._send(self._request("GET", "/metrics"))).text

    @call
    def needs_key(self) -> Steps[bool]:
        """Whether the server asks for an API key."""
        return (yield from self._fetch(AuthProbe, "GET", "/v1/cluster/auth"))["auth"]

    @call
    def list_keys(self) -> Steps[list[KeyInfo]]:
        """The keys, without their secrets."""
        return self._fetch(list[KeyInfo], "GET", "/v1/keys")

    @call
    def create_key(self, /, name: str, role: KeyRole = "chat", **limits: Any) -> Steps[NewKey]:
        """Only this result holds the secret. The limits are rpm, tpm, concurrency, models and expires."""
        return self._fetch(NewKey, "POST", "/v1/keys", {"name": name, "role": role} | limits)

    @call
    def update_key(self, /, name: str, **limits: Any) -> Steps[KeyInfo]:
        """Change the limits that are given. None lifts one."""
        return self._fetch(KeyInfo, "PATCH", _key_path(name), limits)

    @call
    def revoke_key(self, name: str, *, allow_keyless: bool = False) -> Steps[None]:
        """The last key goes only with `allow_keyless`."""
        yield from self._send(self._request("DELETE", _key_path(name), allow_keyless=allow_keyless))

    @call
    def usage(
        self,
        *,
        since: date | str | None = None,
        until: date | str | None = None,
        key: str | None = None,
        model: str | None = None,
    ) -> Steps[list[DailyUsage]]:
        """By day in UTC, key and model. Both days are included."""
        query = {"since": since, "until": until, "key": key, "model": model}
        return (yield from self._fetch(UsageList, "GET", "/v1/usage", None, **query))["data"]

    @call
    def shutdown(self, *, keep: bool = False) -> Steps[int]:
        """Terminate every model, unless they are kept, and tell the server to stop. Gives its process id."""
        return (yield from self._fetch(Stopping, "DELETE", "/v1/clusters", keep=keep))["pid"]

    def _start_launch(self, model: Ref, name: str | None, options: dict[str, Any]) -> Steps[str]:
        body = launch_body(model, name, options)
        return (yield from self._fetch(Launched, "POST", "/v1/models", body, wait_ready=False))["model_uid"]

    def _describe(self, name: str) -> Steps[ModelInfo]:
        """An alias or a hub id can have slashes, which in a path could make it another route."""
        if "/" in name:
            models = (yield from self._fetch(ModelList, "GET", "/v1/models"))["data"]
            aliased = [info for info in models if name in info.aliases]
            if len(found := aliased or [info for info in models if info.source == name]) == 1:
                return found[0]
        return (yield from self._fetch(ModelInfo, "GET", model_path(name)))

    def _describe_reader(self, model: str) -> Steps[ModelInfo]:
        """A model tells how it reads once it has loaded, which an idle one may not have since a restart."""
        info = yield from self._describe(model)
        model = info.id
        if not info.ready_replicas and info.status != "IDLE":
            info = yield from self._follow(model, "/progress", None)
        check_task(model, info.task or "chat", "chat")
        if not info.reading:
            yield from when_allowed(
                lambda: self._post_chat(RequestBody.of(model, "Wake up."), "/v1/chat/count")
            )
            info = yield from self._fetch(ModelInfo, "GET", model_path(model))
        if not info.reading:
            raise errors.ServerError(
                "This server is too old for `read`. Upgrade vlplat there, and restart it."
            )
        return info

    def _chat(self, body: RequestBody) -> Steps[Reply[Any]]:
        if body.options.get("stream"):
            message = "`chat` returns a whole reply. Call `stream` for its pieces."
            raise errors.InvalidRequestError(message, param="stream")
        response = yield from self._post_chat(body, "/v1/chat/completions")
        try:
            return Reply.of(response.json(), body.schema, errors.id_of(response))
        except (ValueError, LookupError, TypeError) as error:
            raise errors.unexpected(response) from error

    def _chat_when_allowed(self, body: RequestBody) -> Steps[Reply[Any]]:
        return when_allowed(lambda: self._chat(body))

    def _chat_or_error(self, body: RequestBody, return_errors: bool) -> Steps[Reply[Any] | VlplatError]:
        try:
            return (yield from self._chat_when_allowed(body))
        except VlplatError as error:
            if return_errors:
                return error
            raise

    def _open_stream(self, body: RequestBody) -> Steps[httpx.Response]:
        if option := beyond_text(body.options):
            message = (
                f"`stream` gives one answer's text, which leaves out what `{option}` asks for. Call `chat`."
            )
            raise errors.InvalidRequestError(message, code="unsupported_parameter", param=option)
        if body.options.get("stream") is False:
            raise errors.InvalidRequestError("`stream` always streams. Call `chat`.", param="stream")
        return self._post_chat(body, "/v1/chat/completions", is_stream=True)

    def _post_chat(
        self, body: RequestBody, path: str, is_stream: bool = False, **query: Any
    ) -> Steps[httpx.Response]:
        fields = yield Work(lambda: body.as_json() | {"stream": is_stream})
        request = yield Work(lambda: self._request("POST", path, fields, **query))
        try:
            return (yield from self._send(request, is_stream))
        except VlplatError as error:
            body.name_files(error, fields)
            raise


def _key_path(name: str) -> str:
    return f"/v1/keys/{quote(name, safe='').replace('.', '%2E')}"
