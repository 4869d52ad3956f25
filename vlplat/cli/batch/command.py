"""The command's options. It imports its work only when it runs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Detail(StrEnum):
    LOW = "low"
    HIGH = "high"
    AUTO = "auto"


def batch(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The model's name, as `vlplat list` shows it.")],
    source: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="A folder of images and PDFs, or a JSONL or CSV of questions."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="JSONL. If it exists, the job goes on from it.")],
    prompt: Annotated[str | None, typer.Option(help="The question, where INPUT has only images.")] = None,
    image_dir: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where the rows' images are. Default: beside INPUT.")
    ] = None,
    schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON schema for the answers.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    detail: Annotated[Detail | None, typer.Option(help="low is quicker, and sees less.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The most tokens in an answer.")] = None,
    max_image_tokens: Annotated[
        int | None, typer.Option(min=1, help="Tokens shared by a row's images.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="0 always takes the likeliest token.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, help="Requests open at once. Default: 32 for each replica.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="Of an INPUT that is not Unicode, like cp1252 or gbk.")
    ] = None,
) -> None:
    """Answer a folder of images or a file of questions. Run it again to resume."""
    from vlplat.cli.batch.job import read_schema, run
    from vlplat.cli.batch.rows import read_rows

    options = {
        "schema": read_schema(schema) if schema else None,
        "system": system,
        "detail": detail,
        "max_tokens": max_tokens,
        "max_image_tokens": max_image_tokens,
        "temperature": temperature,
    }
    given = {option: value for option, value in options.items() if value is not None}
    raise typer.Exit(
        0 if run(name, read_rows(source, prompt, image_dir, encoding), out, given, concurrency) else 1
    )
