"""What an answer may hold besides its content: reasoning first, and tool calls last."""

from dataclasses import dataclass, field

from vlplat.models.prompt.tool_syntax import JSON_CALLS, ToolSyntax
from vlplat.protocol.chat import Json, Tools


@dataclass(frozen=True)
class ReasoningMarkers:
    """What a model writes around its thought, less any white space."""

    start: str
    end: str


THINK_TAGS = ReasoningMarkers("<think>", "</think>")


@dataclass(frozen=True)
class OutputFormat:
    reasons: bool = False  # the prompt has opened its reasoning
    may_reason: bool = False  # the prompt knows of reasoning, and has left that open
    schema: Json | None = None
    tools: Tools = field(default_factory=Tools)
    syntax: ToolSyntax = JSON_CALLS
    markers: ReasoningMarkers = THINK_TAGS
    thinking_budget: int | None = None
    pattern: str | None = None
    continues: bool = False  # the prompt ends within a text, so even a space that comes first counts

    @property
    def is_verbatim(self) -> bool:
        """All that the model writes is content."""
        has_others = self.reasons or self.may_reason or self.tools.allowed
        return (self.continues or self.pattern is not None) and not has_others

    @property
    def is_constrained(self) -> bool:
        return self.schema is not None or self.pattern is not None or bool(self.tools.allowed)
