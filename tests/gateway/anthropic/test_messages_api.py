"""/v1/messages, through Anthropic's own client, with every reply and event checked against its types."""

import base64
import copy
import json
import random
from typing import Literal

import anthropic
import jsonschema
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support import thinking, weightless
from tests.support.cluster import Cluster, send
from tests.support.documents import fade, pdf, video
from tests.support.photos import image_part, photo, user
from tests.support.server import eventually
from vlplat.protocol.api.sse import Parser

CAT, PAGES, CLIP = photo("chelsea", (200, 120)), pdf("A", "B", size=(100, 100)), video(fade(4))
EVENT = TypeAdapter(RawMessageStreamEvent)


class Animal(BaseModel):
    kind: Literal["cat", "dog"]
    asleep: bool


SCHEMA = Animal.model_json_schema() | {"additionalProperties": False}
TOOL = {"name": "record", "description": "Record an animal.", "input_schema": SCHEMA}
FUNCTION = {"function": {"name": "record", "description": "Record an animal.", "parameters": SCHEMA}}
CALLING = {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "record"}, "max_tokens": 200}


def block(kind, file, **fields):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": kind, "source": source, **fields}


def text(words):
    return {"type": "text", "text": words}


def body_of(content="Hi", **fields):
    return {"model": "tiny", "max_tokens": 6, "messages": [{"role": "user", "content": content}]} | fields


def connect(site, key="unused"):
    return anthropic.Anthropic(base_url=site.url, api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def client(site):
    with connect(site) as client:
        yield client


@pytest.fixture(scope="module")
def thinker(site, tiny):
    """It thinks only when it is asked to, and then until it is stopped."""
    opening = "{{ '<think>\\n' if enable_thinking else '' }}"
    site.launch(tiny("qwen3_vl"), "asked", devices="cpu", chat_template=thinking.template(opening))
    yield "asked"
    site.http.delete("/v1/models/asked")


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def answer(client, body):
    """The reply, which must be the same whole and streamed."""
    whole = Message.model_validate(client.messages.with_raw_response.create(**body).json(), strict=True)
    order, index = [], -1
    for event in client.messages.create(stream=True, **body):
        EVENT.validate_python(event.to_dict(), strict=True)
        index += event.type == "content_block_start"
        assert getattr(event, "index", index) == index
        order += [event.type][: event.type not in order[-1:]]
    order = [kind for kind in order if kind != "content_block_delta"]
    blocks = ["content_block_start", "content_block_stop"] * len(whole.content)
    assert order == ["message_start", *blocks, "message_delta", "message_stop"]
    with client.messages.stream(**body) as stream:
        streamed = stream.get_final_message()

    def essence(message):
        content = [own.model_dump(exclude={"id"}, exclude_none=True) for own in message.content]
        counts = prompt_tokens(message.usage), message.usage.output_tokens
        return content, message.stop_reason, message.stop_sequence, counts

    assert essence(streamed) == essence(whole)
    return whole


def refusal(site, body):
    response = site.http.post("/v1/messages", json=body)
    assert 400 <= response.status_code < 500, response.text
    ErrorResponse.model_validate(response.json(), strict=True)
    return response.json()["error"]


def test_conversation_with_every_kind_of_block_is_the_same_as_in_chat(site, client):
    def use(id_):
        return {"type": "tool_use", "id": id_, "name": "record", "input": {"kind": id_}}

    def call(id_):
        return {"id": id_, "function": {"name": "record", "arguments": json.dumps({"kind": id_})}}

    def file(data, **fields):
        return {"type": "file", "file": {"file_data": base64.b64encode(data).decode(), **fields}}

    by_url = {"type": "image", "source": {"type": "url", "url": image_part(CAT)["image_url"]["url"]}}
    note = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Feed it."}}
    results = [
        {"type": "tool_result", "tool_use_id": "b", "content": "No dog.", "is_error": True},
        {"type": "tool_result", "tool_use_id": "a", "content": [by_url, block("document", PAGES, pages="2")]},
    ]
    messages = [
        {"role": "user", "content": [block("image", CAT), block("video", CLIP, nframes=2), note]},
        {"role": "assistant", "content": [text("Wait."), use("a"), use("b")]},
        {"role": "user", "content": [*results, text("So?")]},
        {"role": "system", "content": "Be kind."},
    ]
    in_chat = [
        {"role": "system", "content": "Be brief."},
        user(CAT, file(CLIP, nframes=2), "Note\nFeed it.\n\n"),
        {"role": "assistant", "content": "Wait.", "tool_calls": [call("a"), call("b")]},
        {"role": "tool", "content": [image_part(CAT), file(PAGES, pages="2")]},
        {"role": "tool", "content": "Error: No dog."},
        user("So?"),
        {"role": "system", "content": "Be kind."},
    ]
    sampling = {"temperature": 1, "top_k": 20, "seed": 3, "max_image_tokens": 200}
    prompt = {"model": "tiny", "system": "Be brief.", "messages": messages, "tools": [TOOL]}
    reply = answer(client, prompt | {"max_tokens": 12, "extra_body": sampling})
    chat = site.chat("tiny", *in_chat, tools=[FUNCTION], max_tokens=12, **sampling).json()
    assert (reply.content[0].text, reply.stop_reason) == (
        chat["choices"][0]["message"]["content"],
        "max_tokens",
    )
    count = client.messages.count_tokens(**prompt, extra_body=sampling).input_tokens
    assert count == prompt_tokens(reply.usage) == chat["usage"]["prompt_tokens"]
    assert reply.usage.output_tokens == chat["usage"]["completion_tokens"]


def test_round_of_tool_use_reads_its_beginning_from_the_cache(client):
    body = body_of([block("image", CAT), text("Who?")], **CALLING)
    first = answer(client, body)
    [call] = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "record")
    Animal.model_validate(call.input)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [block("image", CAT)]}
    body["messages"] += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = client.messages.create(**body | {"tool_choice": {"type": "auto"}, "max_tokens": 5})
    assert second.content[0].text and second._request_id == second.id
    assert prompt_tokens(first.usage) / 2 < second.usage.cache_read_input_tokens < prompt_tokens(second.usage)


