"""What is planned, passed and refused before an engine starts."""

import asyncio
import json
import shutil

import httpx
import pytest

from tests.support import thinking, tiny_gguf
from tests.support.hardware import GIB, backend_for, devices
from tests.support.local import request, says
from tests.support.original import change_json
from vlplat.backends.external.request import write_request
from vlplat.backends.external.response import EngineResponse
from vlplat.backends.external.vllm import guard as vllm_guard
from vlplat.cluster.worker.planning import Planner
from vlplat.cluster.worker.reservations import Reservations
from vlplat.models import gguf
from vlplat.models.prompt.tool_syntax import XML_CALLS
from vlplat.placement.planner import make_plan
from vlplat.protocol.chat import Tool, Tools
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import LaunchOptions

QWEN_7B, AWQ = "Qwen--Qwen2.5-VL-7B-Instruct", "Qwen--Qwen2-VL-2B-Instruct-AWQ"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_gguf.build(tmp_path_factory.mktemp("gguf"))


def gpus(count, gib):
    return ",".join(f"cuda:{index}={gib}GiB" for index in range(count))


def plan(folder, assume="cpu=64GiB", **fields):
    options = LaunchOptions(**fields)
    return make_plan(backend_for(folder, options).footprint, devices(assume), options)


def command(folder, assume, scratch, **fields):
    engine = backend_for(folder, options := LaunchOptions(**fields))
    made = make_plan(engine.footprint, devices(assume), options)
    started = engine.command(made, engine.prompt_format().template, scratch)
    return made, dict(zip(started.words, started.words[1:], strict=False)), started.variables


def test_tensor_parallel_gpus_each_hold_a_share_of_the_decoder_and_the_whole_encoder(published):
    folder = published(QWEN_7B)
    [whole, _] = plan(folder, gpus(1, 80), backend="vllm").devices
    made = plan(folder, f"{gpus(2, 80)},cuda:2=1GiB", backend="vllm", tp=2)
    first, second, host = made.devices
    assert set(made.device_map.values()) == {"cuda:0,cuda:1"}
    assert first.used_bytes == second.used_bytes
    assert 2 * first.kv_cache_bytes == made.kv_cache_tokens * 28 * 2 * 4 * 128 * 2
    encoder = 2 * first.weights_bytes - whole.weights_bytes
    assert (encoder, host.weights_bytes) == (pytest.approx(1.26 * GIB, rel=0.02), 0)


def test_refusal_offers_the_fewest_gpus_that_divide_and_fit(published):
    refused = plan(published(QWEN_7B), gpus(4, 11), backend="vllm")
    assert not refused.fits
    assert [remedy.options for remedy in refused.remedies] == [{"tp": 4}]


@pytest.mark.parametrize(
    ("name", "tp", "message"),
    [
        (QWEN_7B, 8, "does not divide this model's 28 attention heads. Give --tp 1 or 2 or 4;"),
        (QWEN_7B, 14, "does not divide this model's 18,944 columns in the MLP"),
        (AWQ, 4, "does not divide this model's 70 quantisation groups of 128 in the MLP. Give --tp 1 or 2;"),
        (QWEN_7B, 4, "--tp 4 needs 4 GPUs, and it has 3"),
    ],
)
def test_tp_is_checked_against_the_config_and_the_gpus(published, name, tp, message):
    with pytest.raises(VlplatError, match=message):
        plan(published(name), gpus(3, 80), backend="vllm", tp=tp)


def test_kv_heads_must_divide_the_gpus_or_be_divided_by_them(published, tmp_path):
    shutil.copy(published(QWEN_7B) / "config.json", tmp_path)
    change_json(tmp_path / "config.json", lambda config: config["text_config"].update(num_key_value_heads=7))
    with pytest.raises(VlplatError, match="7 KV heads"):
        plan(tmp_path, gpus(2, 80), backend="vllm", tp=2)


