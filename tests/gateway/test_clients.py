"""Other people's clients, unchanged, and the description that they are generated from."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from xinference_client import RESTfulClient

from tests.support.cluster import Cluster
from tests.support.documents import pdf
from tests.support.photos import image_part, photo, user
from tests.support.weightless import expected_text

CAT = photo("chelsea", (200, 120))


class Pet(BaseModel):
    """Record a pet."""

    kind: Literal["cat", "dog"]
    asleep: bool


@pytest.fixture(scope="module")
def completions(site):
    with openai.OpenAI(base_url=f"{site.url}/v1", api_key="unused", max_retries=0) as client:
        yield client.chat.completions


def test_openai_parses_structured_answers(completions):
    reply = completions.parse(model="tiny", messages=[user(CAT, "Who?")], response_format=Pet, n=2)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Pet, Pet]
    begun = completions.create(
        model="tiny", messages=[user("Hi")], response_format={"type": "json_object"}, max_tokens=6
    )
    assert begun.choices[0].message.content.lstrip().startswith("{")


def test_openai_streams_a_tool_call_and_sends_it_back(completions):
    fields = {"model": "tiny", "tools": [openai.pydantic_function_tool(Pet)], "max_tokens": 200}
    messages, named = [user("Who?")], {"type": "function", "function": {"name": "Pet"}}
    with completions.stream(messages=messages, tool_choice=named, **fields) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Pet)
    assert len(pieces) > 5
    whole = completions.create(messages=messages, tool_choice="required", parallel_tool_calls=False, **fields)
    assert whole.choices[0].message.tool_calls[0].function.arguments == call.function.arguments

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": [image_part(CAT)]}]
    for mode in ("auto", "none"):
        reply = completions.create(messages=messages, tool_choice=mode, **fields | {"max_tokens": 5})
        assert reply.choices[0].message.content
        assert reply.usage.prompt_tokens_details.image_tokens == 24


def test_choices_differ_and_are_the_same_streamed(completions):
    fields = {"model": "tiny", "messages": [user(CAT)], "n": 3, "seed": 4, "temperature": 1, "max_tokens": 9}
    whole, streamed = completions.create(**fields), ["", "", ""]
    for choice in (choice for chunk in completions.create(stream=True, **fields) for choice in chunk.choices):
        streamed[choice.index] += choice.delta.content or ""
    assert [choice.message.content for choice in whole.choices] == streamed
    assert (len(set(streamed)), whole.usage.completion_tokens) == (3, 27)


def test_logit_bias_forces_a_token_and_bans_one(completions):
    def tokens(bias):
        reply = completions.create(model="tiny", messages=[user("Hi")], max_tokens=3, logit_bias=bias)
        return reply.choices[0].message.content

    assert tokens({"0": 100}) == "!!!"
    assert tokens({"0": -100, "1": 100}) == '"""'


def test_langchain_chats_streams_and_uses_schemas_and_tools(site):
    model = ChatOpenAI(
        model="tiny", base_url=f"{site.url}/v1", api_key="unused", max_tokens=150, max_retries=0
    )
    page = {"type": "file", "base64": image_part(pdf("A"))["image_url"]["url"].partition(",")[2]}
    page |= {"mime_type": "application/pdf", "filename": "a.pdf"}
    question = [HumanMessage([image_part(CAT), page, {"type": "text", "text": "Who?"}])]
    brief = model.bind(max_tokens=8, extra_body={"max_image_tokens": 60})
    assert "".join(chunk.content for chunk in brief.stream(question)) == brief.invoke(question).content != ""
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Pet, method=method, strict=True).invoke("Who?"), Pet)
    call = model.bind_tools([Pet], tool_choice="any", strict=True, parallel_tool_calls=False).invoke("Who?")
    result = ToolMessage("Saved.", tool_call_id=call.tool_calls[0]["id"])
    assert brief.bind_tools([Pet]).invoke([HumanMessage("Who?"), call, result]).content


