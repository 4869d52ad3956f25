"""From one row to what its line says."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any, TypeVar

import httpx

from vlplat.cli.batch.inputs.messages import has_system, located
from vlplat.cli.batch.inputs.openai_requests import CHAT, TASKS, BatchRequest
from vlplat.cli.batch.inputs.row import Row
from vlplat.cli.batch.outputs.column_names import BESIDES_TEXT
from vlplat.cli.batch.outputs.openai_output import outcome_of
from vlplat.cli.chat.options import in_flags
from vlplat.client import errors
from vlplat.client.async_client import AsyncClient
from vlplat.client.chat.reply import Reply, cut_off_in_thought, looped
from vlplat.client.chat.request import messages
from vlplat.client.media import file_options
from vlplat.client.steps import LIMIT_PAUSE, Send, Steps, Work, call, read
from vlplat.protocol.api.openai import Count
from vlplat.protocol.chat import Json
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import RATE_LIMITED
from vlplat.protocol.launch import Task

T = TypeVar("T")

_OF_THE_SERVER = (401, 403, 404, 429, 503)  # they say nothing of a row


class BatchClient(AsyncClient):
    @call
    def post(self, path: str, body: Callable[[], Json]) -> Steps[httpx.Response]:
        """A body as it is written. The refusal of one is returned, as an answer is."""
        request = yield Work(lambda: self._request("POST", path, body()))
        response: httpx.Response = yield Send(request, False)
        return (yield from self._send(request)) if response.status_code in _OF_THE_SERVER else response


def task_of(row: Row) -> Task:
    return TASKS[row.request.url] if row.request else "chat"


async def ask(client: BatchClient, model: str, row: Row, options: Json) -> Json:
    """Raises only what would fail every row."""
    if row.problem:
        return _outcome(None, VlplatError(row.problem, code="invalid_row"))
    reply = None
    try:
        if row.request:
            return _as_response(await _post(client, row.request.url, model, row, row.request))
        reply = await _when_free(lambda: client.chat(model, **_arguments(row, options)))
        return _outcome(reply, None) | _parsed(reply, options)
    except VlplatError as error:
        if not (reply or _is_about(row, error)):
            raise
        return _outcome(reply, _reworded(error, row, options))


async def count(client: BatchClient, model: str, row: Row, options: Json) -> Count | VlplatError | None:
    """The prompt's tokens, or why the row would fail. None for a url that has no count."""
    if row.problem:
        return VlplatError(row.problem, code="invalid_row")
    try:
        if not row.request:
            return await _when_free(lambda: client.count(model, **_arguments(row, options)))
        if row.request.url != CHAT:
            return None
        response = await _post(client, "/v1/chat/count", model, row, row.request)
        return read(Count, response) if response.is_success else errors.from_response(response)
    except VlplatError as error:
        if not _is_about(row, error):
            raise
        return _reworded(error, row, options)


async def _when_free(send: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await send()
        except errors.BusyError as error:
            if error.code == RATE_LIMITED:
                await asyncio.sleep(LIMIT_PAUSE)
            elif error.code != "queue_full":  # that one passes
                raise


def _arguments(row: Row, options: Json) -> Json:
    """What a row says itself stands."""
    own: Json = {name: value for name, value in (("pages", row.pages), ("system", row.system)) if value}
    if has_system(row.messages):
        own["system"] = None
    prompt = {"prompt": row.turns()} if row.messages else {"prompt": row.question, "images": row.sources()}
    return file_options.with_shared(own, options, row.kinds()) | prompt


async def _post(
    client: BatchClient, path: str, model: str, row: Row, request: BatchRequest
) -> httpx.Response:
    def body() -> Json:
        turns: Any = request.body.get("messages")
        if turns and isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns):
            return request.body | {"model": model, "messages": messages(located(turns, row.folder), (), {})}
        return request.body | {"model": model}

    return await _when_free(lambda: client.post(path, body))


def _as_response(response: httpx.Response) -> Json:
    try:
        known = {"status_code": response.status_code, "request_id": errors.id_of(response)}
        return outcome_of(known | {"body": response.json()})
    except (ValueError, LookupError, AttributeError) as error:
        raise errors.unexpected(response) from error


def _parsed(reply: Reply, options: Json) -> Json:
    """Raises where the reply is no answer."""
    if reply.loop and (reply.loop.within or not reply.text.strip()):
        raise looped()
    if error := cut_off_in_thought(reply):
        raise error if "schema" in options else VlplatError(error.message, code="empty_answer")
    if reply.raw["choices"][0]["message"].get("tool_calls"):
        if reply.finish_reason == "length":
            raise VlplatError("The tool call was cut off. Raise --max-tokens.", code="answer_cut_off")
        return {}
    parsed = {"parsed": reply.parsed} if "schema" in options else {}
    if not reply.text.strip():
        cause, fix = "ended its turn", "Ask in other words: in its row, or in a job with another --out."
        if reply.finish_reason == "length":
            cause, fix = "ran out of tokens", "Raise --max-tokens."
        raise VlplatError(f"The model {cause} before it wrote an answer. {fix}", code="empty_answer")
    return parsed


def _is_about(row: Row, error: VlplatError) -> bool:
    """Any other error would fail every row alike, so it stops the job."""
    return errors.is_about_input(error) or (bool(row.pages) and error.param == "pages")


def _reworded(error: VlplatError, row: Row, options: Json) -> VlplatError:
    if not row.request:
        said = in_flags(error, options)
        error.message = said.replace("--pages", "pages") if row.pages else said  # there it is a column
    return error


def _outcome(reply: Reply | None, error: VlplatError | None) -> Json:
    return {
        "text": reply.text if reply else None,
        "finish_reason": reply.finish_reason if reply else None,
        "usage": asdict(reply.usage) if reply else None,
        "error": {"code": error.code, "message": error.message} if error else None,
        "request_id": reply.request_id if reply else error and error.request_id,
        **(_besides_text(reply.raw["choices"]) if reply else {}),
    }


def _besides_text(choices: list[Json]) -> Json:
    first = choices[0] | choices[0]["message"]
    found = {name: first[name] for name in BESIDES_TEXT if first.get(name) is not None}
    return found | ({"choices": choices} if len(choices) > 1 else {})