def test_vllm_is_given_the_plans_gpus_and_memory(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b,GPU-c")
    options = {"backend": "vllm", "tp": 2, "engine_python": "/bin/sh", "engine_args": ["--seed=3"]}
    made, flags, variables = command(
        tiny("qwen3_vl"), "cuda:0=1GiB,cuda:1=9GiB,cuda:2=9GiB", tmp_path, **options
    )
    assert variables["CUDA_VISIBLE_DEVICES"] == "GPU-b,GPU-c"
    assert (flags["--tensor-parallel-size"], flags["--max-model-len"], flags["--seed"]) == ("2", "4096", "3")
    assert int(flags["--kv-cache-memory-bytes"]) == pytest.approx(made.devices[0].kv_cache_bytes, rel=0.01)
    assert json.loads(flags["--limit-mm-per-prompt"])["video"] == 0


def test_vllm_on_a_cpu_needs_a_python_that_has_it(tiny):
    with pytest.raises(VlplatError, match="needs an NVIDIA GPU"):
        plan(tiny("qwen3_vl"), backend="vllm")
    assert plan(tiny("qwen3_vl"), backend="vllm", engine_python="/bin/sh").fits
    with pytest.raises(VlplatError, match="Give the whole path"):
        Planner(Reservations(), True).check_allowed(LaunchOptions(backend="vllm", engine_python="python"))


def test_llamacpp_has_a_whole_context_for_each_request_that_the_pool_holds(model, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a")
    made, flags, variables = command(model, "cuda:0=8GiB", tmp_path, context=1000, kv_cache=7 * 1000 * 256)
    assert (made.concurrent_requests, made.kv_cache_tokens) == (6, 6 * 1024)
    assert (flags["--parallel"], flags["--ctx-size"], flags["--n-gpu-layers"]) == ("6", "6144", "3")
    assert variables["CUDA_VISIBLE_DEVICES"] == "GPU-a"
    assert made.weights_bytes == pytest.approx(
        sum(p.stat().st_size for p in model.parent.iterdir()), rel=0.02
    )


@pytest.mark.parametrize(
    ("backend", "argument", "message"),
    [
        *(
            ("vllm", own, "on loopback")
            for own in ("--host=0.0.0.0", "--hos=::", "--api_key=a", "--config=a")
        ),
        ("vllm", "--allowed-local-media-path=/", "on loopback"),
        ("vllm", "--limit-mm-per-prompt.video=1", "the plan decides"),
        ("vllm", "--data-parallel-size=2", "the plan decides"),
        ("vllm", "-tp=2", "not a long option"),
        ("vllm", "--enforce-eager=--host", "not a long option"),
        ("vllm", "--trust-remote-code", "how prompts and answers are written"),
        ("llamacpp", "--api-key-file=a", "on loopback"),
        ("llamacpp", "--no-mmproj", "the plan decides"),
        ("llamacpp", "--ctx-size=9", "the plan decides"),
        ("llamacpp", "--poll=0", "wheel has no --poll. Put llama-server on"),
    ],
)
def test_engine_argument_cannot_undo_loopback_the_key_or_the_plan(model, tiny, backend, argument, message):
    with pytest.raises(VlplatError, match=message):
        plan(model if backend == "llamacpp" else tiny("llava"), backend=backend, engine_args=[argument])


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (None, {"dtype": "float32"}, "llamacpp backend has no --dtype"),
        (None, {"tp": 2}, "llamacpp backend has no --tp"),
        (None, {"backend": "native"}, "Only the llamacpp backend reads GGUF"),
        ("llava", {"backend": "llamacpp"}, "Give the model's .gguf file"),
        ("llava", {"backend": "vllm", "cpu_spill": True}, "vllm backend has no --cpu-spill"),
        ("llava", {"engine_args": ["--threads=1"]}, "native backend has no --engine-arg"),
        ("qwen", {"backend": "vllm"}, "not in transformers format"),
    ],
)
def test_option_that_a_backend_does_not_declare_is_refused_by_name(model, tiny, kind, options, message):
    with pytest.raises(VlplatError, match=message):
        plan(tiny(kind) if kind else model, **options)


def test_gguf_vision_encoder_is_sized_by_its_projector_and_the_cache_by_its_model(model):
    footprint = backend_for(model, LaunchOptions()).footprint
    assert footprint.image.width == tiny_gguf.TOWER
    assert footprint.kv_width == footprint.layers[0].cache.token_width == tiny_gguf.WIDTH


def test_gguf_needs_its_projector_and_takes_the_one_named_most_like_it(tmp_path):
    small, large = (tiny_gguf.build(tmp_path, name) for name in ("a-q8_0.gguf", "a-f16.gguf"))
    assert "it takes mmproj-a-q8_0.gguf" in plan(small).notices[0]
    with pytest.raises(VlplatError, match="is a vision projector"):
        plan(tmp_path / "mmproj-a-f16.gguf")
    with pytest.raises(VlplatError, match=r"Give the model's \.gguf file itself"):
        plan(tmp_path)
    for path in tmp_path.glob("mmproj*"):
        path.unlink()
    with pytest.raises(VlplatError, match="has no mmproj"):
        plan(large)


