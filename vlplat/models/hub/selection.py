"""Which of a repository's files a launch needs."""

import re
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Literal

from vlplat.models import gguf
from vlplat.models.adapters.config import AdapterFolder, not_an_adapter
from vlplat.models.checkpoint import (
    ADAPTER_CONFIG,
    Checkpoint,
    has_readable_weights,
    is_adapter,
    name_some,
    refuse_adapter,
    unreadable_weights,
)
from vlplat.models.pooling import POOLING_CONFIG
from vlplat.protocol.errors import launch_error

# What is wanted of a repository. A "model" is a whole one, an adapter or GGUF; a "base" is a whole one.
Role = Literal["model", "base", "adapter", "processor"]

_METADATA = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
_CODE = ("*.py", "*.ttf")  # for the remote-code backend; bundled code has been seen to need its font
_USUAL_QUANTISATIONS = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16")


def metadata_files(names: Collection[str], with_code: bool = True) -> list[str]:
    patterns = _METADATA + _CODE * with_code
    at_top = [name for name in names if "/" not in name and any(fnmatch(name, p) for p in patterns)]
    return at_top + [
        name for name in names if name.partition("/")[2] == ADAPTER_CONFIG or name == POOLING_CONFIG
    ]


def wants_adapter(role: Role, names: Collection[str]) -> bool:
    return role == "adapter" or (role == "model" and is_adapter(names))


def check_listing(source: str, role: Role, names: Collection[str]) -> None:
    """What the names alone can refuse, of a repository in transformers format."""
    if wants_adapter(role, names) and ADAPTER_CONFIG not in names:
        raise not_an_adapter(source)
    if role == "processor" or wants_adapter(role, names):
        return
    if role == "model":
        refuse_adapter(source, names)
    if "config.json" not in names:
        raise launch_error(f"{source} has no config.json. Launch a checkpoint in transformers format.")
    if not has_readable_weights(names):
        raise unreadable_weights(source, names)


def weight_files(source: str, role: Role, folder: Path, names: Collection[str]) -> list[str]:
    """`folder` holds the indexes. A shard that they do not name is left on the hub."""
    if role == "processor":
        return []
    wanted = (AdapterFolder if wants_adapter(role, names) else Checkpoint)(folder).weight_names(names)
    if absent := [name for name in wanted if name not in names]:
        raise launch_error(f"{source} lacks {name_some(absent)}. Give a --revision that is whole.")
    return wanted


def is_gguf_repository(choice: str, names: Collection[str]) -> bool:
    return bool(choice) or (any(map(gguf.has_suffix, names)) and not has_readable_weights(names))


def gguf_files(source: str, choice: str, names: Collection[str]) -> list[str]:
    """The model's shards in order, and then its projector."""
    models = sorted(name for name in names if gguf.is_model(name))
    if not models:
        raise launch_error(f"{source} has no GGUF model. Name the repository with no colon after it.")
    if choice:
        matches = gguf_models_named(choice, models)
    else:
        matches = next(filter(None, (_quantised_as(usual, models) for usual in _USUAL_QUANTISATIONS)), models)
    if len(matches) != 1:
        raise launch_error(no_single_gguf(source.removesuffix(f":{choice}"), choice, matches, models))
    [model] = matches
    if not (projectors := gguf.rank_projectors(model, names)):
        raise launch_error(
            f"{source} has no mmproj*.gguf, and so cannot see. Launch a repository that has the vision "
            "projector too."
        )
    shards = gguf.shard_names(model)
    if absent := [name for name in shards if name not in names]:
        raise launch_error(f"{source} lacks {name_some(absent)}. Name another quantisation.")
    return [*shards, projectors[0]]


def gguf_models_named(choice: str, models: list[str]) -> list[str]:
    by_name = [name for name in models if choice == PurePosixPath(name).name]
    return [choice] if choice in models else by_name or _quantised_as(choice, models)


def no_single_gguf(repository: str, choice: str, matches: list[str], models: list[str]) -> str:
    source, listed = f"{repository}:{choice}" if choice else repository, matches or models
    problem = "could mean several files" if matches else "names no file of the repository"
    return f"{source} {problem}. Name one, like {repository}:{listed[0]}. It has {', '.join(listed[:40])}."


def _quantised_as(quantisation: str, models: list[str]) -> list[str]:
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quantisation)}(?![a-z0-9]|_[a-z]{{1,3}}\b)", re.IGNORECASE)
    return [name for name in models if word.search(name)]
