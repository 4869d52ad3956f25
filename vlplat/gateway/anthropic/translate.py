"""A request in Anthropic's API, rewritten as a chat request, so that both give the same prompt."""

import base64
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from vlplat.gateway.anthropic import blocks
from vlplat.gateway.anthropic.request import ChatFields, CountTokensBody, CustomTool, InputMessage
from vlplat.gateway.openai.request import ChatBody
from vlplat.gateway.openai.tools import two_formats
from vlplat.protocol.api.validation import validate
from vlplat.protocol.chat import Json
from vlplat.protocol.errors import VlplatError

# Claude Code opens its system prompt with this. It differs in every request, and would defeat the cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:(?: ?[\w-]+=[^;\s]*;?)*\s*")
_SIGNATURE = "vlplat:"
_FAILED = "Error: "

PlacedPart = tuple[str, Json]  # a part of a chat message, after where the client's body holds it


@dataclass
class _Rewritten:
    role: str
    parts: list[PlacedPart]
    fields: Json = field(default_factory=dict)


def signature_of(omitted_thought: str) -> str:
    """Clients send a thinking block back only if it is signed. A thought that is not shown travels in it."""
    return _SIGNATURE + base64.b64encode(omitted_thought.encode()).decode()


def as_chat(body: CountTokensBody) -> tuple[ChatBody, list[list[str]]]:
    """Also gives where the client's body holds each part of each message."""
    texts = (_BILLING.sub("", block.text) for block in body.system)
    system = [_text("system", text) for text in texts if text]
    messages = [_Rewritten("system", system)] if system else []
    for index, message in enumerate(body.messages):
        messages += _rewrite(message, f"messages[{index}].content")
    choice, last = body.tool_choice, messages[-1]
    is_prefilled = last.role == "assistant" and not last.fields["tool_calls"]
    if is_prefilled and len(messages) > 1 and all(part.get("text") == "" for _, part in last.parts):
        messages, is_prefilled = messages[:-1], False
    fields = {name: getattr(body, name) for name in ChatFields.model_fields} | {
        "model": body.model,
        "messages": [
            {"role": own.role, "content": [part for _, part in own.parts], **own.fields} for own in messages
        ],
        "continue_final_message": is_prefilled,
        "stop": body.stop_sequences,
        "tools": list(map(_tool, body.tools)),
        "tool_choice": {"function": {"name": choice.name}} if choice.name else choice.type,
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": body.output_config.effort,
    }
    if body.output_config.format and body.output_format:
        raise two_formats("output_config.format", "output_format")
    if wanted := body.output_config.format or body.output_format:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted.schema_}}
    if body.thinking and body.thinking.type == "disabled":
        fields["thinking"] = False
    elif body.thinking and (budget := body.thinking.budget_tokens) and budget + 1 < (body.max_tokens or 0):
        fields["thinking_budget"] = budget  # a larger one limits nothing, and not every backend takes one
    return validate(fields, ChatBody), [[place for place, _ in own.parts] for own in messages]


def _tool(tool: CustomTool) -> Json:
    examples = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in tool.input_examples]
    about = "\n".join(filter(None, [tool.description, *examples])) if examples else tool.description
    function = {"name": tool.name, "description": about, "parameters": tool.input_schema}
    return {"function": function | {"strict": tool.strict}}


def _rewrite(message: InputMessage, param: str) -> Iterator[_Rewritten]:
    """Each tool's result is a message of its own, and they come first: they must follow their calls."""
    calls, thought, has_results = [], "", False
    for index, block in enumerate(message.content):
        place = f"{param}[{index}]"
        if isinstance(block, blocks.ToolResultBlock):
            opening = [_text(place, _FAILED)] if block.is_error or block.status == "failed" else []
            parts = opening + _parts(block.content, f"{place}.content")
            yield _Rewritten("tool", parts, {"tool_call_id": block.tool_use_id})
            has_results = True
        elif isinstance(block, blocks.ToolUseBlock):
            calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
        elif isinstance(block, blocks.ThinkingBlock):
            thought += block.thinking or _omitted_thought(block.signature, f"{place}.signature")
    if (parts := _parts(message.content, param)) or not has_results:
        yield _Rewritten(message.role, parts, {"tool_calls": calls, "reasoning_content": thought})


def _omitted_thought(signature: str, param: str) -> str:
    if not signature.startswith(_SIGNATURE):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_SIGNATURE), validate=True).decode()
    except ValueError:
        raise VlplatError(f"{param} was changed. Send the block back as it came.", param=param) from None


def _parts(content: Sequence[blocks.AnyBlock], param: str) -> list[PlacedPart]:
    shown = ((index, block) for index, block in enumerate(content) if isinstance(block, blocks.ShownBlock))
    return [part for index, block in shown for part in _parts_of(block, f"{param}[{index}]")]


def _parts_of(block: blocks.ShownBlock, param: str) -> list[PlacedPart]:
    if isinstance(block, blocks.TextBlock):
        return [_text(param, block.text)]
    if isinstance(block, blocks.SearchResultBlock):
        lines = [block.title, block.source, *(own.text for own in block.content)]
        return [_text(param, "\n".join(lines) + "\n\n")]
    about = (block.title, block.context) if isinstance(block, blocks.DocumentBlock) else ()
    heading, source = [_text(param, f"{line}\n") for line in about if line], block.source
    if isinstance(source, blocks.TextSource):
        return [*heading, _text(param, f"{source.data}\n\n")]
    if isinstance(source, blocks.ContentSource):
        return [*heading, *_parts(source.content, f"{param}.source.content"), _text(param, "\n\n")]
    url = source.url if isinstance(source, blocks.UrlSource) else _data_url(source.data)
    options = block.model_dump(exclude_unset=True, exclude={"source", "title", "context"})
    return [*heading, (param, options | {"url": url})]  # chat knows these blocks' types too


def _data_url(data: str) -> str:
    return data if data.startswith("data:") else f"data:application/octet-stream;base64,{data}"


def _text(param: str, text: str) -> PlacedPart:
    return param, {"type": "text", "text": text}
