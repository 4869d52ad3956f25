"""From models to the file's text, and to the lines of a diff."""

import difflib
import math
from collections.abc import Iterable
from typing import Any

import yaml

from vlplat.protocol.deployments.reading import VERSION, DeclaredModel
from vlplat.protocol.deployments.secrets import SECRET_OPTIONS, hide

_UNITS = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "GB": 10**9, "MB": 10**6}


class _Dumper(yaml.SafeDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> Any:
        """Outside double quotes, Unicode's other line breaks would come back changed."""
        style = '"' if not data.replace("\n", "").isprintable() else "|" if "\n" in data else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_list(self, data: list[str]) -> Any:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def write_file(models: Iterable[DeclaredModel]) -> str:
    entries = {model.name: _hidden(_fields(model)) for model in sorted(models, key=lambda own: own.name)}
    return _dump({"version": VERSION, "models": entries})


def diff_lines(before: DeclaredModel | None, after: DeclaredModel | None) -> list[str]:
    """Of the keys that differ. Each begins with +, - or a space."""
    old, new = (_fields(model) if model else {} for model in (before, after))
    lines = []
    for key in (key for key in old | new if old.get(key) != new.get(key)):
        was, now = (_dump(_hidden({key: own[key]})).splitlines() if key in own else [] for own in (old, new))
        if was == now:  # only a secret differs
            lines += [*(f"-   {line}" for line in was), *(f"+   {line}" for line in now)]
            continue
        changed = list(difflib.unified_diff(was, now, n=1, lineterm=""))[3:]
        if was[:1] == now[:1] and changed[0] != f" {was[0]}":
            changed[:0] = [f" {was[0]}", "@"]
        lines += ["      ..." if line[0] == "@" else f"{line[0]}   {line[1:]}" for line in changed]
    return lines


def _fields(model: DeclaredModel) -> dict[str, Any]:
    fields: dict[str, Any] = {"model": model.model, "replicas": model.replicas} | model.options.given()
    if size := fields.get("kv_cache"):
        fields["kv_cache"] = next((f"{size // n}{unit}" for unit, n in _UNITS.items() if size % n == 0), size)
    return fields


def _hidden(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: list(map(hide, own)) if key in SECRET_OPTIONS else own for key, own in fields.items()}


def _dump(content: dict[str, Any]) -> str:
    return str(yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf))
