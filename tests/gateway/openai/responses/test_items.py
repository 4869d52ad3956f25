"""Items in and items out, with no model: any answer that a backend could give, in any pieces."""

import asyncio
import json
import random
from itertools import pairwise

import pytest

from tests.support.responses import checked_events, checked_response, text_in
from vlplat.gateway.openai.responses.dialect import ResponsesDialect
from vlplat.gateway.openai.responses.request import ResponsesBody
from vlplat.gateway.outputs import join_deltas
from vlplat.protocol.api.validation import validate
from vlplat.protocol.chat import CallPiece, Delta, Finished, Message, ToolCall
from vlplat.protocol.errors import VlplatError

HELLO = {"role": "user", "content": "Hi"}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
TOOLS = [{"type": "function", "name": "look"}, {"type": "namespace", "name": "files", "tools": [PATCH]}]
TOOLS[1]["description"] = "On disk."
CALLS = [ToolCall("look", {"at": "猫\u2028"}), ToolCall("files.patch", {"input": 'a "b"\n'})]


def dialect(**fields):
    body = {"model": "m", "input": [HELLO], "tools": TOOLS} | fields
    return ResponsesDialect("resp-1", validate(body, ResponsesBody))


def translated(**fields):
    async def no_files(urls):
        assert list(urls) == []
        return {}

    return asyncio.run(dialect(**fields).translate(no_files))


def streamed(deltas, reason, **fields):
    own = dialect(stream=True, **fields)
    text = own.stream_start() + "".join(own.stream_delta(0, delta) for delta in deltas)
    if isinstance(reason, VlplatError):
        return checked_events(text + own.stream_error(reason))
    output = join_deltas(0, deltas, Finished(reason, 5, 0, 0, 7), None)
    return checked_events(text + own.stream_choice_end(output) + own.stream_end([output]))


def pieces(text, chance):
    cuts = sorted({0, len(text), *(chance.randint(0, len(text)) for _ in range(3))})
    return [text[start:end] for start, end in pairwise(cuts)]


@pytest.mark.parametrize("seed", range(40))
def test_any_answer_streams_in_order_and_is_read_back_as_it_was(seed):
    chance = random.Random(seed)
    thought, text = chance.choice(["", "Let me see."]), chance.choice(["", "It is a 猫.\n\n"])
    calls = tuple(chance.choices(CALLS, k=chance.randint(0, 3)))
    deltas = [Delta("", reasoning=piece) for piece in pieces(thought, chance)]
    deltas += map(Delta, pieces(text, chance))
    for index, call in enumerate(calls):
        parts = enumerate(["", *pieces(json.dumps(call.arguments), chance)])
        deltas += [Delta("", calls=(CallPiece(index, None if n else call.name, own),)) for n, own in parts]
    reason, reasoning = "tool_calls" if calls else "stop", {"summary": chance.choice([None, "auto"])}

    events = streamed(deltas, reason, reasoning=reasoning)
    places = [event["output_index"] for event in events[2:-1]]
    assert places == sorted(places)
    reply = dialect(reasoning=reasoning).reply([join_deltas(0, deltas, Finished(reason, 5, 0, 0, 7), None)])
    output = checked_response(json.dumps(reply))["output"]
    assert output == events[-1]["response"]["output"]
    _, answer = translated(input=[HELLO, *output]).messages
    assert ("".join(answer.parts), answer.reasoning, answer.calls) == (text, thought, calls)


def test_calls_that_an_engine_mixes_with_each_other_and_with_text_stay_whole():
    mixed = [(0, "look", '{"at"'), (1, "look", '{"at": '), (0, None, ": 1}"), (1, None, "2}")]
    deltas = [Delta("", calls=(CallPiece(*piece),)) for piece in mixed]
    events = streamed([*deltas[:2], Delta("Done."), *deltas[2:]], "tool_calls")
    assert list(map(text_in, events[-1]["response"]["output"])) == ['{"at": 1}', '{"at": 2}', "Done."]
    places = [event["output_index"] for event in events[2:-1]]
    assert places == sorted(places)


def test_call_that_is_cut_short_says_so():
    deltas = [Delta("Well", calls=(CallPiece(0, "look", '{"at'),))]
    output = streamed(deltas, "length")[-1]["response"]["output"]
    assert [item["status"] for item in output] == ["completed", "incomplete"]

    *_, written, error, failed = streamed(deltas, VlplatError("Lost.", 503, "replica_lost"))
    assert (written["delta"], error["code"], error["error"]["message"]) == ('{"at', "replica_lost", "Lost.")
    assert [item["status"] for item in failed["response"]["output"]] == ["completed", "incomplete"]


def test_results_follow_the_order_of_their_calls_and_a_summary_stands_for_a_thought():
    calls = [
        {"type": "function_call", "call_id": n, "name": "look", "arguments": f'{{"at": {n}}}'} for n in "12"
    ]
    results = [{"type": "function_call_output", "call_id": n, "output": n} for n in "21"]
    thought = {
        "type": "reasoning",
        "summary": [{"type": "summary_text", "text": "Hm."}],
        "encrypted_content": "x",
    }
    stored = {"type": "item_reference", "id": "rs_1"}
    _, calling, *rest = translated(input=[HELLO, stored, thought, *calls, *results]).messages
    assert calling == Message("assistant", (), tuple(ToolCall("look", {"at": n}) for n in (1, 2)), "Hm.")
    assert rest == [Message("tool", ("1",)), Message("tool", ("2",))]


def test_allowed_tools_narrow_the_answer_and_not_the_prompt():
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "look"}]}
    tools = translated(tool_choice=choice).tools
    assert [(tool.name, tool.param) for tool in tools.shown] == [
        ("look", "tools[0]"),
        ("files.patch", "tools[1].tools[0]"),
    ]
    assert ([tool.name for tool in tools.allowed], tools.required) == (["look"], True)
    assert "start: /.+/" in json.dumps(tools.shown[1].parameters)
