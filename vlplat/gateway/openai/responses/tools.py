"""The tools of a Responses request, as the functions that a model is shown."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, model_validator

from vlplat.gateway.openai.tools import Function, Name, ToolSpec
from vlplat.gateway.validation import Body, by_type
from vlplat.protocol import limits
from vlplat.protocol.chat import Json
from vlplat.protocol.errors import VlplatError

CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool

_HINTS = frozenset({"allowed_callers", "async", "defer_loading", "output_schema", "cache_control"})


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class FunctionTool(Function):
    ignored = _HINTS

    type: Literal["function"] = "function"

    @classmethod
    def normalize(cls, data: Json) -> Json:
        if isinstance(data.get("function"), dict):  # chat's form
            own = data.pop("function")
            data |= {name: value for name, value in own.items() if value is not None}
        return data


class InputGrammar(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = Field("", max_length=limits.SCHEMA_CHARACTERS)


class FreeformTool(Body):
    """It takes one text. Its grammar is shown to the model, and is not enforced."""

    ignored = _HINTS

    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: InputGrammar | None = None

    @property
    def strict(self) -> bool:
        return False

    @property
    def parameters(self) -> Json:
        text = {"type": "string"}
        if self.format and self.format.definition:
            text["description"] = f"{self.format.syntax}:\n{self.format.definition}"
        closed = {"required": [CUSTOM_INPUT], "additionalProperties": False}
        return {"type": "object", "properties": {CUSTOM_INPUT: text}, **closed}


ClientTool = FunctionTool | FreeformTool


class ToolNamespace(Body):
    type: Literal["namespace"]
    name: Name
    description: str | None = None
    tools: list[Annotated[ClientTool, by_type(ClientTool, "function")]] = Field(max_length=limits.TOOLS)


class BuiltInTool(Body):
    """One that OpenAI runs, or that only its models know. The model is not shown it."""

    model_config = ConfigDict(extra="allow")

    type: str = Field(max_length=64, description="Any other, such as web_search.")


AnyTool = FunctionTool | FreeformTool | ToolNamespace | BuiltInTool
ListedTool = Annotated[AnyTool, by_type(AnyTool, "function")]


class ChosenTool(Body):
    ignored = frozenset({"description", "parameters", "strict"})

    type: Literal["function", "custom"]
    name: Name
    namespace: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _can_be_called(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("type") not in (None, "function", "custom"):
            raise ValueError("this server runs no built-in tools, so name a function")
        return data

    def for_chat(self) -> Json:
        return {"type": "function", "function": {"name": full_name(self.namespace, self.name)}}


class ChosenTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenTool] = Field(min_length=1, max_length=limits.TOOLS)

    def for_chat(self) -> Json:
        subset = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": subset}


class Toolset:
    def __init__(self, tools: Sequence[AnyTool]) -> None:
        self.specs: list[ToolSpec] = []
        self.by_name: dict[str, tuple[str | None, ClientTool]] = {}  # each after its namespace
        for param, group, tool in _flatten(tools):
            namespace = group.name if group else None
            about = (
                "\n\n".join(filter(None, (group.description, tool.description)))
                if group
                else tool.description
            )
            name = full_name(namespace, tool.name)
            function = Function.model_construct(
                name=name, description=about, parameters=tool.parameters, strict=tool.strict
            )
            self.specs.append(ToolSpec(function=function).at(param))
            self.by_name[name] = namespace, tool
        if not self.specs and (alone := next((own for own in tools if isinstance(own, BuiltInTool)), None)):
            raise VlplatError(
                f"This server runs no built-in tools, such as {alone.type}. "
                "Offer it as a function that you run.",
                400,
                "unsupported_parameter",
                "tools",
            )


def _flatten(tools: Sequence[AnyTool]) -> Iterator[tuple[str, ToolNamespace | None, ClientTool]]:
    for index, tool in enumerate(tools):
        if isinstance(tool, ToolNamespace):
            yield from ((f"tools[{index}].tools[{n}]", tool, own) for n, own in enumerate(tool.tools))
        elif not isinstance(tool, BuiltInTool):
            yield f"tools[{index}]", None, tool
