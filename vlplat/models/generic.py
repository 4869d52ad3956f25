"""Any other image-text-to-text checkpoint that transformers can run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vlplat.models.family import Family

if TYPE_CHECKING:
    from vlplat.models.checkpoint import Checkpoint
    from vlplat.models.prompter import Prompter


class Generic(Family):
    name = "generic"

    def recognises(self, config: Mapping[str, Any]) -> bool:
        return True

    def prompter(self, checkpoint: Checkpoint, template: str | None = None) -> Prompter:
        from vlplat.models.whole_prompter import WholePrompter

        return WholePrompter(self, checkpoint, template)
