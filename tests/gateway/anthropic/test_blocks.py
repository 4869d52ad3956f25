"""Blocks in and blocks out, with no model: any answer that a backend could give, in any pieces."""

import json
import random

import pytest

from vlplat.gateway.anthropic.messages import MessagesDialect
from vlplat.gateway.anthropic.request import MessagesBody
from vlplat.gateway.anthropic.translate import as_chat, signature_of
from vlplat.gateway.outputs import join_deltas
from vlplat.protocol.api.validation import validate
from vlplat.protocol.chat import CallPiece, Delta, Finished

END = Finished("tool_calls", 5, 0, 0, 7)
BILLING = "x-anthropic-billing-header: cc_version=2.1.3.a1; cc_entrypoint=cli; cch=1a2b;"
FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}


def body(**fields):
    hello = {"role": "user", "content": "Hi"}
    return validate({"model": "m", "max_tokens": 9, "messages": [hello]} | fields, MessagesBody)


def streamed_blocks(deltas, **fields):
    dialect = MessagesDialect("msg-1", body(stream=True, **fields))
    text = "".join(dialect.stream_delta(0, delta) for delta in deltas)
    text += dialect.stream_choice_end(join_deltas(0, deltas, END, None))
    blocks, arguments = [], ""
    for event in (json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: ")):
        blocks += [event["content_block"]] if "content_block" in event else []
        assert event["index"] == len(blocks) - 1
        piece = event.get("delta", {})
        arguments += piece.get("partial_json", "")
        if name := FIELDS.get(piece.get("type")):
            blocks[-1][name] += piece[name]
        if event["type"] == "content_block_stop" and arguments:
            blocks[-1]["input"], arguments = json.loads(arguments), ""
    return blocks


@pytest.mark.parametrize("seed", range(20))
def test_calls_that_an_engine_mixes_with_each_other_and_with_words_stay_whole(seed):
    chance, names = random.Random(seed), ["look", "a name of its own making", "look"]
    calls = [[CallPiece(n, name, "")] for n, name in enumerate(names)]
    for n, pieces in enumerate(calls):
        pieces += [CallPiece(n, None, own) for own in ('{"at"', f": {n}", "}", " ") if n != seed % 4]
    queues = [[Delta("", calls=(piece,)) for piece in pieces] for pieces in calls]
    deltas = [queues[0].pop(0)]
    queues += [[Delta("Do"), Delta("ne.")], [Delta("", reasoning="Hm.")]]
    while left := list(filter(None, queues)):
        deltas.append(chance.choice(left).pop(0))

    *used, thought, text = streamed_blocks(deltas)
    assert MessagesDialect("msg-1", body()).reply([join_deltas(0, deltas, END, None)])["content"] == [
        thought,
        text,
        *used,
    ]
    assert (thought["thinking"], text["text"], len(used)) == ("Hm.", "Done.", 3)


def test_each_omitted_thought_is_signed_with_its_own_text():
    deltas = [Delta("", reasoning="One."), Delta("So"), Delta("", reasoning="Two.")]
    first, _, second = streamed_blocks(deltas, thinking={"type": "adaptive", "display": "omitted"})
    assert (first["signature"], second["signature"]) == (signature_of("One."), signature_of("Two."))


@pytest.mark.parametrize("between", ["", " ", "\n", "\n\n"])
def test_system_prompt_that_a_proxy_joined_to_the_billing_line_is_kept(between):
    assert as_chat(body(system=f"{BILLING}{between}Be brief.")) == as_chat(body(system="Be brief."))
