"""The content blocks of a request in Anthropic's API."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from vlplat.gateway.openai.parts import FrameOptions, PageOptions
from vlplat.gateway.openai.tools import Name
from vlplat.gateway.validation import Body, by_type
from vlplat.protocol.chat import Json


def _not_stored(source: object) -> object:
    if isinstance(source, dict) and "file_id" in source:
        raise ValueError("this server stores no files, so send a source of the type base64 or url")
    return source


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
FileSource = Annotated[_FileSource, by_type(_FileSource, "base64"), BeforeValidator(_not_stored)]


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
    content: Annotated[list[Annotated[_Plain, by_type(_Plain, "text")]], or_text(_Plain)]


_DocumentSource = _FileSource | TextSource | ContentSource


class DocumentBlock(PageOptions, FrameOptions):
    ignored = frozenset({"cache_control"})
    neutral: ClassVar = {"citations": ({}, {"enabled": False})}

    type: Literal["document"]
    source: Annotated[_DocumentSource, by_type(_DocumentSource, "base64"), BeforeValidator(_not_stored)]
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
    content: Annotated[list[Annotated[ShownBlock, by_type(ShownBlock, "text")]], or_text(ShownBlock)] = Field(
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
