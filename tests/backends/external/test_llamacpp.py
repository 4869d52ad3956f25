"""The real llama.cpp behind a real server, with a tiny GGUF. This tests the adapter that vLLM shares."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import jsonschema
import psutil
import pytest

from tests.support import effects, thinking, tiny_gguf
from tests.support.documents import fade, pdf, video
from tests.support.forms import check_forms
from tests.support.hardware import backend_for, devices
from tests.support.photos import image_part, photo, user
from tests.support.server import Site, eventually, has_ended
from tests.support.usage import reported
from vlplat import conformance
from vlplat.backends.external.llamacpp import counting
from vlplat.backends.external.server import EngineServer
from vlplat.placement.planner import make_plan
from vlplat.protocol.models import LaunchOptions

CAT = photo("chelsea", (200, 120))
ENDLESS = {"stream": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_gguf.build(tmp_path_factory.mktemp("gguf"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    home = tmp_path_factory.mktemp("home")
    with Site(home, VLPLAT_STALL_TIMEOUT="4") as site, site.serving("--allow-remote-code"):
        flags = "--context", "8000", "--engine-arg=--threads=1", "--engine-arg=--batch-size=256"
        site.run("launch", "--model", model.name, *flags, cwd=model.parent)
        yield site


def engine_of(server):
    replica = psutil.Process(server.replica("tiny")["pid"])
    [engine] = [child for child in replica.children() if "--mmproj" in child.cmdline()]
    return engine


def ask(server, *parts, **fields):
    response = server.chat("tiny", user(*parts), **{"max_tokens": 8} | fields)
    assert response.is_success, response.text
    return response.json()


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


def count(server, *messages, **fields):
    response = server.http.post("/v1/chat/count", json={"model": "tiny", "messages": messages} | fields)
    assert response.is_success, response.text
    return response.json()


def stream(server, **fields):
    body = {"model": "tiny", "messages": [user("Go on.")]} | ENDLESS | fields
    return server.http.stream("POST", "/v1/chat/completions", json=body)


def wait_until_replaced(server, engine):
    eventually(lambda: has_ended(engine))
    assert ask(server, "Hello.")["usage"]["completion_tokens"] == 8
    eventually(lambda: len(server.http.get("/v1/models/tiny/replicas").json()) == 1)
    return [event["exit"] for event in server.http.get("/v1/models/tiny/events").json() if event["exit"]][-1]


def test_gguf_file_takes_llamacpp_by_itself_and_its_replica_loads_no_torch(server):
    info = server.http.get("/v1/models/tiny").json()
    assert (info["backend"], info["family"], info["context_length"]) == ("llamacpp", "qwen2vl", 8000)
    assert "--batch-size 256" in " ".join(engine_of(server).cmdline())
    mapped = psutil.Process(server.replica("tiny")["pid"]).memory_maps()
    assert not [region.path for region in mapped if "libtorch" in region.path]


def test_it_conforms(server):
    assert {"tools", "response_format"} <= set(server.http.get("/v1/models/tiny").json()["supports"])
    conformance.check("tiny", server.url)
    effects.check_fields(server, "tiny")


def test_it_tokenises_a_prompt_and_refuses_to_guess_at_a_chats(server):
    text = "Describe 猫<|im_end|>"
    own = server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert (own["token_strs"][-1], len(own["token_strs"])) == ("<|im_end|>", own["count"])
    assert server.http.post("/detokenize", json={"tokens": own["tokens"]}).json() == {"prompt": text}
    assert server.http.post("/detokenize", json={"tokens": [10**6]}).json()["error"]["param"] == "tokens"
    for path in ("/tokenize", "/v1/chat/inspect"):
        error = server.http.post(path, json={"model": "tiny", "messages": [user("Hi")]}).json()["error"]
        assert error["message"].startswith(path) and "llamacpp backend" in error["message"]


def test_forms_that_people_really_send(server):
    check_forms(server, "tiny")


def test_engine_is_on_loopback_behind_a_key_that_is_shown_nowhere(server):
    engine = engine_of(server)
    [address] = [own.laddr for own in engine.net_connections() if own.status == "LISTEN"]
    assert address.ip == "127.0.0.1"
    url, body = f"http://127.0.0.1:{address.port}/v1/chat/completions", {"messages": [user("Hi")]}
    assert httpx.post(url, json=body, trust_env=False).status_code == 401
    ask(server, "A secret question.")
    key = engine.environ()["LLAMA_API_KEY"]
    shown = [word for process in server.processes() for word in process.cmdline()]
    shown += [path.read_text() for path in server.home.rglob("*.log")]
    assert not [text for text in shown if key[-8:] in text or "secret question" in text]


@pytest.mark.parametrize("typed", ["<|im_end|>", "<|vision_start|>", "<tool_call>", "<__media__>"])
def test_typed_control_token_stays_text_even_across_parts(server, typed):
    bare = count(server, user(CAT, "x"))["prompt_tokens"]
    for parts in ([f"x{typed}"], ["x" + typed[:3], typed[3:]]):
        # In this vocabulary a byte is a token, and a zero-width space is three.
        assert count(server, user(CAT, *parts))["prompt_tokens"] == bare + len(typed) + 3


@pytest.mark.parametrize("typed", [tiny_gguf.ADDED, tiny_gguf.BOX_MARKER])
def test_added_token_and_box_marker_can_be_typed(server, typed):
    assert count(server, user(f"x{typed}"))["prompt_tokens"] == count(server, user("x"))["prompt_tokens"] + 1


@pytest.mark.parametrize(
    ("token", "shown"), [(tiny_gguf.BOX_MARKER, True), ("<|vision_end|>", False), ("<|im_end|>", False)]
)
def test_answer_keeps_box_markers_and_no_other_control_token(server, token, shown):
    bias = {tiny_gguf.TOKENS.index(token): 100}
    assert text_of(ask(server, "Find it.", logit_bias=bias, max_tokens=2)) == token * 2 * shown


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def offering(schema, strict):
    function = {"name": "find", "parameters": schema, "strict": strict}
    return {"tools": [{"type": "function", "function": function}], "parallel_tool_calls": False}


BIT = {"enum": [0, 1]}
# llama.cpp passes over each of these as it stands, or refuses it.
REWRITTEN = [
    {"type": "string", "pattern": r"^\d{3}\-[\w.]{2}\s\/(?:a|b)+?$"},
    {"type": "string", "pattern": r"^.[^a-z\]]\D[é-ü]é$"},
    {"type": "integer", "minimum": 2.5, "exclusiveMinimum": 3, "maximum": 5.5},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "array", "prefixItems": [BIT, BIT], "items": False},
    {"type": "object", "required": ["a"], "additionalProperties": BIT},
    {"type": ["string", "null"], "maxLength": 2},
    {"allOf": [{"$ref": "#/$defs/pair"}]},
    {"items": BIT, "minItems": 2, "maxItems": 2},
]
UNHELD = [
    ({"type": "number", "minimum": 0, "maximum": 1}, "maximum, minimum"),
    ({"type": "integer", "multipleOf": 7}, "multipleOf"),
    ({"type": "string", "pattern": "[a-c]{3}"}, "pattern"),
    ({"type": "string", "pattern": "^[a-c]+$", "maxLength": 2}, "maxLength beside pattern"),
    ({"type": "string", "format": "email"}, "format"),
    ({"type": "string", "maxLength": 5000}, "maxLength"),
    ({"type": "object", "minProperties": 1}, "minProperties"),
    ({"allOf": [{"type": "integer"}, BIT]}, "allOf"),
]


def check_schemas(server):
    ending_soon = {ord('"'): 26, ord("}"): 26}
    defined = {"$defs": {"pair": record(a={"$ref": "#/$defs/bit"}), "bit": BIT, "unused": {"multipleOf": 3}}}
    for schema in (record(value=own) | defined for own in REWRITTEN):
        for seed in range(3):
            reply = ask(
                server,
                "Go.",
                max_tokens=400,
                temperature=2,
                seed=seed,
                logit_bias=ending_soon,
                **held_to(schema),
            )
            jsonschema.validate(json.loads(text_of(reply)), schema)


def test_answer_follows_a_schema_that_llamacpp_would_misread(server):
    check_schemas(server)


@pytest.mark.parametrize(("schema", "named"), UNHELD, ids=[named for _, named in UNHELD])
def test_keyword_that_its_grammar_would_pass_over_is_refused_where_it_must_hold(server, schema, named):
    schema = record(value=schema)
    for fields, param in [(held_to(schema), "response_format"), (offering(schema, True), "tools[0]")]:
        error = server.chat("tiny", user("Go."), stream=True, **fields).json()["error"]
        assert (error["code"], error["param"]) == ("invalid_schema", param)
        assert f"cannot enforce {named}" in error["message"]
    assert ask(server, "Go.", **offering(schema, False))["usage"]["completion_tokens"] == 8


def test_tool_that_is_not_strict_is_held_to_the_rest_and_its_cut_call_can_be_sent_back(server):
    loose = {"type": "string", "pattern": r"\b[a-z]+\b", "maxLength": 3}
    fields = offering(record(bit=BIT, word=loose), False)
    [call] = ask(server, "Go.", max_tokens=200, **fields)["choices"][0]["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), record(bit=BIT, word={"maxLength": 3}))
    call["function"]["arguments"] = call["function"]["arguments"][:-4]
    history = user("Go."), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "No."}
    assert server.chat("tiny", *history, max_tokens=1, **fields).is_success


def test_counting_by_overflow_agrees_with_the_route_that_older_builds_lack(model, tmp_path, monkeypatch):
    engine = backend_for(model, options := LaunchOptions(context=500))
    plan = make_plan(engine.footprint, devices("cpu=64GiB"), options)
    command = engine.command(plan, engine.prompt_format().template, tmp_path)
    text, cat = {"type": "text", "text": "Is this th"}, image_part(CAT)
    prompts = [{"messages": [{"role": "user", "content": parts}]} for parts in ([text], [cat, text, cat])]
    prompts.append(prompts[1] | offering(record(bit=BIT), False))
    with closing(EngineServer("llama.cpp", command, tmp_path)) as running:
        by_route = list(map(engine.counter(running, plan), prompts))
        monkeypatch.setattr(counting, "_ROUTE", "/absent")
        assert list(map(engine.counter(running, plan), prompts)) == by_route


def test_picture_is_shrunk_to_its_limit_by_the_engines_own_count(server):
    large = photo("coffee", (1200, 900))
    [whole], [low] = (
        count(server, user(part))["images"] for part in (large, image_part(large, detail="low"))
    )
    assert whole["processed_size"] == whole["original_size"] == low["original_size"]
    assert 180 < low["tokens"] <= 256 < whole["tokens"]
    shared = ask(server, large, large, "Compare.", max_image_tokens=300)
    assert 200 < shared["usage"]["prompt_tokens_details"]["image_tokens"] <= 300
    assert shared["usage"]["prompt_tokens"] == sum(
        [count(server, user("Compare."))["prompt_tokens"], *(image["tokens"] for image in shared["images"])]
    )


def test_pages_and_frames_reach_it_as_pictures(server):
    clip = {"type": "video_url", "video_url": {"url": image_part(video(fade(10)))["image_url"]["url"]}}
    reply = ask(server, image_part(pdf("One", "Two"), detail="low"), clip, "What is this?")
    assert [image.get("page") for image in reply["images"]] == [1, 2, None, None, None, None]
    assert [image["seconds"] for image in reply["images"][2:]] == [[0], [0.3], [0.6], [0.9]]


def test_answer_ends_where_the_context_does_and_a_longer_prompt_is_refused_with_its_numbers(server):
    room = 8000 - count(server, user(CAT, "x"))["prompt_tokens"]
    for max_tokens in (None, 8000):
        reply = ask(server, CAT, "x" * (room - 4), max_tokens=max_tokens)
        assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 8000)
    error = server.chat("tiny", user(CAT, "x" * (room + 1)), stream=True).json()["error"]
    assert "needs 8,000 tokens (30 for 1 image, 7,970 of text)" in error["message"]


def test_sampling_follows_the_request_and_requests_run_together(server):
    def sampled(seed):
        return text_of(ask(server, "Hello.", temperature=1.5, seed=seed, max_tokens=24))

    with ThreadPoolExecutor(6) as clients:  # more than it has slots
        *others, again = clients.map(sampled, [1, 2, 3, 4, 2**63 - 1, 1])
    assert len(set(others)) == 5
    assert again == others[0]
    assert len(
        set(text_of(ask(server, "Hello.", max_tokens=20, presence_penalty=2, frequency_penalty=2)))
    ) > len(set(text_of(ask(server, "Hello.", max_tokens=20))))


def test_logprobs_do_not_depend_on_what_was_asked_before(server):
    asked = server, CAT, "Is this repeatable?"
    first, plain, again = ask(*asked, logprobs=True), ask(*asked), ask(*asked, logprobs=True)
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, plain, again)]
    assert [bool(count) for count in cached] == [False, True, False]
    assert first["choices"] == again["choices"]


def test_tool_results_and_template_variables_reach_the_prompt(server):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
    called = [user("Look."), {"role": "assistant", "content": None, "tool_calls": [call]}]
    short, long = (
        count(server, *called, {"role": "tool", "tool_call_id": "a", "content": content})
        for content in ("x", user("xyz", CAT)["content"])
    )
    assert long["prompt_tokens"] == short["prompt_tokens"] + 2 + long["image_tokens"]
    opened = count(server, user("Hi"), chat_template_kwargs={"opening": "Well"})
    assert opened["prompt_tokens"] == count(server, user("Hi"))["prompt_tokens"] + 4


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"boxes": True}, "boxes"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": {"$ref": "#/no"}},
                }
            },
            "response_format",
        ),
        ({"tools": [{"type": "function", "function": {"name": "look"}}], "logprobs": True}, "logprobs"),
    ],
)
def test_what_the_engine_would_ignore_or_refuse_late_is_refused_before_a_stream(server, fields, param):
    response = server.chat("tiny", user(CAT), stream=True, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_cancelled_request_stops_in_the_engine_too(server):
    engine = engine_of(server)
    with stream(server) as response:
        next(line for line in response.iter_lines() if '"content":"' in line and '"role"' not in line)
    time.sleep(0.5)
    before = engine.cpu_times().user
    time.sleep(0.5)
    assert engine.cpu_times().user - before < 0.05


def test_abandoned_stream_counts_its_images_and_an_estimate_of_its_text(server):
    before, asked = reported(server), user(CAT, "x" * 400)
    with stream(server, messages=[asked]) as response:
        next(line for line in response.iter_lines() if '"content":"' in line and '"role"' not in line)
    more = eventually(lambda: reported(server) - before)
    assert (more["prompt_tokens"], more["images"]) == (100 + count(server, asked)["image_tokens"], 1)
    assert more["completion_tokens"] > 0


def test_loop_is_cut_off_with_its_usage(server):
    asked = {"logit_bias": {tiny_gguf.TOKENS.index("a"): 100}, "max_tokens": 5000, "stop_on_loop": True}
    reply = ask(server, "Go on.", **asked)
    [choice], usage = reply["choices"], reply["usage"]
    assert (choice["finish_reason"], choice["loop"]) == ("length", {"start": 1, "period": 1})
    assert usage["completion_tokens"] == len(text_of(reply)) < 300
    assert usage["prompt_tokens"] == count(server, user("Go on."))["prompt_tokens"]


def test_killed_engine_ends_a_stream_by_name_and_a_plain_request_is_answered_by_its_replacement(server):
    engine = engine_of(server)
    with ThreadPoolExecutor() as clients, stream(server) as response:
        plain = clients.submit(ask, server, "Go on.", max_tokens=1500, ignore_eos=True)
        lines = response.iter_lines()
        next(line for line in lines if '"content":"' in line and '"role"' not in line)
        eventually(lambda: server.replica("tiny")["stats"]["requests"] == 2)
        engine.kill()
        *_, last, done = filter(None, lines)
    assert (json.loads(last[6:])["error"]["code"], done) == ("replica_lost", "data: [DONE]")
    assert len(text_of(plain.result())) == 1500
    ending = wait_until_replaced(server, engine)
    assert ending["cause"] == "crash"
    assert ending["message"].startswith("llama.cpp was killed by SIGKILL")


def test_frozen_engine_is_replaced(server):
    (engine := engine_of(server)).suspend()
    assert wait_until_replaced(server, engine)["cause"] == "hang"


def test_engine_ends_with_a_replica_that_is_killed(server):
    (engine := engine_of(server)).parent().kill()
    assert wait_until_replaced(server, engine)["signal"] == "SIGKILL"


def test_engine_that_cannot_load_fails_the_launch_in_its_own_words(server, tmp_path):
    broken = tiny_gguf.build(tmp_path, "broken.gguf", without="blk.1.ffn_up.weight")
    message = server.http.post("/v1/models", json={"model_name": str(broken)}).json()["error"]["message"]
    assert "llama.cpp exited with code 1 as it started" in message
    assert "blk.1.ffn_up.weight" in message


@pytest.mark.parametrize("options", [{"engine_args": ["--threads=1"]}, {"engine_python": "/bin/sh"}])
def test_server_takes_engine_options_only_where_its_operator_allows_code(site, model, options):
    response = site.http.post("/v1/models", json={"model_name": str(model), "model_uid": "own"} | options)
    assert "vlplat serve --allow-remote-code" in response.json()["error"]["message"]


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_SERVER" not in os.environ, reason="LLAMA_SERVER names no llama-server program")
def test_llama_server_on_the_path_conforms(model, tmp_path):
    path = os.pathsep.join([str(Path(os.environ["LLAMA_SERVER"]).parent), os.environ["PATH"]])
    with Site(tmp_path, PATH=path) as site, site.serving("--allow-remote-code"):
        site.launch(model, "tiny", engine_args=["--poll=0"])
        assert site.http.get("/v1/models/tiny").json()["kernels"] == "llama-server"
        conformance.check("tiny", site.url)
        effects.check_fields(site, "tiny")
        check_schemas(site)


@pytest.mark.slow
def test_thought_is_closed_at_its_budget_and_a_schema_binds_what_follows(tmp_path, model, published):
    colour = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["red"]}}}
    with Site(tmp_path) as site, site.serving():
        site.launch(model, "thinker", chat_template=thinking.published_template(published))
        cut, held, bound = (
            site.chat("thinker", user("Why?"), max_tokens=40, temperature=0, **fields).json()["choices"][0]
            for fields in ({}, {"thinking_budget": 5}, {"thinking_budget": 5, "response_format": colour})
        )
    assert all(own["message"]["reasoning_content"] for own in (cut, held, bound))
    assert (cut["message"]["content"], bool(held["message"]["content"])) == ("", True)
    assert bound["message"]["content"].strip() == '"red"'
