"""A model that thinks until it is stopped, on each path."""

import json
import re

import pytest

from tests.support import commands, thinking
from tests.support.photos import user
from tests.support.twins import connected
from vlplat import AsyncClient, Client, ParseError, VlplatError, conformance

IN_FLAGS = "while it was thinking.*Raise --max-tokens, or give a --thinking-budget below it"


@pytest.fixture(scope="module")
def server(site, tiny):
    site.launch(tiny("qwen3_vl"), "thinker", devices="cpu", chat_template=thinking.template())
    yield site
    site.http.delete("/v1/models/thinker")


def test_it_conforms(server):
    conformance.check("thinker", server.url)


def test_choice_binds_after_the_thought_and_a_continued_message_has_none(server):
    def said(*messages, **fields):
        return server.chat("thinker", user("Why?"), *messages, max_tokens=30, **fields).json()["choices"][0][
            "message"
        ]

    chosen = said(thinking_budget=5, guided_choice=["red", "blue"])
    assert chosen["reasoning_content"]
    assert chosen["content"] in ("red", "blue")
    continued = said({"role": "assistant", "content": "Because"}, continue_final_message=True)
    assert (bool(continued["content"]), "reasoning_content" in continued) == (True, False)


def test_api_keeps_the_thought_apart_and_counts_it(server):
    cut, held, off = (
        server.chat("thinker", user("Why?"), max_tokens=30, **fields).json()
        for fields in ({}, {"thinking_budget": 5}, {"thinking_budget": 0})
    )
    messages = [reply["choices"][0]["message"] for reply in (cut, held, off)]
    shown = [(bool(own.get("reasoning_content")), bool(own["content"])) for own in messages]
    assert shown == [(True, False), (True, True), (False, True)]
    assert cut["choices"][0]["finish_reason"] == "length"
    assert cut["usage"]["completion_tokens_details"]["reasoning_tokens"] == 30


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_sdk_says_that_the_thought_left_no_room_and_its_advice_helps(server, kind, caplog):
    with connected(kind, server.url) as client, caplog.at_level("WARNING", "vlplat.client"):
        reply = client.chat("thinker", "Why?", max_tokens=30, schema={"enum": ["red"]})
        assert (reply.text, bool(reply.reasoning)) == ("", True)
        assert "while it was thinking" in caplog.text
        with pytest.raises(ParseError, match="give a thinking_budget below it"):
            _ = reply.parsed
        caplog.clear()
        assert list(client.stream("thinker", "Why?", max_tokens=30)) == []
        assert "give a thinking_budget below it" in caplog.text

        caplog.clear()
        advised, thought = {"max_tokens": 30, "thinking_budget": 5}, []
        reply = client.chat("thinker", "Why?", **advised)
        text = "".join(client.stream("thinker", "Why?", on_reasoning=thought.append, **advised))
        assert ("".join(thought), text, caplog.text) == (reply.reasoning, reply.text, "")
        assert client.chat("thinker", "Why?", schema={"enum": ["red"]}, **advised).parsed == "red"


def test_chat_prints_the_thought_apart_and_says_where_no_answer_came(server, tmp_path):
    command = ("chat", "thinker", "Why?", "--max-tokens", 30)
    for more in ((), ("--json",)):
        cut = commands.run(server, *command, *more)
        assert (cut.exit_code, bool(re.search(IN_FLAGS, cut.stderr))) == (0, True)
    (schema := tmp_path / "schema.json").write_text('{"enum": ["red"]}')
    with pytest.raises(VlplatError, match=IN_FLAGS):
        commands.run(server, *command, "--schema", schema)
    held, off = (commands.run(server, *command, "--thinking-budget", budget) for budget in (5, 0))
    assert held.stderr.startswith("Thinking: ")
    assert held.stdout.strip()
    assert "Thinking" not in held.stdout + off.stderr


def test_batch_fails_such_a_row_and_goes_on_in_the_same_file_with_a_budget(server, tmp_path):
    (questions := tmp_path / "in.csv").write_text("text\nWhy?")
    command = ("batch", "thinker", questions, "--out", out := tmp_path / "out.jsonl", "--max-tokens", 30)
    assert commands.run(server, *command).exit_code == 1
    row = json.loads(out.read_bytes())
    assert (row["error"]["code"], bool(row["reasoning_content"])) == ("empty_answer", True)
    assert "give a --thinking-budget below it" in row["error"]["message"]
    assert commands.run(server, *command, "--thinking-budget", 5).exit_code == 0
    assert json.loads(out.read_bytes())["text"]
