"""From the file's text to checked models."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from vlplat.protocol.api.validation import validate
from vlplat.protocol.deployments.nodes import YamlNode, mistake, read_nodes
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.launch import OPTIONS, flag_of
from vlplat.protocol.models import LaunchOptions, check_name

VERSION = 1
MOST_MODELS = 1000
_KEYS = ("model", "replicas", *OPTIONS)
_LISTS = {name for name, option in OPTIONS.items() if isinstance(option.default, tuple)}
_NULLS = ("null", "Null", "NULL", "~")
_NO_MODELS = "models: {}"
_FIRST_LINES = f"Begin it with `version: {VERSION}` and `models:`, as `vlplat export` does."


class _EntryFields(LaunchOptions):
    model: str = Field(min_length=1, max_length=4096)
    replicas: int = Field(1, ge=1, le=10_000)


@dataclass(frozen=True)
class DeclaredModel:
    name: str
    model: str
    replicas: int
    options: LaunchOptions

    @property
    def names(self) -> set[str]:
        """That requests may use."""
        return {self.name, *self.options.aliases}


@dataclass(frozen=True)
class FileEntry:
    """One model as it is written. Numbers and truth values are still text."""

    name: str
    line: int
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)

    def mistake(self, key: str | None, message: str) -> VlplatError:
        return mistake(self.lines.get(key or "", self.line), message)

    def check(self, replaced: Mapping[str, Any]) -> DeclaredModel:
        try:
            fields = validate(self.values | dict(replaced), _EntryFields)
        except VlplatError as error:
            raise self.blame(error, None) from None
        options = LaunchOptions(**{name: getattr(fields, name) for name in OPTIONS})
        return DeclaredModel(self.name, fields.model, fields.replicas, options)

    def blame(self, error: VlplatError, otherwise: str | None) -> VlplatError:
        """On the line of the option that the error is about, or whose flag it names first."""
        flags = {flag_of(key): key for key in self.values if key in OPTIONS}
        named = [flags[flag] for flag in re.findall(r"--[a-z-]+", error.message) if flag in flags]
        keys = (re.split(r"\W", error.param or "")[0], *named, otherwise)
        return self.mistake(next((key for key in keys if key in self.lines), None), error.message)


def read_entries(text: str) -> list[FileEntry]:
    root = read_nodes(text)
    if root is None:
        raise mistake(1, f"The file is empty. {_FIRST_LINES}")
    if not isinstance(top := root.value, dict) or "version" not in top:
        raise mistake(root.line, f"The file has no version. {_FIRST_LINES}")
    if top["version"].value != str(VERSION):
        raise mistake(
            top["version"].line,
            f"This vlplat reads version {VERSION} of the file. Write that, or upgrade vlplat.",
        )
    _check_keys(
        top,
        ("version", "models"),
        "The file has only `version` and `models`, so indent what belongs under those.",
    )
    models = top.get("models", YamlNode("", root.line))
    if not isinstance(models.value, dict):
        raise mistake(
            models.line,
            f"Under `models:`, write each as `NAME:` with its options below. For none, write `{_NO_MODELS}`.",
        )
    if len(models.value) > MOST_MODELS:
        raise mistake(models.line, f"The file has more than {MOST_MODELS:,} models. Split it.")
    return [_entry(name, node) for name, node in models.value.items()]


def check_names(entries: Collection[FileEntry], models: Collection[DeclaredModel]) -> None:
    owners = {entry.name: entry for entry in entries}
    for entry, model in zip(entries, models, strict=True):
        for alias in model.options.aliases:
            if (other := owners.setdefault(alias, entry)) is not entry:
                message = f"{other.name}, on line {other.line}, answers to {alias} too. Leave one out."
                raise entry.mistake("aliases", message)


def _entry(name: str, node: YamlNode) -> FileEntry:
    try:
        check_name(name)
    except VlplatError:
        message = f"{name[:80]!r} cannot name a model. Choose a short name with no slash."
        raise mistake(node.line, message) from None
    if isinstance(node.value, dict):
        _check_keys(
            node.value,
            _KEYS,
            "The keys are `model`, `replicas`, and the options of `vlplat launch` with underscores.",
        )
    if not isinstance(node.value, dict) or "model" not in node.value:
        raise mistake(node.line, f"{name} needs a line `model: REF`, indented below it.")
    values = {key: _value(key, own) for key, own in node.value.items()}
    lines = {key: own.line for key, own in node.value.items()}
    return FileEntry(name, node.line, {key: own for key, own in values.items() if own is not None}, lines)


def _check_keys(fields: dict[str, YamlNode], known: Collection[str], advice: str) -> None:
    for key in (key for key in fields if key not in known):
        near = difflib.get_close_matches(
            key[:80].lower().lstrip("-").replace("-", "_"), known, n=1, cutoff=0.7
        )
        guess = f"Did you mean {near[0]}?" if near else advice
        raise mistake(fields[key].line, f"There is no key {key[:80]!r}. {guess}")


def _value(key: str, node: YamlNode) -> Any:
    if node.is_plain and node.value in _NULLS:
        return None
    if key in _LISTS:
        if not isinstance(node.value, list):
            raise mistake(node.line, f"{key} takes a list. Write it like [one, two].")
        return [_text(key, item) for item in node.value]
    if key == "device_map" and isinstance(node.value, dict):
        places = {module: (_text(key, own), own.is_plain) for module, own in node.value.items()}
        return {
            module: int(text) if is_plain and re.fullmatch(r"-?[0-9]{1,18}", text) else text
            for module, (text, is_plain) in places.items()
        }
    return _text(key, node)


def _text(key: str, node: YamlNode) -> str:
    if not isinstance(node.value, str):
        raise mistake(
            node.line, f"{key} needs a single value here. If that has a colon or a bracket, put it in quotes."
        )
    if node.is_plain and not node.value:  # as a variable that was not set leaves it
        raise mistake(node.line, f"{key} has no value. Give one, or remove the line.")
    return node.value