@pytest.mark.parametrize("length", [0, 3, 30, 2000, 20_000])
def test_gguf_that_is_cut_short_is_refused_by_name(model, tmp_path, length):
    (tmp_path / "cut.gguf").write_bytes(model.read_bytes()[:length])
    with pytest.raises(VlplatError, match=r"cut\.gguf cannot be read as GGUF"):
        gguf.read_header(tmp_path / "cut.gguf")


def test_shards_are_counted_together(model, tmp_path):
    first = shutil.copy(model, tmp_path / "a-00001-of-00002.gguf")
    second = shutil.copy(projector := model.with_name("mmproj-tiny.gguf"), tmp_path / "a-00002-of-00002.gguf")
    both = gguf.read_header(model).tensor_bytes | gguf.read_header(projector).tensor_bytes
    assert gguf.read_model(first).tensor_bytes == both
    with pytest.raises(VlplatError, match="a later shard"):
        gguf.read_model(second)


def test_every_route_of_vllm_needs_the_key(monkeypatch):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async def status(**headers):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(vllm_guard.Guard(app))) as client:
            return (await client.post("http://127.0.0.1/invocations", headers=headers)).status_code

    monkeypatch.setenv("VLLM_API_KEY", "key")
    tries = [{}, {"Authorization": "Bearer other"}, {"Authorization": "Bearer key"}]
    assert [asyncio.run(status(**headers)) for headers in tries] == [401, 401, 204]


def question(engine, **fields):
    return write_request(request(says("Go."), top_logprobs=None, **fields), engine, engine.prompt_format())


def offering(parameters, strict, required=False):
    tool = Tool("find", None, {"type": "object", "properties": parameters}, strict, "tools[0]")
    return Tools((tool,), (tool,), required)


def test_vllm_shows_special_tokens_where_they_mark_boxes_and_the_others_are_taken_out(tiny):
    boxing, plain = (backend_for(tiny(kind), LaunchOptions(backend="vllm")) for kind in ("qwen3_vl", "llava"))
    assert [question(own).answer_fields["skip_special_tokens"] for own in (boxing, plain)] == [False, True]
    pieces = ["<|object_ref_start|>cat", "<|object_ref_end|><|vision_end|>", "<|im_end|>"]
    reply = EngineResponse(False, None, (), boxing.prompt_format().hidden)
    events = [event for own in pieces for event in reply.take({"choices": [{"delta": {"content": own}}]})]
    assert "".join(event.text for event in events) == "<|object_ref_start|>cat<|object_ref_end|>"


def test_vllm_refuses_a_strict_tool_unless_the_call_is_required(tiny):
    engine = backend_for(tiny("qwen3_vl"), LaunchOptions(backend="vllm"))
    with pytest.raises(VlplatError, match='Set tool_choice to "required", or use the native backend'):
        question(engine, tools=offering({}, True))
    for tools in (offering({}, True, required=True), offering({}, False)):
        assert question(engine, tools=tools).prompt_fields["tools"]


@pytest.mark.parametrize("backend", ["vllm", "llamacpp"])
def test_engines_prompt_shows_the_keyword_that_is_passed_over(model, tiny, backend):
    engine = backend_for(model if backend == "llamacpp" else tiny("qwen3_vl"), LaunchOptions(backend=backend))
    tools = offering({"word": {"type": "string", "pattern": r"\bcat"}}, False, required=True)
    [shown] = question(engine, tools=tools).prompt_fields["tools"]
    word = shown["function"]["parameters"]["properties"]["word"]
    assert word == {"type": "string", "description": json.dumps({"pattern": r"\bcat"})}


def test_llamacpp_refuses_a_strict_string_where_the_model_writes_it_bare(model):
    engine, side = backend_for(model, LaunchOptions()), {"side": {"enum": ["left"]}}
    with pytest.raises(VlplatError, match="cannot enforce an enum"):
        engine.tool_schema(*offering(side, True).allowed, XML_CALLS, True)
    for parameters, strict in [(side, False), ({"text": {"type": "string"}, "bit": {"enum": [0]}}, True)]:
        assert (
            engine.tool_schema(*offering(parameters, strict).allowed, XML_CALLS, True)["properties"]
            == parameters
        )


def test_vllm_refuses_a_thinking_budget_and_answers_json_without_a_thought(tiny):
    options = LaunchOptions(backend="vllm", chat_template=thinking.template())
    engine, schema = backend_for(tiny("qwen3_vl"), options), {"type": "object"}
    assert not {"thinking_budget", "reasoning_effort"} & engine.supports
    assert question(engine).reasons
    assert question(engine, schema=schema).prompt_fields["chat_template_kwargs"]["enable_thinking"] is False
    with pytest.raises(VlplatError, match="cannot let a model think before JSON"):
        question(engine, schema=schema, template_variables={"enable_thinking": True})