def test_xinference_chats_about_an_image(site):
    model = RESTfulClient(site.url).get_model("tiny")
    reply = model.chat([user(CAT, "Who?")], enable_thinking=False, generate_config={"max_tokens": 5})
    assert reply["choices"] == site.chat("tiny", user(CAT, "Who?"), max_tokens=5).json()["choices"]


def test_xinference_launches_lists_streams_and_terminates_with_a_key(tmp_path):
    with Cluster(tmp_path, VLPLAT_API_KEY="sesame") as cluster:
        cluster.supervisor("serve")
        client = RESTfulClient(cluster.site.url, api_key="sesame")
        name = client.launch_model("m", model_engine="weightless", model_path=str(cluster.plugin), replica=2)
        assert list(client.list_models()) == [name] == ["m"]
        chunks = client.get_model(name).chat([user("Hi")], generate_config={"stream": True})
        assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == expected_text("Hi", 10)
        client.terminate_model(name)
        assert client.list_models() == {}
        with pytest.raises(RuntimeError, match="vlplat models"):
            client.launch_model("qwen2.5-vl-instruct", model_engine="transformers", model_size_in_billions=5)


def test_replies_and_events_fit_the_description(site):
    description = site.http.get("/openapi.json").json()

    def check(value, schema):
        jsonschema.validate(value, schema | {"components": description["components"]})

    route = description["paths"]["/v1/chat/completions"]["post"]
    replies = route["responses"]["200"]["content"]
    body = {
        "model": "tiny",
        "messages": [user(CAT, "Hi")],
        "logprobs": True,
        "top_logprobs": 1,
        "boxes": True,
    }
    for more in (
        {"max_tokens": 2},
        {"tools": [openai.pydantic_function_tool(Pet)], "tool_choice": "required"},
    ):
        more |= {"parallel_tool_calls": False}
        check(body | more, route["requestBody"]["content"]["application/json"]["schema"])
        check(
            site.http.post("/v1/chat/completions", json=body | more).json(),
            replies["application/json"]["schema"],
        )
        streamed = body | more | {"stream": True, "stream_options": {"include_usage": True}}
        for event in site.http.post("/v1/chat/completions", json=streamed).text.split("\n\n")[:-2]:
            check(json.loads(event[6:]), replies["text/event-stream"]["x-event-data"])
    assert all(path in site.http.get("/docs").text for path in description["paths"])


def test_schemathesis_finds_no_server_error_and_no_reply_that_was_not_described(site, tmp_path):
    """Routes that would launch, end or lock something are left to a server with no worker."""

    def run(server, description, *flags):
        (tmp_path / "openapi.json").write_text(json.dumps(description))
        command = [Path(sys.executable).with_name("st"), "run", "openapi.json", "--url", server.url, *flags]
        checks = (
            "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        )
        command += [
            "--checks",
            checks,
            "--phases",
            "fuzzing",
            "--seed",
            "1",
            "--suppress-health-check",
            "all",
        ]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr

    description = site.http.get("/openapi.json").json()
    schemas = description["components"]["schemas"]
    chat = description["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"][
        "schema"
    ]
    chat["properties"] |= {
        "model": {"const": "tiny"},
        "max_completion_tokens": {"const": 2},
        "n": {"enum": [1, 2]},
    }
    chat["required"].append("max_completion_tokens")
    for name, field in (("ImageUrl", "url"), ("File", "file_data"), ("VideoUrl", "url")):  # never a host
        schemas[name]["properties"][field] = {"enum": [image_part(CAT)["image_url"]["url"], ""]}
    run(site, description, "--include-path", "/v1/chat/completions", "--max-examples", "25")
    with Cluster(tmp_path, VLPLAT_API_KEY="sesame") as cluster:
        cluster.supervisor()
        skipped = "^/(ready|v1/(clusters|chat/completions))$"
        run(
            cluster.site,
            description,
            "--exclude-path-regex",
            skipped,
            "-n",
            "5",
            "-H",
            "Authorization: Bearer sesame",
        )
