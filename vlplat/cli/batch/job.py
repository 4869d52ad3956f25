"""Asking every row that has no answer yet."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from vlplat.cli.batch.answers import Answers, sole_writer
from vlplat.cli.batch.rows import Row
from vlplat.cli.batch.tally import Tally
from vlplat.cli.terminal import say
from vlplat.client.async_client import AsyncClient
from vlplat.client.errors import BusyError, ParseError
from vlplat.client.question import local_path
from vlplat.client.reply import Reply
from vlplat.protocol.chat import Json
from vlplat.protocol.errors import VlplatError

_FOR_EACH_REPLICA = 32


def read_schema(path: Path) -> Json:
    try:
        schema = json.loads(local_path(path).read_bytes())
    except OSError as error:
        raise VlplatError(f"Cannot read the schema {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise VlplatError(f"The schema {path} is not JSON: {error}. Mend it there.") from error
    if not isinstance(schema, dict):
        raise VlplatError(
            f'{path} is not a JSON schema. One begins like {{"type": "object", "properties": ….'
        )
    return schema


def run(model: str, rows: Sequence[Row], out: Path, options: Json, concurrency: int | None) -> bool:
    """Returns whether every row has its answer."""
    path = local_path(out).resolve()
    with sole_writer(path):
        answers = Answers(path, rows, model, options)
        tally = Tally(len(rows), len(rows) - len(answers.pending()))
        try:
            if answers.pending():
                asyncio.run(_ask_all(model, answers, options, concurrency, tally))
        except (VlplatError, KeyboardInterrupt):
            if tally.answered:
                say(f"Stopped at {tally.answered:,} of {len(rows):,}. The same command goes on from there.")
            raise
        answers.settle()
    say(tally.summary(out))
    return not tally.failed


async def _ask_all(
    model: str, answers: Answers, options: Json, concurrency: int | None, tally: Tally
) -> None:
    async def keep_asking(pending: Iterator[tuple[str, Row]]) -> None:
        for key, row in pending:
            outcome = await _ask(client, model, row, options)
            answers.add(key, outcome)
            tally.count(row, outcome["error"])

    async with AsyncClient() as client:
        replicas = (await client.describe(model)).replicas
        answers.settle()  # without a torn line, or the errors of rows that are asked again
        pending = answers.pending()
        count, shared = min(len(pending), concurrency or _FOR_EACH_REPLICA * replicas), iter(pending)
        with tally.showing():
            try:
                async with asyncio.TaskGroup() as askers:
                    for _ in range(count):
                        askers.create_task(keep_asking(shared))
            except* VlplatError as failures:
                stop = failures.exceptions[0]
            else:
                return
        raise stop


async def _ask(client: AsyncClient, model: str, row: Row, options: Json) -> Json:
    if row.problem:
        return _outcome(None, VlplatError(row.problem, code="invalid_row"))
    while True:
        try:
            reply = await client.chat(model, row.question, images=row.sources(), **options)
            break
        except VlplatError as error:
            if _is_about_row(error):
                return _outcome(None, error)
            if not (isinstance(error, BusyError) and error.code == "queue_full"):  # that one passes
                raise
    try:
        parsed = {"parsed": reply.parsed} if "schema" in options else {}
    except ParseError as error:
        return _outcome(reply, error)
    if not reply.text.strip():
        cause = "ran out of tokens" if reply.finish_reason == "length" else "ended its turn"
        message = f"The model {cause} before it wrote an answer. Try other words, or more --max-tokens."
        return _outcome(reply, VlplatError(message, code="empty_answer"))
    return _outcome(reply, None) | parsed


def _is_about_row(error: VlplatError) -> bool:
    """Any other error would fail every row alike, so it stops the job."""
    about_input = (error.param or "messages").startswith(("messages", "images"))
    return error.status in (413, 422, 500) or (error.status == 400 and about_input)


def _outcome(reply: Reply | None, error: VlplatError | None) -> Json:
    return {
        "text": reply.text if reply else None,
        "finish_reason": reply.finish_reason if reply else None,
        "usage": asdict(reply.usage) if reply else None,
        "error": {"code": error.code, "message": error.message} if error else None,
    }
