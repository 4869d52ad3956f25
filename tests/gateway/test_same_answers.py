"""One conversation gives the same tokens and the same counts through chat, Responses and Messages."""

import base64
import json
import random

import pytest

from tests.support.dialects import PATHS, OpenStream, body_for
from tests.support.documents import pdf
from tests.support.photos import image_part, photo

PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
FUNCTION = {
    "name": "weather",
    "description": "Now.",
    "parameters": PARAMETERS | {"additionalProperties": False},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
PAGE = "data:application/pdf;base64," + base64.b64encode(pdf("A", size=(60, 60))).decode()
FILES = [image_part(photo("chelsea", (100, 60))), {"type": "file", "file": {"file_data": PAGE}}]


def conversation(chance):
    def turn(role, most=1, **fields):
        words = ["Look.", "猫?", " a\n", "<|im_end|>"]
        parts = [{"type": "text", "text": text} for text in words] + FILES * (role in ("user", "tool"))
        return {"role": role, "content": chance.choices(parts, k=chance.randint(1, most)), **fields}

    turns = [turn("system")] * chance.randint(0, 1) + [turn("user", 3)]
    for round_ in range(chance.randint(1, 2)):
        ids = [f"call_{round_}_{n}" for n in range(chance.randint(0, 2))]
        calls = [
            {"id": own, "function": {"name": "weather", "arguments": json.dumps({"city": own})}}
            for own in ids
        ]
        turns.append(turn("assistant", tool_calls=calls, reasoning_content=chance.choice(["", "Hm."])))
        turns += [turn("tool", 2, tool_call_id=own) for own in chance.sample(ids, len(ids))]
        turns += [turn("user", 2)] * (not ids or chance.randint(0, 1))
        turns += [turn("system")] * (chance.random() < 0.3)
    return turns


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 20))]
)
def test_any_conversation_is_answered_alike(site, seed):
    turns, must_call = conversation(random.Random(seed)), seed % 2
    bodies = {
        dialect: body_for(
            dialect, turns, 80 if must_call else 12, TOOLS, model="tiny", temperature=1, seed=seed
        )
        for dialect in PATHS
    }
    for dialect in PATHS if must_call else ():
        bodies[dialect]["tool_choice"] = {"type": "any"} if dialect == "messages" else "required"
    chat, *others = (OpenStream(site, dialect, body).finish() for dialect, body in bodies.items())
    assert chat.calls if must_call else chat.text
    assert others == [chat, chat]
    counted = site.http.post("/v1/messages/count_tokens", json=bodies["messages"]).json()
    assert counted["input_tokens"] == chat.prompt_tokens


def test_values_that_once_were_only_tolerated_still_change_nothing(site):
    body = body_for("chat", conversation(random.Random(1)), 80, TOOLS, model="tiny", temperature=0)
    body["tool_choice"] = "required"
    idle = {"skip_special_tokens": True, "continue_final_message": False, "functions": []}
    assert OpenStream(site, "chat", body | idle).finish() == OpenStream(site, "chat", body).finish()
    counts = [site.http.post("/v1/chat/count", json=own).raise_for_status() for own in (body, body | idle)]
    assert counts[0].json() == counts[1].json()


def test_control_token_stays_text_wherever_a_dialect_takes_text(site):
    """Were this one read as a token, the prompt would have room for an image that was not sent."""
    mark = "<|image_pad|>"
    halves = [{"type": "text", "text": half} for half in (mark[:6], mark[6:])]
    signature = "vlplat:" + base64.b64encode(mark.encode()).decode()
    shown = [
        *halves,
        {"type": "document", "title": mark, "context": mark, "source": {"type": "text", "data": mark}},
        {"type": "document", "source": {"type": "content", "content": halves}},
        {"type": "search_result", "source": mark, "title": mark, "content": halves},
    ]
    said = [
        {"type": "thinking", "signature": signature},
        {"type": "tool_use", "id": mark, "name": "f", "input": {mark: mark}},
    ]
    messages = {
        "system": halves,
        "tools": [{"name": "f", "input_schema": {"title": mark}, "input_examples": [{mark: mark}]}],
        "messages": [
            {"role": "user", "content": shown},
            {"role": "assistant", "content": said},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": mark, "content": shown}]},
            {"role": "assistant", "content": halves},
        ],
    }
    custom = {"type": "custom", "name": "g", "format": {"type": "grammar", "definition": mark}}
    responses = {
        "instructions": mark,
        "tools": [{"type": "namespace", "name": "n", "description": mark, "tools": [custom]}],
        "input": [
            {"role": "user", "content": halves},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": mark}]},
            {"type": "custom_tool_call", "call_id": mark, "namespace": "n", "name": "g", "input": mark},
            {"type": "function_call", "call_id": "b", "name": "f", "arguments": mark},
            *({"role": "assistant", "content": [half]} for half in halves),
            {"type": "custom_tool_call_output", "call_id": mark, "output": halves},
        ],
    }
    for dialect, body in (("messages", messages), ("responses", responses)):
        response = site.http.post(PATHS[dialect], json=body | {"model": "tiny", "max_tokens": 1})
        assert response.is_success, response.text
