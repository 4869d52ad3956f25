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