def test_tool_runner_goes_on_without_a_thread(client):
    @anthropic.beta_tool
    def record(asleep: bool) -> str:
        """Record an animal."""
        return f"Asleep: {asleep}"

    runner = client.beta.messages.tool_runner(**body_of(**CALLING | {"tools": [record]}), max_iterations=2)
    first, second = runner
    assert prompt_tokens(second.usage) > prompt_tokens(first.usage) + first.usage.output_tokens


def test_call_that_is_cut_short_says_so_and_can_be_sent_back(client):
    body = body_of(**CALLING)
    body["max_tokens"] = client.messages.create(**body).usage.output_tokens - 20
    cut = client.messages.create(**body)
    assert (cut.stop_reason, list(cut.content[0].input)) == ("max_tokens", ["raw_arguments"])
    result = {"type": "tool_result", "tool_use_id": cut.content[0].id}
    body["messages"] += [cut.to_param(), {"role": "user", "content": [result]}]
    assert client.messages.create(**body | {"max_tokens": 1}).usage.output_tokens == 1


def test_last_message_of_the_assistant_is_continued(site, client):
    def after(start):
        messages = [user("Hi"), {"role": "assistant", "content": start}]
        return messages, client.messages.create(**body_of(messages=messages))

    messages, reply = after("The answer is")
    chat = site.chat("tiny", *messages, continue_final_message=True, max_tokens=6).json()
    assert reply.content[0].text == chat["choices"][0]["message"]["content"]
    assert prompt_tokens(reply.usage) == chat["usage"]["prompt_tokens"]
    assert after("")[1].content == client.messages.create(**body_of()).content


def test_schema_binds_the_answer(client):
    reply = client.messages.parse(**body_of(max_tokens=200), output_format=Animal)
    assert (type(reply.parsed_output), reply.stop_reason) == (Animal, "end_turn")


def test_stop_sequence_is_named_and_an_empty_answer_has_a_block(client):
    reply = answer(client, body_of(stop_sequences=["?", "!!"], extra_body={"logit_bias": {"0": 100}}))
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("", "stop_sequence", "!!")


