"""The options of `vlplat apply` and `export`."""

import sys
from typing import Annotated

import typer

from vlplat.cli import local_server
from vlplat.cli.flags import AsJson


def apply(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="As `vlplat export` writes it; - reads standard input.")
    ],
    prune: Annotated[
        bool, typer.Option("--prune", help="Terminate the models that it does not name.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check it and show the changes, but make none.")
    ] = False,
    stop_first: Annotated[
        bool,
        typer.Option("--stop-first", help="In an update, stop each old replica before the new one loads."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Launch, scale and update models until they are as a YAML file says."""
    from vlplat.cli.apply.run import apply_file

    apply_file(sys.stdin.buffer if file == "-" else file, prune, dry_run, stop_first, as_json)


def export() -> None:
    """Print the launched models as the YAML file that `vlplat apply` takes."""
    with local_server.connect() as client:
        sys.stdout.buffer.write(client.export().encode())  # a file is UTF-8, whatever the console is
