"""The content blocks of a request in Anthropic's API."""

from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BeforeValidator, Field, create_model

from vlplat.gateway.openai.parts import FrameOptions, PageOptions
from vlplat.gateway.openai.tools import Name
from vlplat.gateway.validation import Body
from vlplat.protocol.chat import Json


def by_type(union: Any) -> BeforeValidator:
    """Reads an object as the class that its `type` names. pydantic's way puts that name in errors' paths."""
    classes = {get_args(own.model_fields["type"].annotation)[0]: own for own in get_args(union)}
    names: Any = Literal[tuple(classes)]
    tagged = create_model("Tagged", type=(names, ...))

    def read(value: object) -> object:
        if isinstance(value, dict) and value.get("type") == "file" and "file_id" in value:
            raise ValueError("this server stores no files, so send a source of the type base64 or url")
        return classes[tagged.model_validate(value).model_dump()["type"]].model_validate(value)

    return BeforeValidator(read)


def _as_blocks(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def or_text(blocks: Any) -> BeforeValidator:
    return BeforeValidator(_as_blocks, json_schema_input_type=str | list[blocks])


class TextBlock(Body):
    ignored = frozenset({"cache_control", "citations", "parsed_output"})

    type: Literal["text"]
    text: str


class Base64Source(Body):
    ignored = frozenset({"media_type"})  # the file's own bytes say

    type: Literal["base64"]
    data: str


class UrlSource(Body):
    type: Literal["url"]
    url: str = Field(description="A data URL, an http(s) URL, or a path under --media-dir.")


_FileSource = Base64Source | UrlSource
FileSource = Annotated[_FileSource, by_type(_FileSource)]


class ImageBlock(PageOptions):
    ignored = frozenset({"cache_control"})
    neutral: ClassVar = {"transformations": ({}, {"oversized_image": "downsize"})}

    type: Literal["image"]
    source: FileSource


class VideoBlock(FrameOptions):
    ignored = frozenset({"cache_control"})

    type: Literal["video"]
    source: FileSource


class TextSource(Body):
    ignored = frozenset({"media_type"})

    type: Literal["text"]
    data: str


_Plain = TextBlock | ImageBlock


class ContentSource(Body):
    type: Literal["content"]
    content: Annotated[list[Annotated[_Plain, by_type(_Plain)]], or_text(_Plain)]


_DocumentSource = _FileSource | TextSource | ContentSource


class DocumentBlock(PageOptions, FrameOptions):
    ignored = frozenset({"cache_control"})
    neutral: ClassVar = {"citations": ({}, {"enabled": False})}

    type: Literal["document"]
    source: Annotated[_DocumentSource, by_type(_DocumentSource)]
    title: str = ""
    context: str = ""


class SearchResultBlock(Body):
    ignored = frozenset({"cache_control"})
    neutral: ClassVar = {"citations": ({}, {"enabled": False})}

    type: Literal["search_result"]
    source: str
    title: str
    content: list[TextBlock]


ShownBlock = _Plain | VideoBlock | DocumentBlock | SearchResultBlock


class ToolResultBlock(Body):
    ignored = frozenset({"cache_control"})

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[ShownBlock, by_type(ShownBlock)]], or_text(ShownBlock)] = Field(
        default_factory=list
    )
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class ToolUseBlock(Body):
    ignored = frozenset({"cache_control", "caller"})

    type: Literal["tool_use"]
    id: str
    name: Name
    input: Json


class ThinkingBlock(Body):
    ignored = frozenset({"cache_control"})

    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class RedactedThinkingBlock(Body):
    """Only Anthropic's own models can read it."""

    ignored = frozenset({"data", "cache_control"})

    type: Literal["redacted_thinking"]


AssistantBlock = ToolUseBlock | ThinkingBlock | RedactedThinkingBlock
AnyBlock = ShownBlock | ToolResultBlock | AssistantBlock
