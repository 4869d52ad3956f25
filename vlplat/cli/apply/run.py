"""Showing a file's changes, and their progress while the server makes them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress

from vlplat.cli import local_server
from vlplat.cli.launch import progress_display
from vlplat.cli.terminal import print_json, printable, say
from vlplat.client.client import Client
from vlplat.client.deployments import DeploymentFile, load_file
from vlplat.protocol.deployments.result import ApplyResult
from vlplat.protocol.errors import UnreachableError, VlplatError

_POLL_SECONDS = 0.5


def apply_file(file: DeploymentFile, prune: bool, dry_run: bool, stop_first: bool, as_json: bool) -> None:
    loaded = load_file(file)  # a mistake should leave no server behind
    with local_server.connect() as client:
        if not dry_run and local_server.is_stopped(client):
            local_server.start(client)
        result = plan = client.apply(loaded, prune=prune, dry_run=True, stop_first=stop_first)
        if not as_json:
            print(printable(plan.diff), end="", flush=True)
        for notice in plan.notices:
            say(f"Note: {notice}")
        if plan.changes and not dry_run:
            result = _follow(client, plan, lambda: client.apply(loaded, prune=prune, stop_first=stop_first))
    if result.diff != plan.diff:
        say(f"The models changed meanwhile, so this is what was done:\n{result.diff}")
    if as_json:
        print_json(result.model_dump() | {"dry_run": dry_run})
    elif count := len(result.changes):
        say(f"{'Would make' if dry_run else 'Made'} {count} change{'s' * (count != 1)}.")
    else:
        say("Nothing to change.")


def _follow(client: Client, plan: ApplyResult, apply: Callable[[], ApplyResult]) -> ApplyResult:
    outcome, names = Future[ApplyResult](), {change.name for change in plan.changes}

    def run() -> None:
        try:
            outcome.set_result(apply())
        except Exception as error:  # noqa: BLE001 (raised below)
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # an executor's thread would outlast Ctrl-C
    try:
        while not wait([outcome], _POLL_SECONDS).done:
            with suppress(VlplatError):  # the outcome tells of it
                for model in (model for model in client.list_models() if model.id in names):
                    if model.update or model.status in ("CREATING", "LOADING"):
                        with progress_display(model.id) as show:
                            (client.wait_updated if model.update else client.wait_ready)(
                                model.id, on_progress=show
                            )
    except KeyboardInterrupt:
        say("The server goes on with the changes. `vlplat list` shows how far it has come.")
        raise
    if isinstance(outcome.exception(), UnreachableError):
        say("The server was lost, and may have made some of the changes. Apply the file again for the rest.")
    return outcome.result()
