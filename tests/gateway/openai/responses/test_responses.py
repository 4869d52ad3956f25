"""The Responses route of a real server, through the `openai` package."""

import base64
import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support import thinking
from tests.support.documents import fade, pdf, video
from tests.support.photos import image_part, photo, user
from tests.support.responses import checked_events, checked_response, text_in

CAT = photo("chelsea", (100, 60))
IMAGE = {"type": "input_image", "image_url": image_part(CAT)["image_url"]["url"], "detail": "auto"}
ABOUT_CAT = [{"role": "user", "content": [IMAGE, {"type": "input_text", "text": "What is this?"}]}]
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Now.", "parameters": SCHEMA | {"additionalProperties": False}}
WEATHER = {"type": "function", **FUNCTION}


class Pet(BaseModel):
    kind: Literal["cat", "dog"]


@pytest.fixture(scope="module")
def responses(site):
    with openai.OpenAI(base_url=f"{site.url}/v1", api_key="unused", max_retries=0) as client:
        yield client.responses


def post(site, **fields):
    return site.http.post(
        "/v1/responses", json={"model": "tiny", "input": "Hi", "max_output_tokens": 8} | fields
    )


def both_ways(site, **fields):
    """The whole reply, once the stream has been seen to end with the same."""
    reply, stream = post(site, **fields), post(site, stream=True, **fields)
    assert reply.is_success, reply.text
    whole, last = checked_response(reply.text), checked_events(stream.text)[-1]["response"]
    outlines = [
        [(item["type"], item["status"], text_in(item)) for item in own["output"]] for own in (whole, last)
    ]
    assert outlines[0] == outlines[1]
    assert (whole["status"], whole["usage"]["total_tokens"]) == (
        last["status"],
        last["usage"]["total_tokens"],
    )
    return whole


def assert_same(response, chat):
    chat = chat.json()
    assert text_in(response["output"][-1]) == chat["choices"][0]["message"]["content"]
    assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]


def test_image_is_answered_as_in_chat(site, responses):
    reply = responses.create(model="tiny", input=ABOUT_CAT, instructions="Be brief.", max_output_tokens=8)
    system = {"role": "system", "content": "Be brief."}
    assert_same(reply.to_dict(), site.chat("tiny", system, user(CAT, "What is this?"), max_tokens=8))
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert reply.images[0]["part"] == "input[0].content[0]"
    assert reply.usage.input_tokens_details.image_tokens == reply.images[0]["tokens"] > 0


def test_pdf_video_and_chats_own_fields_are_read(site):
    document, clip = (
        base64.b64encode(file).decode() for file in (pdf("A", "B", size=(90, 90)), video(fade(4)))
    )
    file = {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{document}", "pages": "2"}
    ours = [{"type": "input_file", **file}, {"type": "input_video", "video_url": clip}]
    chats = [{"type": "file", "file": file}, {"type": "video_url", "video_url": {"url": clip}}]
    sampling = {"temperature": 1.5, "seed": 3, "top_k": 40}
    reply = checked_response(post(site, input=[{"role": "user", "content": ours}], **sampling).text)
    assert_same(reply, site.chat("tiny", {"role": "user", "content": chats}, max_tokens=8, **sampling))
    assert (reply["images"][0]["page"], "seconds" in reply["images"][1]) == (2, True)


def test_parse_and_stream_give_the_clients_own_class(responses):
    asked = {"model": "tiny", "input": ABOUT_CAT, "text_format": Pet, "max_output_tokens": 60}
    parsed = responses.parse(**asked).output_parsed
    with responses.stream(**asked) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        assert stream.get_final_response().output_parsed == Pet.model_validate_json(text) == parsed


def test_stream_and_whole_reply_have_the_same_logprobs_as_chat(site):
    asked = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "metadata": {"job": "7"}}
    whole, events = both_ways(site, **asked), checked_events(post(site, stream=True, **asked).text)
    chat = site.chat("tiny", user("Hi"), max_tokens=8, logprobs=True).json()["choices"][0]["logprobs"]
    streamed = [token for event in events if "delta" in event for token in event["logprobs"]]
    for tokens in (whole["output"][0]["content"][0]["logprobs"], streamed):
        assert [(own["bytes"], len(own["top_logprobs"])) for own in tokens] == [
            (own["bytes"], 2) for own in chat["content"]
        ]
    assert (whole["metadata"], whole["store"]) == ({"job": "7"}, False)


