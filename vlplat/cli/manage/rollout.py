"""`vlplat update`, `drain` and `workers`."""

import shlex
from typing import Annotated, Any

import typer

from vlplat.cli import flags, local_server
from vlplat.cli.flags import AsJson, Name
from vlplat.cli.terminal import naming_flags, print_json, print_table, say, some_of
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.launch import OPTIONS, flag_of

_FLAGS = {name: flag for name, flag in flags.LAUNCH.items() if name != "name"}


@flags.with_flags(_FLAGS)
def update(
    invocation: typer.Context,
    name: Name,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", "-m", metavar="REF", help="The new checkpoint. Without it, its own is read anew."
        ),
    ] = None,
    unset: Annotated[
        list[str] | None,
        typer.Option(metavar="OPTION", help="An option to return to its default, like lora; repeatable."),
    ] = None,
    stop_first: Annotated[
        bool,
        typer.Option(
            "--stop-first", help="Stop each old replica before its replacement loads. Requests may wait."
        ),
    ] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Undo the update that is under way.")] = False,
    *,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Give a running model another checkpoint or other options, while it answers. The rest are kept."""
    from vlplat.cli.launch import progress_display
    from vlplat.protocol.models import Progress

    changes = _changes(invocation, options, unset or [])
    if cancel and (changes or model or stop_first):
        raise VlplatError("--cancel undoes an update, so give it no checkpoint or option.")
    with local_server.connect() as client:
        if cancel:
            client.cancel_update(name)
            say(f"The update of {name} is undone.")
            return
        with naming_flags():
            started = client.start_update(
                name, model and flags.as_path(model), stop_first=stop_first, **changes
            )
        if started.dropped:
            say(f"Note: not kept for the new checkpoint: {', '.join(map(flag_of, started.dropped))}.")
        last, undoing = Progress(), f"`vlplat update {shlex.quote(name)} --cancel`"

        def follow(progress: Progress) -> None:
            nonlocal last
            show(last := progress)

        try:
            with progress_display(name) as show:
                info = client.wait_updated(name, on_progress=follow)
        except KeyboardInterrupt:
            if (last.stage, last.progress) == ("draining", 1):
                say("The update has taken effect. Old replicas stop once their requests have finished.")
            else:
                say(f"The update goes on in the server. {undoing} undoes it.")
            raise
        except VlplatError as error:
            if error.code == "launch_failed":
                error.message += f"\n(The log: vlplat logs {shlex.quote(name)})"
            elif error.code in ("unreachable", "supervisor_unreachable"):
                error.message += "\nThe update is saved, and goes on once the supervisor is back."
            raise
    for notice in info.notices:
        say(f"Note: {notice}")
    if as_json:
        print_json(info.model_dump())
    else:
        print(f"{name} now serves {info.source}" + (f" at {info.commit[:12]}." if info.commit else "."))


def drain(
    worker: Annotated[str, typer.Argument(metavar="WORKER", help="Its name, as `vlplat workers` shows it.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let it take replicas again.")] = False,
) -> None:
    """Move a worker's replicas to the others, and give it no more."""
    with local_server.connect() as client:
        if undo:
            client.undrain(worker)
            say(f"{worker} takes replicas again.")
            return
        undoing = f"`vlplat drain {shlex.quote(worker)} --undo`"
        if models := client.drain(worker, wait=False).models:
            try:
                say(f"Moving off {worker}: {some_of(models)}")
                client.drain(worker)
            except KeyboardInterrupt:
                say(f"The drain goes on in the server. {undoing} ends it.")
                raise
    say(f"{worker} is empty, and can be stopped. It takes no replicas until {undoing}.")


def workers(as_json: AsJson = False) -> None:
    """Show the workers, and the replicas on each."""
    with local_server.connect() as client:
        found = client.workers()
    if as_json:
        print_json([worker.model_dump() for worker in found])
    elif found:
        rows = []
        for own in found:
            status = ("DRAINING" if own.models else "DRAINED") if own.drained else "READY"
            rows.append([own.name, status, own.address, some_of(own.models) or "-"])
        print_table(("NAME", "STATUS", "ADDRESS", "REPLICAS"), rows)
        for own in found:
            if own.drain_error:
                say(own.drain_error)
    else:
        say("No worker has joined. Start one with `vlplat worker --join URL`.")


def _changes(context: typer.Context, options: dict[str, Any], unset: list[str]) -> dict[str, Any]:
    """What was typed counts even at its default, as `--dtype auto` does."""
    sources = {name: context.get_parameter_source(name) for name in options}
    changes = {name: options[name] for name, source in sources.items() if source and source.name != "DEFAULT"}
    by_flag = {flag_of(name): name for name in OPTIONS} | {f"--{name}": name for name in OPTIONS}
    for text in unset:
        if (name := by_flag.get(f"--{text.removeprefix('--')}")) is None:
            raise VlplatError(
                f"--unset {text[:80]}: there is no such option. `vlplat update --help` lists them."
            )
        if changes.get(name) is not None:
            raise VlplatError(f"{flag_of(name)} is both given and unset. Keep one of them.")
        changes[name] = None
    return changes
