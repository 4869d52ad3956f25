"""The commands and their options. Each imports its work only when it runs, which keeps `--help` quick."""

import gc
import io
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from vlplat.cli import flags, keys, servers
from vlplat.cli.apply.command import apply, export
from vlplat.cli.batch.command import batch
from vlplat.cli.bench.command import bench
from vlplat.cli.flags import AsJson, Name, Ref, RefFlag, as_path, one_model, with_flags
from vlplat.cli.logs import logs
from vlplat.cli.manage import rollout, running
from vlplat.cli.read.command import read
from vlplat.cli.terminal import say
from vlplat.cli.usage.command import usage
from vlplat.cli.vllm.command import VllmCommand
from vlplat.protocol.errors import VlplatError

app = typer.Typer(
    help="Serve vision-language models. Start with: vlplat launch REF",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"vlplat {version('vlplat')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
    ca_cert: flags.CaCert = None,
) -> None:
    pass


@with_flags(flags.LAUNCH)
def launch(ref: Ref = None, model: RefFlag = None, *, as_json: AsJson = False, **options: Any) -> None:
    """Download, load and serve a model, starting a local server if none runs."""
    from vlplat.cli.launch import launch

    model = as_path(one_model("launch", ref, model))
    launch(model, options.pop("name"), flags.given(options, flags.LAUNCH), as_json)


@with_flags(flags.LAUNCH)
def plan(
    ref: Ref = None,
    model: RefFlag = None,
    assume: Annotated[
        str | None, typer.Option(metavar="DEVICES", help="Other hardware, like cuda:0=24GiB,cuda:1=24GiB.")
    ] = None,
    *,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Show where a launch would put a model, and whether it fits. No weight is read."""
    from vlplat.cli.plan import plan

    model = as_path(one_model("plan", ref, model))
    del options["name"]  # it is taken so that a launch can be planned as it is typed
    raise typer.Exit(0 if plan(model, flags.given(options, flags.LAUNCH), assume, as_json) else 1)


@with_flags(flags.REQUEST)
def chat(
    name: Name,
    prompt: Annotated[
        str | None, typer.Argument(help="What to ask. Without it, a conversation starts.")
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="An image, a PDF or a video, as a file or a URL; repeatable."),
    ] = None,
    *,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the whole reply, with its tool calls, boxes and usage.")
    ] = False,
    inspect: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="First write there the prompt and the pictures that the model gets."
        ),
    ] = None,
    **options: Any,
) -> None:
    """Send a running model one prompt, or chat with it."""
    from vlplat.cli.chat.options import read_options
    from vlplat.cli.chat.session import chat

    chat(name, prompt, image or [], read_options(options), as_json, inspect)


Local = Annotated[
    bool, typer.Option("--local", help="On this machine alone, and not on the server's workers.")
]


def models(as_json: AsJson = False, is_local: Local = False) -> None:
    """Show the catalogue, and the downloads with the disk that they take."""
    from vlplat.cli.catalogue import show_catalogue

    show_catalogue(as_json, is_local)


def rm(
    ref: Annotated[str, typer.Argument(metavar="REF", help="A download, as `vlplat models` lists it.")],
    as_json: AsJson = False,
    is_local: Local = False,
) -> None:
    """Delete a download on every worker, unless it is in use. Other programs share Hugging Face's cache."""
    from vlplat.cli.catalogue import remove

    remove(ref, is_local, as_json)


@with_flags({"revision": flags.LAUNCH["revision"]})
def pull(ref: Ref = None, model: RefFlag = None, **options: Any) -> None:
    """Download a model to this machine without launching it."""
    from vlplat.cli.catalogue import pull

    pull(one_model("pull", ref, model), options["revision"])


def doctor(as_json: AsJson = False) -> None:
    """Show versions, devices, kernels and what is wrong, ready for a bug report."""
    from vlplat.cli.doctor import doctor

    raise typer.Exit(0 if doctor(as_json) else 1)


for command in (
    *(launch, plan, chat, running.list_models, running.terminate, logs, models, pull, rm, doctor),
    *(rollout.update, rollout.drain, rollout.workers),
    *(running.scale, running.events, usage, running.shutdown),
    *(apply, export),
    *(servers.serve, servers.supervisor, servers.worker, servers.gateway, servers.token, batch, read, bench),
):
    if command in (launch, plan, servers.serve):
        app.command(
            cls=VllmCommand, epilog="It also takes the flags of `vllm serve`: see docs/migrating.md."
        )(command)
    else:
        app.command("list" if command is running.list_models else None)(command)
app.add_typer(keys.app, name="keys")


def main() -> None:
    if os.getpid() == 1:  # asked here too, since the import would slow `--help`
        from vlplat.system import leave_init_behind

        leave_init_behind()
    gc.set_threshold(20_000)  # at the usual 700, importing is interrupted by hundreds of collections
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an answer may hold characters that the console lacks
    try:
        app(prog_name="vlplat")
    except VlplatError as error:
        say(f"Error: {error}")
        sys.exit(1)
