"""One conversation in each API's words, and each API's answer in the same ones."""

import json
from dataclasses import dataclass, field

from tests.support.responses import checked_events, text_in

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
_LIMITS = {"chat": "max_tokens", "responses": "max_output_tokens", "messages": "max_tokens"}
_ENDINGS = {"max_tokens": "length", "end_turn": "stop", "tool_use": "tool_calls"}


def body_for(dialect, turns, tokens, tools=(), **fields):
    """`turns` and `tools` are chat's, with every content a list of parts."""
    own = {"chat": _chat, "responses": _responses, "messages": _messages}[dialect](turns, tools)
    return own | {_LIMITS[dialect]: tokens} | fields


def _chat(turns, tools):
    return {"messages": turns, "tools": list(tools), "stream_options": {"include_usage": True}}


def _responses(turns, tools):
    def part(own):
        if own["type"] == "image_url":
            return {"type": "input_image", "image_url": own["image_url"]["url"]}
        return {"type": "input_file", **own["file"]} if "file" in own else own | {"type": "input_text"}

    items = []
    for turn in turns:
        parts = list(map(part, turn["content"]))
        if thought := turn.get("reasoning_content"):
            items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]})
        if turn["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": turn["tool_call_id"], "output": parts})
        elif parts:
            items.append({"role": turn["role"], "content": parts})
        for call in turn.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    return {"input": items, "tools": [{"type": "function", **tool["function"]} for tool in tools]}


def _messages(turns, tools):
    def block(own):
        if own["type"] == "text":
            return own
        url = own["file"]["file_data"] if "file" in own else own["image_url"]["url"]
        kind, _, data = url.removeprefix("data:").partition(";base64,")
        source = {"type": "base64", "media_type": kind, "data": data}
        return {"type": "document" if "file" in own else "image", "source": source}

    system, messages = [], []
    for turn in turns:
        role, blocks = turn["role"], list(map(block, turn["content"]))
        if thought := turn.get("reasoning_content"):
            blocks.insert(0, {"type": "thinking", "thinking": thought, "signature": ""})
        for call in turn.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        if role == "tool":
            role, blocks = (
                "user",
                [{"type": "tool_result", "tool_use_id": turn["tool_call_id"], "content": blocks}],
            )
        if role == "system" and not (system or messages):
            system = blocks
        elif messages and role == "user" and messages[-1]["content"][-1]["type"] == "tool_result":
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
    functions = (tool["function"] for tool in tools)
    listed = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in functions
    ]
    return {"system": system, "messages": messages, "tools": listed}


@dataclass
class Answer:
    text: str = ""
    calls: list = field(default_factory=list)  # each a name and its arguments' text
    ending: str = ""
    prompt_tokens: int = 0
    tokens: int = 0


def answer_in(dialect, stream):
    if dialect == "responses":
        return _responses_answer(checked_events(stream)[-1]["response"])
    answer = Answer()
    for line in stream.split("\n"):
        if line.startswith("data: {"):
            event = json.loads(line[6:])
            assert "error" not in event, event
            (_add_chunk if dialect == "chat" else _add_event)(answer, event)
    return answer


def _responses_answer(response):
    assert not response["error"]
    text = "".join(text_in(item) for item in response["output"] if item["type"] == "message")
    calls = [[item["name"], item["arguments"]] for item in response["output"] if "call_id" in item]
    ending = "length" if response["incomplete_details"] else "tool_calls" if calls else "stop"
    return Answer(text, calls, ending, response["usage"]["input_tokens"], response["usage"]["output_tokens"])


def _add_chunk(answer, chunk):
    for choice in chunk["choices"]:
        answer.text += choice["delta"].get("content", "")
        answer.ending = choice["finish_reason"]
        for piece in (call["function"] for call in choice["delta"].get("tool_calls", ())):
            answer.calls += [[piece["name"], ""]] if "name" in piece else []
            answer.calls[-1][1] += piece["arguments"]
    if usage := chunk.get("usage"):
        answer.prompt_tokens, answer.tokens = usage["prompt_tokens"], usage["completion_tokens"]


def _add_event(answer, event):
    delta = event.get("delta", {})
    answer.text += delta.get("text", "")
    if name := event.get("content_block", {}).get("name"):
        answer.calls.append([name, ""])
    if "partial_json" in delta:
        answer.calls[-1][1] += delta["partial_json"]
    if usage := event.get("usage"):
        answer.ending, answer.tokens = _ENDINGS[delta["stop_reason"]], usage["output_tokens"]
        answer.prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]


class OpenStream:
    """It returns once the answer has begun, and the rest waits in the socket."""

    def __init__(self, site, dialect, body):
        request = site.http.build_request("POST", PATHS[dialect], json=body | {"stream": True})
        self._dialect, self.response, self._text = dialect, site.http.send(request, stream=True), ""
        assert self.response.is_success, self.response.read()
        self._rest = self.response.iter_text()
        marks = ('"delta":{"content"', '"delta":{"tool_calls"', ".delta\n", "content_block_delta\n")
        for text in self._rest:
            self._text += text
            if any(mark in self._text for mark in marks):
                break

    def finish(self):
        return answer_in(self._dialect, self._text + "".join(self._rest))
