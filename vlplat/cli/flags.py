"""The arguments and flags that several commands share."""

import inspect
import os
from collections.abc import Callable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import typer

from vlplat.protocol.chat import ReasoningEffort
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.launch import OPTIONS, LaunchFields, flag_of

Command = TypeVar("Command", bound=Callable[..., None])
Flags = Mapping[str, tuple[Any, object]]  # by a parameter's name, its annotation and its default

Name = Annotated[str, typer.Argument(metavar="NAME", help="The model's name, as `vlplat list` shows it.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Detail = StrEnum("Detail", ["low", "high", "auto", "original"])
Effort = StrEnum("Effort", ["none", *get_args(ReasoningEffort)])  # type: ignore[misc]


REF_HELP = "An entry of `vlplat models`, a hub id (with :Q8_0 or :FILE for GGUF), a folder or a .gguf file."
Ref = Annotated[str | None, typer.Argument(metavar="REF", help=REF_HELP)]
RefFlag = Annotated[str | None, typer.Option("--model", "-m", metavar="REF", help="The same.")]


def _trust(path: str | None) -> None:
    if path:
        os.environ["VLPLAT_CA_CERT"] = path  # where every client of this process looks


CaCert = Annotated[
    str | None,
    typer.Option(
        "--ca-cert", metavar="FILE", callback=_trust, help="A CA to trust for https. Default: VLPLAT_CA_CERT."
    ),
]


def one_model(command: str, ref: str | None, model: str | None) -> str:
    if bool(ref) == bool(model):
        raise VlplatError(f"Name one model: vlplat {command} REF. `vlplat models` lists the catalogue.")
    return ref or model or ""


def as_path(ref: str) -> str:
    """A GGUF file in or below the working folder would be taken for an alias or a hub id."""
    return str(Path(ref).absolute()) if ref.endswith(".gguf") and Path(ref).is_file() else ref


def with_flags(flags: Flags) -> Callable[[Command], Command]:
    """A command gets them in its `**options`. Its help lists them before its keyword-only parameters."""

    def add(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
            for name, (annotation, default) in flags.items()
        ]
        vars(command)["__signature__"] = inspect.Signature(sorted(added + own, key=lambda each: each.kind))
        return command

    return add


def _flag(kind: Any, help: str, *names: str, default: object = None, **settings: Any) -> tuple[Any, object]:
    return Annotated[kind, typer.Option(*names, help=help, **settings)], default


def _launch_flag(name: str) -> tuple[Any, object]:
    """It only parses. `LaunchOptions` checks the value, as it does for every caller."""
    option, hint = OPTIONS[name].metadata, LaunchFields.__annotations__[name]
    kind: Any = next((kind for kind in (bool, int, float) if kind in (hint, *get_args(hint))), str)
    is_list = isinstance(OPTIONS[name].default, tuple)
    kind, default = (list[str], None) if is_list else (option.get("cli_type", kind), OPTIONS[name].default)
    return _flag(kind, option["description"], flag_of(name), default=default, metavar=option.get("metavar"))


LAUNCH: Flags = {
    "name": _flag(str, "The name to serve it under."),
    "replicas": _flag(int, "Copies to run, spread over the workers.", min=1),
    **{name: _launch_flag(name) for name in OPTIONS},
}
# Those of `chat` and `batch`. All but the last are named as their options in the SDK.
REQUEST: Flags = {
    "schema": _flag(Path, "A JSON schema that answers are held to.", metavar="FILE"),
    "system": _flag(str, "A system prompt."),
    "detail": _flag(Detail, "low is quicker, and sees less."),
    "pages": _flag(str, "Of each PDF or TIFF, like 1-3,7,10-.", metavar="RANGES"),
    "fps": _flag(float, "Frames to take from each second of a video."),
    "nframes": _flag(int, "Frames to take from a video in all.", min=1),
    "video_start": _flag(float, "Leave out a video before this.", metavar="SECONDS"),
    "video_end": _flag(float, "Leave out a video after this.", metavar="SECONDS"),
    "max_tokens": _flag(int, "The most tokens in an answer, its thought included.", min=1),
    "reasoning_effort": _flag(Effort, "How long a model thinks; none turns that off."),
    "thinking_budget": _flag(int, "Tokens after which a model's thought is closed.", min=-1),
    "max_image_tokens": _flag(int, "Tokens shared by a request's images.", min=1),
    "temperature": _flag(float, "0 always takes the likeliest token."),
    "stop_on_loop": _flag(bool, "End an answer that has begun to repeat itself.", "--stop-on-loop"),
    "fields": _flag(
        list[str], "Any other field of the request, like seed=7; repeatable.", "--set", metavar="NAME=JSON"
    ),
}


def given(options: Mapping[str, Any], flags: Flags) -> dict[str, Any]:
    """Those that are not at their defaults."""
    return {name: value for name, value in options.items() if value != flags[name][1]}
