"""`vlplat launch`."""

import json
import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vlplat.cli import local_server
from vlplat.cli.terminal import naming_flags, print_json, say
from vlplat.client.launching import model_ref
from vlplat.client.progress import describe_progress, launch_bar, on_terminal
from vlplat.models.registry import load_registry
from vlplat.protocol import settings
from vlplat.protocol.api.trust import own_endpoint
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import ModelInfo, Progress
from vlplat.protocol.placement import devices_in

_UNDER_WAY = {"CREATING": "starting", "LOADING": "starting", "READY": "running", "IDLE": "running"}

_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "chat": ("chat/completions", {"messages": [{"role": "user", "content": "Say hello."}]}),
    "embed": ("embeddings", {"input": ["A cat."]}),
    "rerank": ("rerank", {"query": "Which is a pet?", "documents": ["A rocket.", "A cat."]}),
}


def launch(ref: str, name: str | None, options: dict[str, Any], as_json: bool) -> None:
    with local_server.connect() as client:
        if not local_server.is_running(client) and local_server.is_local(client):
            load_registry().resolve(model_ref(ref))  # a misspelt name should leave no server behind
            local_server.start(client)
    with local_server.connect() as client:  # anew, since a server that has just started may have TLS
        earlier = {model.id: model.status for model in client.list_models()}
        with naming_flags():
            name = client.start_launch(ref, name=name, **options)
        if state := _UNDER_WAY.get(earlier.get(name, "")):
            say(f"Note: {name} was already {state}. To reload it, run `vlplat update` on it.")
        try:
            with progress_display(name) as show:
                model = client.wait_ready(name, on_progress=show)
        except KeyboardInterrupt:
            say(f"The launch goes on in the server. `vlplat terminate {shlex.quote(name)}` cancels it.")
            raise
        except VlplatError as error:
            if error.code == "launch_failed":
                error.message += f"\n(The log: vlplat logs {shlex.quote(name)})"
            raise
    for notice in model.notices:
        say(f"Note: {notice}")
    if as_json:
        print_json(model.model_dump())
    else:
        print(welcome(model, client.endpoint, bool(settings.api_key())))


def welcome(model: ModelInfo, endpoint: str, has_key: bool) -> str:
    route, fields = _EXAMPLES[model.task or "chat"]
    body = json.dumps({"model": model.id} | fields)
    is_usual = settings.parse_endpoint(endpoint) == own_endpoint()
    program = "vlplat" if is_usual else f"VLPLAT_ENDPOINT={shlex.quote(endpoint)} vlplat"
    chat = f'  {program} chat {shlex.quote(model.id)} --image photo.jpg "What is in this picture?"\n\n'
    key = ' -H "Authorization: Bearer $VLPLAT_API_KEY"' if has_key else ""
    url = shlex.quote(f"{endpoint}/v1/{route}")
    devices = ", ".join(sorted(devices_in(*model.device_map.values())))
    devices += f" as {len(model.ranks)} ranks" if model.ranks else ""
    return (
        f"{model.id} is ready at {endpoint}/v1 "
        f"({model.backend}, {model.dtype} on {devices}, context {model.context_length:,}).\n"
        f"The dashboard is at {endpoint}/\n\n"
        f"{chat if 'messages' in fields else ''}"
        f"  curl {url} -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(body)}"
    )


def progress_display(name: str) -> AbstractContextManager[Callable[[Progress], None]]:
    """A live bar on a terminal."""
    return launch_bar(name) if on_terminal() else nullcontext(progress_lines(name))


def progress_lines(name: str, write: Callable[[str], None] = say) -> Callable[[Progress], None]:
    """A line for each stage and each tenth of a download."""
    last_line: object = None

    def show(state: Progress) -> None:
        nonlocal last_line
        text, share = describe_progress(name, state)
        line = (state.stage, int(share * 10) if state.stage == "downloading" and state.total_bytes else -1)
        if state.stage not in ("pending", "ready") and line != last_line:
            last_line = line
            write(text)

    return show
