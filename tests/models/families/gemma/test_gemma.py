"""Each kind of Gemma against transformers' `generate`, with prompts that are several windows long."""

import functools
import random
import shutil

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.video_utils import VideoMetadata

from tests.backends.inputs.test_video import clip
from tests.support.adapters import launched, train
from tests.support.hardware import GIB, footprint_of, plan_for
from tests.support.local import LocalModel, Oracle, assert_same, prompt_builder_of, request, says
from tests.support.photos import photo
from tests.support.quantize import quantize, state_scheme
from vlplat.backends.native import backend
from vlplat.backends.native.layers.kernels import Kernels
from vlplat.media.boxes import find_regions, in_original
from vlplat.media.reader import MediaInfo
from vlplat.models.loader.pretrained import elements, hollow_model
from vlplat.placement.planner import make_plan
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.media import VideoPart
from vlplat.protocol.models import LaunchOptions
from vlplat.protocol.placement import parse_assumed

KINDS = ["gemma3", "gemma4", "gemma4_moe", "gemma4_unified"]
CAT, ROCKET = photo("chelsea", (200, 120)), photo("rocket", (90, 150))
WORDS = "Describe this picture, and which colours stand out? "
CHATS = [
    [says(WORDS * 7, CAT, WORDS * 9)],
    [says("Look:", CAT, ROCKET, WORDS * 3), says("I see.", role="assistant"), says(ROCKET, "And?")],
    [says(WORDS * 20)],
    [says("Hi")],
]
TOKENS = 24


@pytest.fixture(scope="module")
def oracle(tiny):
    return functools.cache(lambda kind: Oracle(tiny(kind)))


@pytest.fixture(scope="module")
def expected(oracle):
    return functools.cache(lambda kind: [oracle(kind).generate(chat, TOKENS) for chat in CHATS])


