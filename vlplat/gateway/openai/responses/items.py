"""The items of `input`, and the chat messages that they come to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from vlplat.gateway.openai.parts import Part
from vlplat.gateway.openai.request import ChatMessage
from vlplat.gateway.openai.responses.tools import CUSTOM_INPUT, full_name
from vlplat.gateway.openai.tools import Call, CalledFunction, Name
from vlplat.gateway.validation import Body, by_type
from vlplat.protocol.chat import Json

REASONING_ID_PREFIX = "rs_"


class InputPart(Part):
    """`input_text`, `output_text`, `input_image`, `input_file` or `input_video`; or a part of chat's."""

    ignored = Part.ignored | {"parsed", "prompt_cache_breakpoint"}

    @classmethod
    def normalize(cls, data: Json) -> Json:
        if "file_id" in data:
            raise ValueError(
                "this server stores no files, so send image_url or file_data in place of file_id"
            )
        data = super().normalize(data)
        if data.get("type") not in ("text", "image_url", "file", "video_url"):
            raise ValueError(
                "a part's type is input_text, output_text, input_image, input_file or input_video"
            )
        return data


def _as_parts(value: object) -> object:
    return [{"text": value}] if isinstance(value, str) else value


Parts = Annotated[list[InputPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[InputPart])]


class InputItem(Body):
    ignored = frozenset({"id", "status", "phase", "caller", "async", "provider_data"})


class MessageItem(InputItem):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class ThoughtPart(Body):
    ignored = frozenset({"index"})

    type: Literal["reasoning_text", "summary_text", "text"]
    text: str


class ReasoningItem(InputItem):
    ignored = InputItem.ignored | {"encrypted_content"}  # another server's, which no model here can read

    type: Literal["reasoning"]
    content: list[ThoughtPart] = Field(default_factory=list)
    summary: list[ThoughtPart] = Field(default_factory=list, description="Read where there is no content.")

    @property
    def text(self) -> str:
        return "\n\n".join(part.text for part in self.content or self.summary)


class ItemReference(Body):
    """Only to a reasoning item, which is then left out, as any earlier thought may be."""

    type: Literal["item_reference"]
    id: str

    @model_validator(mode="after")
    def _is_dispensable(self) -> Self:
        if not self.id.startswith(REASONING_ID_PREFIX):
            raise ValueError(
                "this server stores no items, so send the item itself in place of an item_reference "
                '(most clients do, with "store": false)'
            )
        return self


class FunctionCallItem(CalledFunction):
    ignored = InputItem.ignored | {"parsed_arguments"}

    type: Literal["function_call"]
    call_id: str
    namespace: Name | None = None


class CustomCallItem(InputItem):
    type: Literal["custom_tool_call"]
    call_id: str
    namespace: Name | None = None
    name: Name
    input: str

    @property
    def arguments(self) -> Json:
        return {CUSTOM_INPUT: self.input}


class CallOutputItem(InputItem):
    ignored = InputItem.ignored | {"name", "namespace"}

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Parts


AnyItem = MessageItem | ReasoningItem | ItemReference | FunctionCallItem | CustomCallItem | CallOutputItem
Item = Annotated[AnyItem, by_type(AnyItem, "message")]


@dataclass
class InputMessages:
    """A thought, a text and calls are items of their own here, and one message in a chat template."""

    messages: list[ChatMessage] = field(default_factory=list)
    _params: list[list[str]] = field(default_factory=list)

    @classmethod
    def read(cls, instructions: str | None, items: Sequence[AnyItem]) -> Self:
        conversation = cls()
        if instructions:
            conversation._begin("system")
            conversation._extend([Part(type="text", text=instructions)], "instructions")
        for index, item in enumerate(items):
            conversation._add(item, f"input[{index}]")
        return conversation

    def param_of(self, message: int, part: int) -> str:
        return self._params[message][part]

    def _add(self, item: AnyItem, param: str) -> None:
        last = self.messages[-1] if self.messages and self.messages[-1].role == "assistant" else None
        if isinstance(item, MessageItem):
            if not (item.role == "assistant" and last and (last.tool_calls or not last.content)):
                self._begin(item.role)
            self._extend(item.content, f"{param}.content")
        elif isinstance(item, CallOutputItem):
            self._begin("tool").tool_call_id = item.call_id
            self._extend(item.output, f"{param}.output")
        elif isinstance(item, FunctionCallItem | CustomCallItem):
            name = full_name(item.namespace, item.name)
            called = CalledFunction.model_construct(name=name, arguments=item.arguments)
            (last or self._begin("assistant")).tool_calls.append(Call(id=item.call_id, function=called))
        elif isinstance(item, ReasoningItem) and item.text:
            if not last or (last.content and not last.tool_calls):
                last = self._begin("assistant")
            last.reasoning_content = "\n\n".join(filter(None, (last.reasoning_content, item.text)))

    def _begin(self, role: str) -> ChatMessage:
        self.messages.append(ChatMessage.model_validate({"role": role}))
        self._params.append([])
        return self.messages[-1]

    def _extend(self, parts: Sequence[Part], param: str) -> None:
        self.messages[-1].content += parts
        self._params[-1] += (f"{param}[{index}]" for index in range(len(parts)))
