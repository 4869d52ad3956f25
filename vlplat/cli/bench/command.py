"""The command's options. It imports its work only when it runs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from vlplat.cli.flags import AsJson, CaCert

WorkloadName = StrEnum("WorkloadName", ["single", "follow-up", "crowd", "album", "text"])


def bench(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="The model. Default: the server's only one.")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="An OpenAI base URL. Default: VLPLAT_ENDPOINT."),
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Default: VLPLAT_API_KEY, for VLPLAT_ENDPOINT alone.")
    ] = None,
    ca_cert: CaCert = None,
    workload: Annotated[
        list[WorkloadName] | None,
        typer.Option(
            metavar="NAME",
            help="single (one client), follow-up (later turns of a chat), crowd (many clients, new images), "
            "album (many clients, repeated images) or text; repeatable. Default: all.",
        ),
    ] = None,
    clients: Annotated[int, typer.Option(min=1, help="Requests open at once in crowd, album and text.")] = 8,
    requests: Annotated[
        int | None, typer.Option(min=1, help="In each workload. Default: 2 for each client, and at least 6.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="An answer's length. Default: by the workload.")
    ] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Send variations of this in place of drawings; repeatable."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure the latency and throughput of this server, or of any OpenAI-compatible one."""
    from vlplat.cli.bench.run import Options, run

    names = [str(each) for each in dict.fromkeys(workload or WorkloadName)]
    options = Options(name, url, api_key, names, clients, requests, max_tokens, image or [])
    raise typer.Exit(0 if run(options, as_json) else 1)
