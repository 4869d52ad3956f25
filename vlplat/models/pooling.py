"""Checkpoints that embed or rerank. Their config.json is a chat model's, so other signs must tell."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from vlplat.models.checkpoint import Checkpoint
from vlplat.protocol.chat import Message, Pooling
from vlplat.protocol.errors import launch_error
from vlplat.protocol.launch import Task

MODULES = "modules.json"  # sentence-transformers' list of what follows the model
POOLING_CONFIG = "1_Pooling/config.json"
_TASKS: dict[str, Task] = {"Pooling": "embed", "LogitScore": "rerank"}
_HARMLESS = ("Transformer", "Normalize")


class PoolingFormat(ABC):
    """How a family's embedding and reranking models were trained to be asked."""

    model_types: Sequence[str]
    answers = ("yes", "no")  # a score is the first one's share of their probability

    @abstractmethod
    def messages(self, given: Sequence[Message], pooling: Pooling) -> tuple[Message, ...]:
        """What the chat template is given."""

    @abstractmethod
    def task_by_name(self, name: str) -> Task | None:
        """For the makers' first revisions and their copies, which differ from a chat model in no file."""


def stated_task(folder: Path) -> Task | None:
    """As sentence-transformers saved it. Other ways of pooling would give wrong vectors, and are refused."""
    if not (path := folder / MODULES).is_file():
        return None
    try:
        kinds = [str(module["type"]).rpartition(".")[2] for module in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError) as error:
        raise launch_error(f"{path} is not valid JSON ({error}). Mend it or fetch it again.") from error
    settings = Checkpoint(folder).optional_json(POOLING_CONFIG)
    modes = [name for name, is_on in settings.items() if name.startswith("pooling_mode_") and is_on]
    modes += [str(settings["pooling_mode"])] if settings.get("pooling_mode") else []
    others = [kind for kind in kinds if kind not in (*_TASKS, *_HARMLESS)]
    if others := others + [mode for mode in modes if not mode.endswith("lasttoken")]:
        raise launch_error(
            f"{folder} asks for {others[0]}, and vlplat reads only the last token's hidden state. "
            "Launch a model that was trained for that."
        )
    return next((_TASKS[kind] for kind in kinds if kind in _TASKS), None)


def own_name(folder: Path) -> str:
    """In a hub's cache, the repository's name is above the commit's folder."""
    return folder.parents[1].name if folder.parent.name == "snapshots" else folder.name
