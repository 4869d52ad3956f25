"""`vlplat list`, `terminate`, `scale`, `events` and `shutdown`."""

import time
from typing import Annotated

import typer

from vlplat.cli import local_server
from vlplat.cli.flags import AsJson, Name
from vlplat.cli.terminal import print_json, print_table, printable, say
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError

_STOP_SECONDS = 30.0


def list_models(as_json: AsJson = False) -> None:
    """Show the launched models."""
    with local_server.connect() as client:
        models = client.list_models()
    if as_json:
        print_json([model.model_dump() for model in models])
    elif models:
        rows = []
        for model in models:
            replicas = f"{model.ready_replicas}/{model.replicas}"
            devices = ",".join(sorted(set(model.device_map.values())))
            devices += f" (tp {len(model.ranks)})" if model.ranks else ""
            placed = (model.backend, devices, model.dtype, model.context_length)
            rows.append([model.id, model.status, replicas, *(str(c or "-") for c in placed), model.source])
        print_table(("NAME", "STATUS", "REPLICAS", "BACKEND", "DEVICE", "DTYPE", "CONTEXT", "SOURCE"), rows)
        for model in (model for model in models if model.error):
            say(f"{model.id}: {model.error}")
        for model in models:
            if update := model.update:
                doing = "undoing the update" if update.is_reverting else "updating"
                say(
                    f"{model.id}: {doing} to {update.source} ({update.ready_replicas}/{update.replicas} new)."
                )
    else:
        say("No model is running. `vlplat launch REF` starts one; `vlplat models` lists some.")


def terminate(name: Name) -> None:
    """Stop a model, or cancel its launch, and free its name and memory."""
    with local_server.connect() as client:
        client.terminate(name)
    say(f"Terminated {name}.")


def scale(
    name: Name,
    count: Annotated[int | None, typer.Argument(metavar="REPLICAS", min=1, help="How many to run.")] = None,
    replicas: Annotated[int | None, typer.Option(min=1, help="The same.")] = None,
) -> None:
    """Change how many replicas a running model has."""
    if (count is None) == (replicas is None):
        raise VlplatError("Give one number: vlplat scale NAME REPLICAS.")
    with local_server.connect() as client:
        model = client.scale(name, count or replicas or 1)
    say(f"{name} has {model.ready_replicas} replica{'s' * (model.ready_replicas != 1)}.")


def events(name: Name, as_json: AsJson = False) -> None:
    """Show what has happened to a model: its launch, its scaling, and how each replica ended."""
    with local_server.connect() as client:
        found = client.events(name)
    if as_json:
        print_json([event.model_dump() for event in found])
        return
    for event in found:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.event_ts))
        where = f" [{event.replica_id[:6]} on {event.worker}]" if event.replica_id else ""
        print(printable(f"{when} {event.event_type}{where} {event.event_content}"))


def shutdown(
    keep: Annotated[
        bool, typer.Option("--keep", help="Keep the models, so that the next start loads them.")
    ] = False,
) -> None:
    """Terminate every model and stop the server."""
    from vlplat import system

    with local_server.connect() as client:
        if not local_server.is_running(client):
            say(f"No server is running at {client.endpoint}.")
            return
        pid = client.shutdown(keep=keep)
        deadline = time.monotonic() + _STOP_SECONDS
        while local_server.is_running(client):
            if time.monotonic() > deadline:
                raise VlplatError(f"The server at {client.endpoint} still answers. See `vlplat logs`.")
            time.sleep(0.1)
        # Its replicas may still be draining, and until it has gone no other can have its home.
        server = system.vlplat_process(pid) if local_server.is_local(client) else []
        if not system.wait_for_ends(server, settings.drain_timeout() + _STOP_SECONDS):
            raise VlplatError(f"The server, process {pid}, has not ended. See `vlplat logs`.")
    say("The server has stopped.")