def test_what_claude_code_adds_changes_nothing_for_a_model_that_cannot_think(client):
    cached = {"cache_control": {"type": "ephemeral"}}
    plain = client.messages.create(**body_of(system="Be brief."))
    for how in ({"type": "adaptive"}, {"type": "enabled", "budget_tokens": 2}):
        reply = client.beta.messages.create(
            **body_of([text("Hi") | cached]),
            system=[text("x-anthropic-billing-header: cch=1a2b;"), text("Be brief.") | cached],
            metadata={"user_id": "someone"},
            thinking=how,
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            betas=["context-management-2025-06-27"],
        )
        assert reply.content[0].text == plain.content[0].text
        assert prompt_tokens(reply.usage) == prompt_tokens(plain.usage)
        assert reply.context_management.applied_edits == []


@pytest.mark.slow
def test_thought_is_a_block_that_comes_back_whether_or_not_it_was_shown(client, thinker):
    def count(*blocks):
        messages = [user("Why?"), {"role": "assistant", "content": blocks}, user("And?")]
        return client.messages.count_tokens(model=thinker, messages=messages).input_tokens

    body, how = body_of("Why?", model=thinker, max_tokens=30), {"type": "enabled", "budget_tokens": 5}
    shown, omitted = (answer(client, body | {"thinking": how | own}) for own in ({}, {"display": "omitted"}))
    assert (
        [own.type for own in shown.content] == [own.type for own in omitted.content] == ["thinking", "text"]
    )
    assert (bool(shown.content[0].thinking), omitted.content[0].thinking) == (True, "")
    assert 5 <= shown.usage.output_tokens_details.thinking_tokens < 30
    assert count(*shown.content) == count(*omitted.content) > count(shown.content[1])
    assert count({"type": "redacted_thinking", "data": "x"}, shown.content[1]) == count(shown.content[1])
    for off in ({}, {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}):
        assert [own.type for own in client.messages.create(**body | off).content] == ["text"]
    called = answer(client, body | CALLING | {"thinking": how})
    assert [own.type for own in called.content] == ["thinking", "tool_use"]


BLOCK, FORMAT = "messages[0].content[0]", {"type": "json_schema", "schema": SCHEMA}


@pytest.mark.parametrize(
    ("body", "param", "said"),
    [
        (body_of(max_tokens=None), "max_tokens", "required"),
        (body_of(temperature=3), "temperature", "less than"),
        (body_of([{"type": "audio"}]), BLOCK, "document"),
        (
            body_of([{"type": "image", "source": {"type": "file", "file_id": "f"}}]),
            f"{BLOCK}.source",
            "base64",
        ),
        (
            body_of([block("document", PAGES, citations={"enabled": True})]),
            f"{BLOCK}.citations",
            "not supported",
        ),
        (
            body_of(
                [{"type": "tool_result", "tool_use_id": "a", "content": [block("image", b"?")]}], system="S"
            ),
            f"{BLOCK}.content[0]",
            f"{BLOCK}.content[0]",
        ),
        (body_of([{"type": "thinking"}]), "messages[0]", '"assistant"'),
        (body_of(tools=[{"type": "web_search_20250305", "name": "web_search"}]), "tools[0]", "input_schema"),
        (body_of(tool_choice={"type": "tool", "name": "absent"}), "tool_choice", "List it"),
        (
            body_of(output_config={"format": {"type": "json_schema", "schema": {"kind": "string"}}}),
            "output_config.format",
            "output_config.format",
        ),
        (body_of(output_format=FORMAT, output_config={"format": FORMAT}), "output_format", "both give"),
        (body_of("many words " * 20_000), "messages", "prompt is too long"),
        (body_of([text("")] * 10_001), "messages", "Send fewer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal_names_the_field_as_the_client_wrote_it(site, body, param, said):
    error = refusal(site, body | {"stream": True})
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert said in error["message"]


@pytest.mark.slow
def test_malformed_body_never_gets_a_server_error(site):
    inner = {"type": "document", "source": {"type": "content", "content": [text("a")]}, "title": "t"}
    found = {"type": "search_result", "source": "s", "title": "t", "content": [text("a")]}
    thought = {"type": "thinking", "thinking": "", "signature": "vlplat:YQ=="}
    messages = [
        {"role": "user", "content": [block("image", CAT, detail="low"), inner]},
        {
            "role": "assistant",
            "content": [thought, {"type": "tool_use", "id": "a", "name": "n", "input": {}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [found]}]},
    ]
    good = body_of(messages=messages, system=[text("S")], stop_sequences=["x"], top_p=0.5, seed=1, **CALLING)
    good |= {"thinking": {"type": "adaptive"}, "max_tokens": 1}
    good |= {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"enum": [1]}}}}
    assert site.http.post("/v1/messages", json=good).is_success
    junk = [
        None,
        True,
        -1,
        0.5,
        10**30,
        "",
        "?",
        "\ud800",
        "vlplat:%",
        "image",
        [],
        [[]],
        [1],
        {},
        {"type": []},
    ]

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    draw, refused = random.Random(0), 0
    for _ in range(250):
        body = copy.deepcopy(good)
        node, key = draw.choice(list(places(body)))
        node[key] = draw.choice(junk)
        path = (
            "/v1/messages" if body["max_tokens"] == 1 and draw.random() < 0.3 else "/v1/messages/count_tokens"
        )
        response = site.http.post(path, content=json.dumps(body))
        if not response.is_success:
            refused += 1
            assert response.status_code < 500, (key, node[key], response.text)
            assert (response.json()["error"]["param"] or "").startswith(tuple(good)), response.text
    assert refused > 120


