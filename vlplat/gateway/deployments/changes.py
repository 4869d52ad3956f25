"""The difference between a file and what runs, in an order in which names are free. No I/O happens here."""

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vlplat.models.registry import load_registry
from vlplat.protocol.deployments import secrets
from vlplat.protocol.deployments.reading import DeclaredModel, FileEntry, check_names
from vlplat.protocol.deployments.result import Action
from vlplat.protocol.deployments.writing import diff_lines
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import LaunchOptions, ModelInfo

_SIGNS = {"launch": "+", "scale": "~", "update": "~", "terminate": "-"}


@dataclass(frozen=True)
class Change:
    action: Action
    name: str
    before: DeclaredModel | None
    after: DeclaredModel | None
    entry: FileEntry | None = None

    @property
    def only_frees(self) -> bool:
        is_fewer = self.before and self.after and self.after.replicas < self.before.replicas
        return self.action == "terminate" or bool(self.action == "scale" and is_fewer)

    def diff(self) -> str:
        lines = diff_lines(None if self.action == "launch" else self.before, self.after)
        return "".join(f"{line}\n" for line in [f"{_SIGNS[self.action]} {self.name}: {self.action}", *lines])


@dataclass(frozen=True)
class Difference:
    changes: list[Change]
    unchanged: list[str]
    notices: list[str]


def declared(info: ModelInfo) -> DeclaredModel:
    """What it is meant to be: while it is updated, that is the new launch."""
    meant = info.update if info.update and not info.update.is_reverting else info
    return DeclaredModel(info.id, meant.source, meant.replicas, LaunchOptions.model_validate(meant.options))


def compare(
    entries: Sequence[FileEntry],
    local: Mapping[str, Mapping[str, Any]],
    infos: Sequence[ModelInfo],
    prune: bool,
) -> Difference:
    """`local` has the values that the client took from its own disk, by model and key."""
    running = {info.id: info for info in infos}
    wanted = [_resolve(entry, local.get(entry.name, {}), running.get(entry.name)) for entry in entries]
    check_names(entries, wanted)
    names, found = {model.name for model in wanted}, Difference([], [], [])
    others = [info for info in infos if info.id not in names]
    ended = [info for info in others if prune and info.status != "TERMINATING"]
    for entry, model in zip(entries, wanted, strict=True):
        for other in () if prune else others:
            if taken := model.names & declared(other).names:
                message = (
                    f"{other.id}, which is not in the file, answers to {min(taken)}. "
                    "Terminate it, or give --prune."
                )
                raise entry.mistake(None if model.name in taken else "aliases", message)
        if change := _change(entry, model, info := running.get(model.name)):
            found.changes.append(change)
        elif info:
            found.unchanged.append(model.name)
            if info.update or (info.status != "IDLE" and info.ready_replicas < info.replicas):
                found.notices.append(f"{model.name} is as the file says, but is not yet running in full.")
    found.changes.extend(Change("terminate", info.id, declared(info), None) for info in ended)
    if others and not prune:
        listed = ", ".join(info.id for info in others)
        found.notices.append(f"These are not in the file, and stay unless --prune is given: {listed}.")
    return found


def in_order(changes: Sequence[Change], prunes_first: bool) -> list[Change]:
    """What frees memory comes first. But a model that is pruned serves until the end, where it can."""

    def rank(change: Change) -> int:
        if change.action == "terminate":
            return 0 if prunes_first else 3
        return 1 if change.only_frees else 2

    by_name = {change.name: change for change in sorted(changes, key=rank)}
    holders = {name: change.name for change in changes if change.before for name in change.before.names}
    waits_for = {
        change.name: sorted({holders.get(name, change.name) for name in change.after.names} - {change.name})
        for change in changes
        if change.after
    }
    try:
        graphlib.TopologicalSorter(waits_for).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1][1:]
        entry = by_name[circle[0]].entry
        assert entry
        message = f"{', '.join(circle)} exchange names. Apply a file that takes those aliases away first."
        raise entry.mistake("aliases", message) from None
    ordered, stack = dict[str, Change](), list(reversed(by_name))
    while stack:
        if first := [name for name in waits_for.get(stack[-1], ()) if name not in ordered]:
            stack += first
        else:
            name = stack.pop()
            ordered.setdefault(name, by_name[name])
    return list(ordered.values())


def _resolve(entry: FileEntry, local: Mapping[str, Any], info: ModelInfo | None) -> DeclaredModel:
    replaced = dict(local)
    for key in (key for key in secrets.SECRET_OPTIONS if key in entry.values):
        replaced[key] = secrets.restore(
            entry.values[key], getattr(declared(info).options, key) if info else ()
        )
        if any(secrets.HIDDEN in item for item in replaced[key]):
            message = f"{key} has a hidden secret that no running {entry.name} holds. Write the secret there."
            raise entry.mistake(key, message)
    model = entry.check(replaced)
    refs = {"model": model.model, "lora": model.options.lora, "processor": model.options.processor}
    for key, ref in refs.items():
        if ref and ref.startswith((".", "~")):
            raise entry.mistake(
                key, "Only `vlplat apply` and the SDK know where the file is. Give a whole path."
            )
        try:
            refs[key] = ref and load_registry().resolve(ref).location
        except VlplatError as error:
            raise entry.mistake(key, error.message) from None
    return replace(model, model=refs["model"] or "")


def _change(entry: FileEntry, after: DeclaredModel, info: ModelInfo | None) -> Change | None:
    if info is None:
        return Change("launch", after.name, None, after, entry)
    before = declared(info)
    is_same = _essence(before, info) == _essence(after, info)
    if info.status == "TERMINATING":
        raise entry.mistake(None, f"{info.id} is being terminated. Apply the file again in a moment.")
    if info.status == "ERROR" and not info.update:
        return Change("launch", after.name, before, after, entry)
    if is_same and before.replicas == after.replicas:
        return None
    if info.update:
        message = f"{info.id} is being updated. Wait for that, or end it with `vlplat update NAME --cancel`."
        raise entry.mistake(None, message)
    if is_same:
        return Change("scale", after.name, before, replace(before, replicas=after.replicas), entry)
    if not info.was_ready:
        raise entry.mistake(
            None, f"{info.id} is still starting. Update it once it is ready, or terminate it."
        )
    return Change("update", after.name, before, after, entry)


def _essence(model: DeclaredModel, info: ModelInfo) -> dict[str, Any]:
    """The same for two ways of writing one launch. With no ranks, `tp: 1` and no `tp` are the same."""
    options = model.options
    return options.model_dump() | {
        "model": model.model,
        "aliases": set(options.aliases),
        "tp": options.tp if info.ranks else options.rank_count,
        "lora": _location(options.lora),
        "processor": _location(options.processor),
    }


def _location(ref: str | None) -> str | None:
    try:
        return ref and load_registry().resolve(ref).location
    except VlplatError:  # a running model's, whose catalogue entry has gone
        return ref
