"""A command that takes vLLM's flags, by rewriting them as its own before it parses them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from typer.core import TyperCommand

from vlplat.cli.terminal import printable, say
from vlplat.cli.vllm import values
from vlplat.cli.vllm.table import FLAGS, SAME_VALUES, Takes
from vlplat.cli.vllm.words import CommandLine, TypedFlag, split
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.launch import OPTIONS

_HELP = ("--help", "-h")
_OF_SERVERS = {"--host": "host", "--port": "port", "--tls-cert": "tls_cert", "--tls-key": "tls_key"}
_TYPED = "vllm flags"  # in a context's `meta`


class VllmCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [own for own in self.params if own.param_type_name == "option"]
        takes: dict[str, Takes] = dict.fromkeys(_OF_SERVERS, "value")
        takes.update(dict.fromkeys(_HELP, "nothing"))
        for own in options:
            takes |= dict.fromkeys(own.opts, "nothing" if getattr(own, "is_flag", False) else "value")
        line = split(args, takes)
        if any(flag.name in _HELP for flag in line.flags):
            return super().parse_args(ctx, ["--help"])
        translation = _Translation(self.name or "", {own.name or "": own.opts[0] for own in options}, line)
        for note, flags in translation.notes.items():
            text = note.replace("is not needed", "are not needed") if len(flags) > 1 else note
            say(f"Note: {', '.join(flags)} {text}")
        if problems := translation.problems:
            ctx.fail(printable("\n  ".join(["Change these:"] * (len(problems) > 1) + problems)))
        ctx.meta[_TYPED] = [flag.name for flag in line.flags]
        return super().parse_args(ctx, [*translation.words, "--", *line.arguments])

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except VlplatError as error:
            error.message = as_typed(error.message, ctx.meta)
            raise


def as_typed(message: str, meta: Mapping[str, Any]) -> str:
    """With vLLM's name for each option that was given so. `meta` is the command's context's."""
    for name in SAME_VALUES.keys() & set(meta[_TYPED]):
        message = re.sub(rf"{SAME_VALUES[name]}(?![\w-])", name, message)
    return message


class _Translation:
    def __init__(self, command: str, own: Mapping[str, str], line: CommandLine) -> None:
        """`own` has the command's flags, by their parameters' names."""
        self.words, self.problems = list[str](), list(line.problems)
        self.notes: dict[str, list[str]] = {}  # each with its flags
        self._command, self._own = command, own
        self._ours = {flag.name: flag.values for flag in line.flags if flag.name not in FLAGS}
        self._options: dict[str, tuple[Any, str]] = {}  # each with the flag that it came from
        self._defaults: dict[str, Any] = {}
        for flag in (flag for flag in line.flags if flag.name not in FLAGS):
            if flag.name in _OF_SERVERS and _OF_SERVERS[flag.name] not in own:
                self._is_for_servers(flag.name)
            else:
                self.words += [flag.name, *flag.values]
        for name in dict.fromkeys(flag.name for flag in line.flags if flag.name in FLAGS):
            try:
                self._take(name, _read([flag for flag in line.flags if flag.name == name]))
            except ValueError as error:
                self.problems.append(f"{name}: {error}")
        if not (line.arguments or self._ours.keys() & {"--model", "-m"}):
            self.problems += (
                f"{flag.name}: it takes all the words after it, so no model is named. Write the model first."
                for flag in line.flags
                if len(flag.values) > 1 and FLAGS[flag.name].takes == "values"
            )
        elif command == "serve":
            self._require_key()
        self.words += self._translated()

    def _take(self, name: str, meaning: values.Meaning) -> None:
        if meaning.options.keys() - self._own.keys():
            self._is_for_servers(name)
            return
        if meaning.note:
            self.notes.setdefault(meaning.note, []).append(name)
        self._defaults |= meaning.defaults
        for option, given in meaning.options.items():
            value, flag = _checked(option, given), self._own[option]
            earlier, rival = self._options.get(option, (value, ""))
            if not isinstance(value, list) and self._ours.get(flag, [str(value)]) != [str(value)]:
                raise ValueError(f"{flag} sets the same. Keep one of them.")
            if earlier != value:
                raise ValueError(f"{rival} sets the same. Keep one of them.")
            self._options[option] = value, name

    def _is_for_servers(self, name: str) -> None:
        if self._command == "plan":
            self.notes.setdefault("is not needed: a plan starts no server.", []).append(name)
        else:
            self.problems.append(
                f"{name}: it sets up a server. Write `vlplat serve` in place of `vlplat launch`."
            )

    def _require_key(self) -> None:
        """The server would refuse it too, but only once all else was right."""
        from vlplat.protocol.keys import own_key

        if "api_key" not in self._options and (key := os.environ.get("VLLM_API_KEY", "").strip()):
            self._options["api_key"] = [key], "VLLM_API_KEY"
        [host] = self._ours.get("--host", [settings.DEFAULT_HOST])
        if not (settings.is_loopback(host) or "api_key" in self._options or own_key()):
            self.problems.append(f"--host: other machines could reach {host}. Add --api-key KEY.")

    def _translated(self) -> Iterator[str]:
        options = {name: value for name, value in self._defaults.items() if self._own[name] not in self._ours}
        options |= {name: value for name, (value, _) in self._options.items()}
        if (
            "kv_cache" in options
            and (ranks := str(options.get("tp", self._ours.get("--tp", "1")[0]))).isdecimal()
        ):
            options["kv_cache"] *= int(ranks)
        for name, value in options.items():
            yield from (f"{self._own[name]}={own}" for own in (value if isinstance(value, list) else [value]))


def _read(repeats: Sequence[TypedFlag]) -> values.Meaning:
    """The last of a flag's values counts, and dotted keys add up."""
    flag = FLAGS[repeats[0].name]
    if flag.takes != "object":
        return flag.read(*repeats[-1].values)
    whole: dict[str, Any] = {}
    for own in repeats:
        text, branch = " ".join(own.values), whole
        if not own.keys:
            whole = values.json_object(text)
            continue
        for key in own.keys[:-1]:
            if not isinstance(branch.get(key), dict):
                branch[key] = {}
            branch = branch[key]
        branch[own.keys[-1]] = values.scalar(text)
    return flag.read(whole)


def _checked(option: str, value: Any) -> Any:
    """As the server will check it, so that every fault is told in one go."""
    if option not in OPTIONS or option == "chat_template":
        return value
    from pydantic import ValidationError

    from vlplat.protocol.models import LaunchOptions

    try:
        return LaunchOptions.model_validate({option: value}).model_dump(mode="json")[option]
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ValueError(f"it cannot be {str(value)[:80]}. {reason}.") from error