def test_round_of_tool_use_with_an_image_in_its_result(site, responses):
    tools, history = (
        [{"type": "web_search"}, WEATHER | {"strict": True}],
        [{"role": "user", "content": "Rain?"}],
    )
    forced = {"tool_choice": {"type": "function", "name": "weather"}, "max_output_tokens": 120}
    with responses.stream(model="tiny", input=history, tools=tools, **forced) as stream:
        first = stream.get_final_response()
    [call] = first.output
    assert (call.name, call.parsed_arguments["city"] in ("Oslo", "Rome")) == ("weather", True)
    assert [tool.type for tool in first.tools] == ["function"]

    result = {"type": "function_call_output", "call_id": call.call_id, "output": [IMAGE]}
    late = {"role": "developer", "content": "Be brief."}
    second = responses.create(
        model="tiny", input=[*history, call, result, late], tools=tools, max_output_tokens=8
    )
    calling = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "weather", "arguments": call.arguments}}],
    }
    turns = [*history, calling, user(CAT) | {"role": "tool"}, late]
    assert_same(second.to_dict(), site.chat("tiny", *turns, tools=[{"function": FUNCTION}], max_tokens=8))
    assert second.images[0]["part"] == "input[2].output[0]"


def test_call_in_a_namespace_comes_back_in_it_and_can_be_sent_again(site):
    tools = [{"type": "namespace", "name": "sky", "description": "Above.", "tools": [WEATHER]}]
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    [call] = both_ways(site, max_output_tokens=120, **forced)["output"]
    assert (call["namespace"], call["name"], call["status"]) == ("sky", "weather", "completed")
    assert "city" in json.loads(call["arguments"])
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Dry."}
    assert post(site, input=[{"role": "user", "content": "Hi"}, call, result], tools=tools).is_success


def test_previous_response_id_is_refused_and_its_advice_works(responses):
    first = responses.create(model="tiny", input="Hi", max_output_tokens=4, store=True)
    with pytest.raises(openai.BadRequestError, match="Send the whole conversation in input") as refusal:
        responses.create(model="tiny", input="And?", previous_response_id=first.id)
    assert refusal.value.param == "previous_response_id"
    whole = [{"role": "user", "content": "Hi"}, *first.output, {"role": "user", "content": "And?"}]
    second = responses.create(model="tiny", input=whole, max_output_tokens=4)
    assert second.usage.input_tokens > first.usage.input_tokens


def said(*parts):
    return {"input": [{"role": "user", "content": list(parts)}]}


UNENFORCEABLE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": []}, "input", "Send a text"),
        ({"input": "word " * 20_000}, "input", "context"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", '"store": false'),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "function_call_output"),
        ({"input": [{"type": "function_call_output", "call_id": "a"}]}, "input[0].output", "required"),
        (said({"type": "input_file", "file_id": "f"}), "input[0].content[0]", "file_data"),
        (said({"type": "input_audio"}), "input[0].content[0]", "input_image"),
        (
            said(IMAGE, IMAGE | {"image_url": "data:image/png;base64,AAAA"}),
            "input[0].content[1]",
            "content[1]",
        ),
        ({"tools": [{"type": "web_search"}]}, "tools", "as a function"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "tool_choice", "name a function"),
        ({"tools": [{"type": "web_search"}, WEATHER, WEATHER]}, "tools[2]", "Rename one"),
        (
            {"text": {"format": {"type": "json_schema", "schema": UNENFORCEABLE}}},
            "text.format",
            "uniqueItems",
        ),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"a": "b"}}}},
            "text.format",
            "in text.format",
        ),
        ({"response_format": {"type": "json_object"}}, "response_format", "Use text.format"),
        ({"system": "Be brief."}, "system", "Use instructions"),
        ({"json_schema": SCHEMA}, "json_schema", "Use text.format"),
        ({"background": True}, "background", "not supported"),
        ({"top_k": -5}, "top_k", "-1"),
        ({"n": 2}, "n", "/v1/chat/completions"),
    ],
)
def test_refusal_names_the_field_as_the_client_wrote_it(site, fields, param, words):
    response = post(site, stream=True, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert words in response.json()["error"]["message"]


@pytest.mark.slow
def test_thought_is_an_item_that_can_be_sent_back(site, tiny):
    site.launch(tiny("qwen3_vl"), "reasoner", devices="cpu", chat_template=thinking.template())
    try:
        asked = {"model": "reasoner", "max_output_tokens": 30}
        cut = both_ways(site, **asked, reasoning={"effort": "low"})
        assert [(item["type"], item["status"]) for item in cut["output"]] == [("reasoning", "incomplete")]
        assert cut["usage"]["output_tokens_details"]["reasoning_tokens"] == 30
        off = both_ways(site, **asked, reasoning={"effort": "none"})
        assert [item["type"] for item in off["output"]] == ["message"]

        thought, message = both_ways(site, **asked, thinking_budget=5, reasoning={"summary": "auto"})[
            "output"
        ]
        assert thought["summary"][0]["text"] == text_in(thought) != ""
        hello = {"role": "user", "content": "Hi"}
        earlier = {"role": "assistant", "content": text_in(message), "reasoning_content": text_in(thought)}
        again = both_ways(site, **asked, input=[hello, thought, message, hello], enable_thinking=False)
        assert_same(again, site.chat("reasoner", hello, earlier, hello, max_tokens=30, enable_thinking=False))
    finally:
        site.http.delete("/v1/models/reasoner")
