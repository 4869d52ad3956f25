"""What every backend is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch

from vlplat.backends.answer import Answer
from vlplat.models.checkpoint import Checkpoint
from vlplat.models.family import Family
from vlplat.models.prompter import Prompt, Prompter
from vlplat.protocol.chat import Events
from vlplat.protocol.models import LaunchOptions


@dataclass(frozen=True)
class Setup:
    checkpoint: Checkpoint
    family: Family
    prompter: Prompter
    options: LaunchOptions
    device: torch.device
    dtype: torch.dtype
    emit: Callable[[Events], None]  # called from the backend's own thread


@dataclass(frozen=True)
class Job:
    id: str
    prompt: Prompt
    answer: Answer


class Backend(ABC):
    """The constructor loads the model. Every job that is not aborted ends in `Finished` or `Failed`."""

    context: int
    kernels: str
    notices: list[str]

    @abstractmethod
    def __init__(self, setup: Setup) -> None: ...

    @classmethod
    def refusal(cls, setup: Setup) -> str | None:
        """Why this backend cannot run the checkpoint, or None if it can."""
        return None

    @abstractmethod
    def submit(self, job: Job) -> None:
        """Queue a job, from any thread, and return at once."""

    @abstractmethod
    def abort(self, job_id: str) -> None:
        """Drop a job within a step, from any thread. An unknown or finished job is no error."""

    @abstractmethod
    def stats(self) -> dict[str, int]:
        """At least `requests`: how many jobs are queued or running."""

    @abstractmethod
    def close(self) -> None: ...
