"""OpenAI's tools, tool calls and response formats."""

import json
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, field_validator, model_validator

from vlplat.gateway.validation import Body, parse_json
from vlplat.protocol import limits
from vlplat.protocol.api.json_schema import CONSTRAINTS
from vlplat.protocol.chat import Json, Tool, Tools
from vlplat.protocol.errors import VlplatError

_RAW = "raw_arguments"
_WRAPPER_FIELDS = {"type", "name", "description", "strict", "schema", "json_schema", "response_format"}
_EXAMPLE = '{"type": "object", "properties": {"subject": {"type": "string"}}, "required": ["subject"]}'

Name = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]


def _bounded(schema: Json) -> Json:
    if len(json.dumps(schema)) > limits.SCHEMA_CHARACTERS:
        raise ValueError(f"a schema has at most {limits.SCHEMA_CHARACTERS:,} characters")
    return schema


def _unwrapped(schema: Json) -> Json:
    """People paste the whole of OpenAI's response_format, or its inner part, where the schema belongs."""
    if schema == {"type": "json_object"}:
        return {"type": "object"}
    is_wrapper = set(schema) <= _WRAPPER_FIELDS and schema.get("type", "json_schema") == "json_schema"
    for name in ("schema", "json_schema", "response_format"):
        if is_wrapper and isinstance(schema.get(name), dict):
            return _unwrapped(schema[name])
    return schema


def _constraining(schema: Json) -> Json:
    """By the standard, unknown keywords are ignored, and `properties` alone allows any number or string."""
    if schema and not CONSTRAINTS & set(schema):
        raise VlplatError(
            "The schema in response_format has no keyword that constrains the answer, such as type or "
            f"properties. Write a JSON schema, like {_EXAMPLE}.",
            400,
            "invalid_schema",
            "response_format",
        )
    return {"type": "object"} | schema if "properties" in schema else schema


Schema = Annotated[Json, AfterValidator(_bounded)]


def answer_schema(schema: Json) -> Json:
    return _constraining(_unwrapped(schema))


class Function(Body):
    ignored = frozenset({"type"})  # clients repeat the tool's here

    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = Field(False, description="Refuse a keyword that cannot be enforced.")


class ToolSpec(Body):
    ignored = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: Function
    _param: str | None = PrivateAttr(None)

    def at(self, param: str) -> Self:
        """For a dialect that lists it at another place than chat would."""
        self._param = param
        return self

    def param(self, index: int) -> str:
        return self._param or f"tools[{index}]"


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[ToolSpec] = Field(min_length=1, max_length=limits.TOOLS)


class ToolChoice(Body):
    """An object that names one function or some; or one of "none", "auto" and "required"."""

    type: Literal["function", "allowed_tools", "none", "auto", "required"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _holds_what_it_says(self) -> Self:
        if self.model_fields_set - {"type"} != {self.type} & {"function", "allowed_tools"}:
            raise ValueError('write it like {"type": "function", "function": {"name": …}}')
        return self


def as_arguments(value: object) -> Json:
    """Templates need an object, and a call that max_tokens cut short must not end the conversation."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if text.strip() in ("", "null"):
        return {}
    try:
        parsed = parse_json(text)
        json.dumps(parsed, allow_nan=False)  # Python reads NaN, and an engine does not
    except (ValueError, VlplatError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {_RAW: text}


class CalledFunction(Body):
    ignored = frozenset({"parsed_arguments", "type"})

    name: Name
    arguments: Json = Field(
        default_factory=dict,
        description=f"An object, or its JSON as a string. The model is shown anything else as {_RAW}.",
    )

    @field_validator("arguments", mode="before", json_schema_input_type=str | Json)
    @classmethod
    def _as_object(cls, value: object) -> Json:
        return as_arguments(value)


class Call(Body):
    ignored = frozenset({"index", "extra_content", "provider_specific_fields"})

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class NamedSchema(Body):
    ignored = frozenset({"name", "description", "strict"})  # it is always strict

    schema_: Annotated[Schema, AfterValidator(answer_schema)] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @classmethod
    def normalize(cls, data: Json) -> Json:
        if set(data) == {"type", "schema"}:  # llama.cpp's
            return {"type": "json_schema", "json_schema": {"schema": data["schema"]}}
        return data

    @model_validator(mode="after")
    def _holds_what_it_says(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema" goes with the field "json_schema"')
        return self

    @property
    def of_content(self) -> Json | None:
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


def two_formats(first: str, second: str) -> VlplatError:
    message = f"{first} and {second} both give the answer's format. Say it all in one of them."
    return VlplatError(message, param=second)


def read_tools(specs: list[ToolSpec], choice: ToolChoice, several: bool) -> Tools:
    tools: dict[str, Tool] = {}
    for index, spec in enumerate(specs):
        function, param = spec.function, spec.param(index)
        if function.name in tools:
            raise VlplatError(f"Two tools are named {function.name}. Rename one.", param=param)
        schema = function.parameters or {"type": "object", "properties": {}, "additionalProperties": False}
        if schema.get("type", "object") != "object":
            raise VlplatError(f'The parameters of {function.name} must have the type "object".', param=param)
        tools[function.name] = Tool(function.name, function.description, schema, function.strict, param)
    if choice.type == "none":
        return Tools()
    subset = choice.allowed_tools
    listed = [spec.function.name for spec in subset.tools] if subset else list(tools)
    names = [choice.function.name] if choice.function else listed
    required = choice.type in ("required", "function") or bool(subset and subset.mode == "required")
    if (unknown := next((name for name in names if name not in tools), None)) or (required and not names):
        raise VlplatError(
            f"tool_choice asks for {unknown or 'a tool'}. List it in tools.", param="tool_choice"
        )
    allowed = tuple(tools[name] for name in dict.fromkeys(names))
    return Tools(tuple(tools.values()), allowed, required, several and not choice.function)