@pytest.mark.parametrize("kernels", ["compiled", pytest.param("plain", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_answers_are_transformers_in_a_chunked_batch_and_then_from_the_cache(
    tiny, expected, kind, kernels, monkeypatch
):
    monkeypatch.setattr("vlplat.placement.limits.HOST_STEP_TOKENS", 23)
    if kernels == "plain":
        monkeypatch.setattr(backend, "choose_kernels", Kernels)
    with LocalModel(tiny(kind)) as model:
        assert (model.loaded.backend, model.loaded.notices) == ("native", [])
        assert ("compiled" in model.loaded.kernels) == (kernels == "compiled")
        results = model.together(*(request(*chat, max_tokens=TOKENS) for chat in CHATS))
        for chat, result, answer in zip(CHATS, results, expected(kind), strict=True):
            assert_same(result, answer)
            assert_same(warm := model.ask(*chat, max_tokens=TOKENS), answer)
            assert warm.end.cached_tokens >= answer.prompt_tokens - 16
        assert len({token for answer in expected(kind) for token in answer.ids}) > 8


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_answers_are_transformers_alone_and_on_its_own_backend(tiny, expected, kind):
    for name in ("native", "transformers"):
        with LocalModel(tiny(kind), backend=name) as model:
            for chat, answer in zip(CHATS, expected(kind), strict=True):
                assert_same(model.ask(*chat, max_tokens=TOKENS), answer)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_requests_in_a_small_pool_are_preempted_and_still_agree(tiny, oracle, seed, monkeypatch):
    """They share beginnings, and their images fall anywhere among the chunks, blocks and windows."""
    rng, kind = random.Random(seed), KINDS[seed % 4]
    monkeypatch.setattr("vlplat.placement.limits.HOST_STEP_TOKENS", rng.choice([7, 16, 50, 200]))
    monkeypatch.setattr("vlplat.placement.layout.Layout.pool_tokens", 512)
    if seed >= 4:
        monkeypatch.setattr(backend, "choose_kernels", Kernels)

    def text():
        return (WORDS * 4)[: rng.randint(1, 200)]

    openings = [(text(), rng.choice([CAT, ROCKET])) for _ in range(2)]
    chats = [[says(*rng.choice(openings), text(), *[ROCKET] * rng.randint(0, 1), "?")] for _ in range(6)]
    with LocalModel(tiny(kind), context=512) as model:
        results = model.together(*(request(*chat, max_tokens=120) for chat in chats))
        stats = model.backend.stats()
    for chat, result in zip(chats, results, strict=True):
        assert_same(result, oracle(kind).generate(chat, 120))
    assert stats["preemptions"] > 0
    assert stats["kv_blocks_used"] == stats["window_blocks_used"] == 0


def test_prefix_that_ends_inside_an_image_is_continued_and_old_blocks_are_freed(tiny, expected, monkeypatch):
    monkeypatch.setattr("vlplat.placement.limits.HOST_STEP_TOKENS", 32)
    with LocalModel(tiny("gemma4_moe")) as model:
        engine, used = model.backend._engine, []
        execute, pool = engine._executor.execute, engine._scheduler.cache.blocks
        engine._executor.execute = lambda *step: used.append(engine.stats()) or execute(*step)
        first = model.ask(*CHATS[0], max_tokens=TOKENS).end
        assert first.prompt_tokens > 6 * 32
        assert max(stats["window_blocks_used"] for stats in used) <= (32 + 32 + first.image_tokens) // 16 + 2
        assert used[-1]["window_blocks_used"] <= 3
        kept = model.prepare(request(*CHATS[0])).prompt.image_starts[0] // 16 + 2
        pool.forget(list(pool._block_of)[kept])  # as if it had been evicted
        assert_same(again := model.ask(*CHATS[0], max_tokens=TOKENS), expected("gemma4_moe")[0])
        assert again.end.cached_tokens == kept * 16


def test_unused_tensors_may_be_stored_and_used_ones_must_be(tiny, expected, tmp_path):
    folder = shutil.copytree(tiny("gemma4"), tmp_path / "published")
    tensors = load_file(file := folder / "model.safetensors")
    assert any("audio_tower" in name for name in tensors)
    own = {name: tensor for name, tensor in tensors.items() if "language_model.layers.0.self_attn" in name}
    tensors = {name.replace("layers.0", "layers.3"): tensor.clone() for name, tensor in own.items()} | tensors
    save_file(tensors, file)
    with LocalModel(folder) as model:
        assert_same(model.ask(*CHATS[3], max_tokens=TOKENS), expected("gemma4")[3])
        caches, decoder = model.backend._engine._executor._caches, model.backend._engine._executor._decoder
        assert decoder._layer_inputs._look_up._table.dtype == torch.bfloat16
        assert sum(cache.nbytes for cache in set(caches)) == model.plan.devices[0].kv_cache_bytes
    del tensors["model.language_model.embed_tokens_per_layer.weight"]
    save_file(tensors, file)
    with pytest.raises(VlplatError, match="embed_tokens_per_layer"):
        LocalModel(folder)


@pytest.mark.slow
def test_packed_layers_answer_as_their_twins_and_other_precisions_come_close(tiny, expected, tmp_path):
    linears = r"language_model\.layers\.\d+\.(self_attn|mlp)\..*weight$"
    packed, twin = quantize(tiny("gemma4"), tmp_path, "awq", linears=linears)
    state_scheme(packed, quant_method="awq", bits=4, group_size=32, version="gemm")
    with LocalModel(packed) as model:
        assert "int4" in model.loaded.kernels
        assert_same(model.ask(*CHATS[0]), Oracle(twin).generate(CHATS[0]))
    for kind in KINDS:
        for options in ({"dtype": "bfloat16"}, {"quantize": "int8"}):
            with LocalModel(tiny(kind), **options) as model:
                first = model.ask(*CHATS[0]).logprobs[0]
            assert first == pytest.approx(expected(kind)[0].logprobs[0], abs=0.5), (kind, options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_adapter_on_every_linear_layer_matches_pefts_merge(tiny, tmp_path, expected, kind):
    merged = train(tiny(kind), tmp_path, target_modules="all-linear").generate(CHATS[0], TOKENS)
    assert merged.ids != expected(kind)[0].ids
    with launched(tiny(kind), lora=tmp_path) as model:
        assert_same(model.ask(*CHATS[0], max_tokens=TOKENS), merged)


def test_budget_chooses_among_the_trained_sizes_and_boxes_put_y_first(tiny):
    with LocalModel(tiny("gemma4")) as model:
        for budget, size in ((None, 70), (1, 70), (279, 140), (280, 280), (9999, 1120)):
            [seen] = model.prepare(request(says(CAT), max_image_tokens=budget)).answer.seen
            assert 0.85 * size <= seen.tokens <= size
            assert seen.processed_size[0] * seen.processed_size[1] == seen.tokens * 12**2
    regions = find_regions('[{"box_2d": [100, 200, 500, 800], "label": "cat"}, {"point_2d": [500, 250]}]')
    box, point = (in_original(region, seen, seen.frame.units) for region in regions)
    assert (box.label, box.numbers, point.numbers) == ("cat", (40, 12, 160, 60), (50, 60))
    larger = prompt_builder_of(tiny("gemma4")).prepare_image("key", Image.new("RGB", (99, 9)), 280, True)
    assert larger[0].size[0] > 9 * larger[0].size[1]


def test_video_is_sampled_and_answered_as_generate_does_it(tiny, oracle):
    (part, frames), theirs = clip((120, 84)), oracle("gemma4_moe")
    inputs = theirs.processor(
        text=["<|im_start|>user\n<|video|>What moves?<|im_end|>\n<|im_start|>assistant\n"],
        videos=[frames],
        video_metadata=[VideoMetadata(total_num_frames=4, fps=0.5, frames_indices=[0, 1, 2, 3])],
        do_sample_frames=False,
        return_tensors="pt",
    )
    with LocalModel(tiny("gemma4_moe")) as model:
        assert_same(model.ask(says(part, "What moves?")), theirs.continue_from(inputs))
        form = model.backend.prompt_builder.video_format
    times = form.frame_times(VideoPart(b"", "clip", "clip"), MediaInfo(250, duration=10), 99)
    indices = theirs.processor.video_processor.sample_frames(VideoMetadata(total_num_frames=250, fps=25))
    assert times == pytest.approx((indices / 25).tolist())


@pytest.fixture(scope="module")
def e2b(tmp_path_factory):
    """The decoder of google/gemma-4-E2B-it, as a config alone."""
    text = {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35, "num_key_value_heads": 1}
    text |= {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    text["layer_types"] = (["sliding_attention"] * 4 + ["full_attention"]) * 7
    config = transformers.Gemma4Config(text_config=text, vision_config={})
    config.save_pretrained(folder := tmp_path_factory.mktemp("e2b"))
    return folder, 2 * elements(hollow_model(config).parameters())


def test_plan_counts_the_second_table_and_no_cache_for_layers_that_share_one(e2b):
    plan = plan_for(e2b[0], "cuda:0=80GiB")
    assert (plan.backend, plan.default_image_tokens) == ("native", 280)
    assert plan.weights_bytes == pytest.approx(e2b[1], rel=0.002)
    widths = 3 * 2 * 512 * plan.kv_cache_tokens + 12 * 2 * 256 * plan.window_cache_tokens
    assert plan.devices[0].kv_cache_bytes == 2 * widths


def test_second_table_goes_to_a_gpu_without_the_host_holding_it(e2b):
    table = 262_144 * 35 * 256 * 2
    plan = plan_for(e2b[0], f"cuda:0=80GiB,cpu={table}")
    weights = {use.name: use.weights_bytes for use in plan.devices}
    assert plan.fits and weights["cpu"] == 0 and weights["cuda:0"] > table


def test_layers_that_share_a_cache_are_never_parted(e2b):
    rng, splits = random.Random(0), 0
    for _ in range(12):
        sizes = ",".join(
            f"cuda:{index}={int(rng.uniform(8.5, 10) * GIB)}" for index in range(rng.randint(1, 3))
        )
        plan = plan_for(e2b[0], sizes, cpu_spill=True, context=4096, tp=1)
        assert len({plan.device_map[f"layers.{index}"] for index in range(13, 35)}) == 1
        splits += plan.fits and len(set(plan.device_map.values())) > 1
    assert splits > 3
    given, gpus = {"vision": 0, "embeddings": 0, "head": 0}, "cuda:0=20GiB,cuda:1=20GiB"
    with pytest.raises(VlplatError, match=r"parts 'layers\.15' from 'layers\.13', whose KV cache it reads"):
        plan_for(e2b[0], gpus, device_map=given | {"layers.0-13": 0, "layers.14-34": 1})
    assert plan_for(e2b[0], gpus, device_map=given | {"layers.0-12": 0, "layers.13-34": 1}).fits


@pytest.mark.parametrize("name", ["native", "transformers"])
def test_float16_is_refused_and_never_chosen(tiny, name):
    model, devices = footprint_of(tiny("gemma3"), name), parse_assumed("cuda:0=16GiB,cpu=64GiB")
    old = [device.model_copy(update={"has_bfloat16": False}) for device in devices]
    plan = make_plan(model, old, LaunchOptions())
    assert (plan.dtype, make_plan(model, devices, LaunchOptions()).dtype) == ("float32", "bfloat16")
    assert any("so it runs in float32" in notice for notice in plan.notices)
    with pytest.raises(VlplatError, match=r"overflow float16\. Leave out --dtype"):
        make_plan(model, old, LaunchOptions(dtype="float16"))


def test_base_model_with_no_chat_template_gets_bare_text(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma3"), tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    assert prompt_builder_of(folder).render(request(says(CAT, "A")))[0] == "<start_of_image>A"