def test_replies_events_and_errors_fit_the_description(site):
    description = site.http.get("/openapi.json").json()

    def check(value, schema):
        jsonschema.validate(value, schema | {"components": description["components"]})

    route, body = description["paths"]["/v1/messages"]["post"], body_of([block("image", CAT)], **CALLING)
    replies, errors = (route["responses"][status]["content"] for status in ("200", "4XX"))
    check(body | {"system": "S"}, route["requestBody"]["content"]["application/json"]["schema"])
    check(site.http.post("/v1/messages", json=body).json(), replies["application/json"]["schema"])
    check(site.http.post("/v1/messages", json={}).json(), errors["application/json"]["schema"])
    fields = Parser().feed(site.http.post("/v1/messages", json=body | {"stream": True}).content)
    for (_, name), (_, data) in zip(fields[::2], fields[1::2], strict=True):
        assert json.loads(data)["type"] == name.decode()
        check(json.loads(data), replies["text/event-stream"]["x-event-data"])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("messages"), VLPLAT_API_KEY="sesame") as cluster:
        cluster.supervisor("serve")
        cluster.launch()
        with connect(cluster.site, "sesame") as cluster.client:
            yield cluster


@pytest.mark.slow
def test_client_that_leaves_cancels_its_request_and_is_counted(cluster):
    with cluster.client.messages.stream(**body_of("Deadlock.", model="m")) as stream:
        next(stream.text_stream)
    series = 'vlplat_requests_total{model="m",outcome="abandoned"} 1.0'
    eventually(lambda: series in cluster.site.http.get("/metrics").text)
    eventually(lambda: not cluster.replicas()[0]["stats"].get("open"))


@pytest.mark.slow
def test_stream_outlives_its_replica(cluster):
    [pid] = cluster.ready(1)
    with cluster.client.messages.stream(
        **body_of("Deadlock.", model="m")
    ) as stream:  # it stops at three words
        for _ in range(3):
            next(stream.text_stream)
        send(pid)
        reply = stream.get_final_message()
    assert [own.text for own in reply.content] == [weightless.expected_text("Deadlock.", 6)]
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 6)


@pytest.mark.slow
def test_failure_in_mid_stream_is_raised_by_the_client(cluster, tmp_path):
    cluster.site.launch(weightless.install(tmp_path, resumes=False), "brief", backend="weightless")
    events = cluster.client.messages.create(**body_of("Poison.", model="brief"), stream=True)
    assert next(events).type == "message_start"
    with pytest.raises(anthropic.APIStatusError, match="Send the request again") as failed:
        list(events)
    assert ErrorResponse.model_validate(failed.value.body).error.type == "overloaded_error"
