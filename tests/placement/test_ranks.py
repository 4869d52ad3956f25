"""Plans with tensor parallelism, for published configs on GPUs that are only assumed."""

import random
import re
import shutil
from collections import Counter

import pytest

from tests.support.hardware import GIB, backend_for, devices, footprint_of, plan_for
from tests.support.local import bytes_held
from tests.support.original import change_json
from tests.support.quantize import quantize, quantize_fp8, state_scheme
from vlplat.backends import ModelConfig
from vlplat.backends.devices.collectives import RankGroup
from vlplat.backends.selection import create_backend
from vlplat.cli.plan import _draw
from vlplat.models.loader.device_spec import DeviceSpecs
from vlplat.placement.memory import Costs
from vlplat.placement.planner import make_plan
from vlplat.placement.sharding import Shard
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import LaunchOptions
from vlplat.protocol.placement import devices_in, parse_assumed

LARGE, QWEN_7B, HYBRID = "OpenGVLab--InternVL3-38B", "Qwen--Qwen2.5-VL-7B-Instruct", "Qwen--Qwen3.5-9B"
INT4, AWQ, LLAVA = "Qwen--Qwen-VL-Chat-Int4", "Qwen--Qwen2-VL-2B-Instruct-AWQ", "llava-hf--llava-1.5-7b-hf"
QWEN_72B = {"hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80}
QWEN_72B |= {"num_attention_heads": 64, "num_key_value_heads": 8}


def gpus(count, gib=80, host=512):
    return ",".join([*(f"cuda:{index}={gib}GiB" for index in range(count)), f"cpu={host}GiB"])


def used(plan):
    return devices_in(*plan.device_map.values())


@pytest.fixture(scope="module")
def qwen_72b(published, tmp_path_factory):
    folder = tmp_path_factory.mktemp("72b")
    shutil.copy(published(QWEN_7B) / "config.json", folder)
    change_json(
        folder / "config.json", lambda config: config["text_config"].update(QWEN_72B, layer_types=None)
    )
    return folder


def test_gpus_that_are_alike_share_each_layer_and_others_take_whole_layers(published):
    model = footprint_of(published(LARGE))

    def planned(second=None, model=model, **options):
        first, other, host = devices(gpus(2, 48))
        made = make_plan(model, [first, other.model_copy(update=second), host], LaunchOptions(**options))
        assert (made.fits, used(made)) == (True, ["cuda:0", "cuda:1"])
        return made

    assert planned().ranks == ["cuda:0", "cuda:1"]
    assert any("as with --tp 2" in notice for notice in planned().notices)
    assert not any("--tp" in notice for notice in planned(tp=2).notices)
    for unlike in ({"label": "Another"}, {"capability": (8, 6)}, {"total_bytes": 80 * GIB}):
        assert planned(unlike).ranks == []
        assert planned(unlike, tp=2).ranks == ["cuda:0", "cuda:1"]
    assert planned(tp=1).ranks == []
    assert planned(model=model.model_copy(update={"has_nccl": False})).ranks == []
    assert planned({"free_bytes": 34 * GIB}).ranks == []  # no room for a second vision encoder


def test_models_take_no_more_of_eight_h100s_than_they_need(published, qwen_72b):
    counts = [len(used(plan_for(own, gpus(8)))) for own in (published(QWEN_7B), qwen_72b)]
    made = plan_for(qwen_72b, gpus(8))
    assert (counts, len(made.ranks), made.context_length) == ([1, 2], 2, 32_768)


FURTHER = [pytest.param(name, marks=pytest.mark.slow) for name in (LARGE, INT4, AWQ, LLAVA)]


@pytest.mark.parametrize("name", [QWEN_7B, HYBRID, *FURTHER])
def test_every_count_is_planned_or_refused_with_the_counts_that_are(published, name):
    planned, advice = {}, set()
    for count in range(1, 17):
        try:
            planned[count] = plan_for(published(name), gpus(16), tp=count)
        except VlplatError as refusal:
            advice.add(
                re.fullmatch(rf"--tp {count} does not divide .*\. Give --tp (.*)\.", refusal.message)[1]
            )
    assert advice <= {" or ".join(map(str, planned))}
    assert {2, 4} <= set(planned)
    model, alone = footprint_of(published(name)), planned.pop(1)
    vision = 2 * model.vision
    decoder = alone.weights_bytes - vision
    for count, made in planned.items():
        shares = [use.weights_bytes - vision for use in made.devices[:-1]]
        assert (made.fits, len(set(made.ranks)), len(shares)) == (True, count, count)
        assert 0.9999 * decoder <= sum(shares) < 1.2 * decoder  # norms and some KV heads are repeated
        assert max(shares) < (0.6 if count == 2 else 1.4 / count) * decoder
        token = [own.devices[0].kv_cache_bytes / own.kv_cache_tokens for own in (made, alone)]
        assert token[1] / count / 1.1 <= token[0] < 0.8 * token[1]


@pytest.mark.parametrize("name", [QWEN_7B, pytest.param(HYBRID, marks=pytest.mark.slow), *FURTHER])
def test_on_random_gpus_a_plan_with_ranks_holds_or_its_remedies_do(published, name):
    model, generator, outcomes = footprint_of(published(name)), random.Random(name), Counter()
    weights = make_plan(model, devices("cuda:0=1TiB"), LaunchOptions()).weights_bytes
    for _ in range(12):
        count = generator.choice([2, 2, 3, 4, 8])
        size = int(weights * generator.uniform(0.4, 1.8) / count + generator.uniform(1, 6) * GIB)
        machine = devices(",".join(f"cuda:{index}={size}" for index in range(count)))
        for gpu in machine[:-1]:
            gpu.free_bytes = int(size * generator.choice([1, 1, generator.uniform(0.7, 1)]))
        machine[-1].cores = generator.choice([2, 16, 128])
        tp = generator.choice([None, None, 2, 4 if count >= 4 else 2])
        options = LaunchOptions(tp=tp, context=generator.choice([None, 4096]))
        plan = make_plan(model, machine, options)
        outcomes[plan.fits, bool(plan.ranks), bool(tp)] += 1

        assert tp in (None, len(plan.ranks))
        if plan.ranks:
            assert [use.name for use in plan.devices] == [*plan.ranks, "cpu"]
            assert set(plan.device_map.values()) == {",".join(plan.ranks)}
        if not tp:  # preferring ranks never costs a launch
            assert plan.fits >= make_plan(model, machine, options.model_copy(update={"tp": 1})).fits
        if plan.fits:
            free = {device.name: device.free_bytes for device in machine}
            assert all(use.used_bytes <= free[use.name] for use in plan.devices)
            assert plan.kv_cache_tokens >= plan.context_length >= (options.context or 4096)
        for remedy in plan.remedies:
            mended = make_plan(
                model.quantised() if remedy.model else model,
                parse_assumed(remedy.assume) if remedy.assume else machine,
                LaunchOptions(**options.model_dump() | remedy.options),
            )
            assert mended.fits, remedy
    assert outcomes[True, True, True] and outcomes[False, True, True], outcomes


def test_too_few_ranks_are_offered_more_or_a_split_by_layers(published, qwen_72b):
    refusal = plan_for(qwen_72b, gpus(4, 64), tp=2).refusal
    assert "Give --tp 3" in refusal and "more GPU" not in refusal
    assert "Add 1 more GPU like cuda:0, with --tp 3" in plan_for(qwen_72b, gpus(2, 64), tp=2).refusal
    assert "Leave out --tp" in plan_for(published(LARGE), gpus(2, 41), tp=2).refusal


@pytest.mark.parametrize(
    ("assume", "options", "message"),
    [
        (gpus(1), {"tp": 2}, "--tp 2 needs 2 GPUs, and it has 1"),
        (gpus(4), {"tp": 4, "devices": "cuda:1,cuda:3"}, "--tp 4 needs 4 GPUs, and it has 2"),
        (gpus(2), {"tp": 2, "devices": "cuda:0,cuda:1,cpu"}, "Leave cpu out of --devices"),
        (gpus(32), {"tp": 32}, "at most 16 ranks"),
        ("mps=64GiB", {"tp": 2}, "cannot share Apple's GPU"),
    ],
)
def test_ranks_with_nowhere_to_run_are_refused(published, assume, options, message):
    with pytest.raises(VlplatError, match=message):
        plan_for(published(QWEN_7B), assume, **options)


def test_saved_plan_with_ranks_gives_the_same_plan_as_a_device_map(published):
    machine = "cuda:0=40GiB,cuda:1=48GiB,cpu=64GiB"
    saved = plan_for(published(QWEN_7B), machine, tp=2)
    assert plan_for(published(QWEN_7B), machine, device_map=saved.device_map) == saved


@pytest.mark.parametrize(
    ("place", "head", "backend", "message"),
    [
        ("cuda:0,cuda:1", "cuda:0", "auto", "the same GPUs"),
        ("cuda:0,cuda:0", None, "auto", "the same GPUs"),
        ("cuda:0,cpu", None, "auto", "the same GPUs"),
        ("cuda:0,cuda:7", None, "auto", "The devices are"),
        ("cuda:0,cuda:1,cuda:2,cuda:3,cuda:4", None, "auto", "has 5 ranks"),
        ("cuda:0,cuda:1", None, "transformers", "has 2 ranks"),
    ],
)
def test_device_map_with_ranks_that_cannot_run_is_refused(published, place, head, backend, message):
    device_map = dict.fromkeys(["vision", "embeddings", "layers.0-27"], place) | {"head": head or place}
    with pytest.raises(VlplatError, match=message):
        plan_for(published(QWEN_7B), gpus(5), backend, device_map=device_map)


def test_plugins_model_has_ranks_only_when_it_asks(published):
    config = ModelConfig(published(QWEN_7B), LaunchOptions())
    vars(config)["family"] = type("Plugin", (type(config.family),), {"__module__": "vlplat_plugin"})()
    model, machine = create_backend(config).footprint, devices(gpus(2, 12))
    made = make_plan(model, machine, LaunchOptions())
    assert (made.fits, len(used(made)), made.ranks) == (True, 2, [])
    assert make_plan(model, machine, LaunchOptions(tp=2)).ranks
    assert plan_for(published(QWEN_7B), gpus(2, 12)).ranks


def test_host_holds_a_process_for_each_rank_and_on_a_cpu_their_weights_too(published):
    one, four = (plan_for(published(QWEN_7B), gpus(4), tp=tp).devices[-1] for tp in (1, 4))
    assert four.used_bytes - one.used_bytes > 3 * 2 * GIB
    alone, shared = (plan_for(published(QWEN_7B), "cpu=128GiB", tp=tp) for tp in (1, 2))
    assert shared.ranks == ["cpu", "cpu"]
    assert alone.weights_bytes < shared.weights_bytes < 1.2 * alone.weights_bytes


def test_image_workers_follow_the_cores_and_the_memory_that_are_this_models_share(published):
    def planned(count, cores, host=512, **options):
        machine = devices(gpus(count, host=host))
        machine[-1].cores = cores
        return make_plan(footprint_of(published(QWEN_7B)), machine, LaunchOptions(**options))

    assert [planned(1, cores).image_workers for cores in (2, 4, 16, 256)] == [0, 2, 14, 32]
    assert [planned(8, 128, tp=tp).image_workers for tp in (1, 2)] == [14, 29]
    assert planned(1, 64, devices="cpu").image_workers == 0
    few, many, short = planned(1, 2), planned(1, 16), planned(1, 16, host=24)
    added = many.devices[-1].used_bytes - few.devices[-1].used_bytes
    assert added > 14 * GIB / 2 + many.pixel_cache_bytes - few.pixel_cache_bytes
    assert many.pixel_cache_bytes > 64 * 2000 * 4 * 1176 * 2  # so many clients' images of 2,000 tokens
    assert short.fits and 0 < short.image_workers < 14 and short.devices[-1].headroom_bytes > 8 * GIB


def in_act_order(source, root):
    folder, _ = quantize(source, root, "gptq", act_order=True)
    state_scheme(folder, quant_method="gptq", bits=4, group_size=32, sym=False, desc_act=True)
    return folder


VARIANTS = {
    "plain": lambda source, _: source,
    "awq": lambda source, root: quantize(source, root, "awq")[0],
    "act-order": in_act_order,
    "fp8": lambda source, root: quantize_fp8(source, root, (16, 16))[0],
}
LOADED = [("qwen3_5_moe", "plain", 2), ("gemma3", "plain", 2), ("llava", "plain", 4), ("qwen3_5", "fp8", 2)]
LOADED += [("qwen3_vl", "awq", 2), ("qwen3_vl", "act-order", 2), ("qwen2_5_vl", "plain", 4)]


@pytest.mark.parametrize(
    ("kind", "variant", "count"),
    [("qwen3_vl", "plain", 2), *(pytest.param(*own, marks=pytest.mark.slow) for own in LOADED)],
)
def test_each_rank_holds_the_weights_and_the_cache_that_were_planned(
    tiny, tmp_path, monkeypatch, kind, variant, count
):
    monkeypatch.setattr("torch.backends.mkldnn.is_available", lambda: False)  # its tensors hide their size
    options = LaunchOptions(tp=count, dtype="float32")
    backend = backend_for(VARIANTS[variant](tiny(kind), tmp_path), options)
    model = backend.footprint
    plan, total = make_plan(model, devices("cpu=64GiB"), options), 0
    for rank in range(count):
        group = RankGroup()
        group.shard = Shard(rank, count)
        loaded = backend.load_rank(plan, DeviceSpecs.of(plan, rank), group)
        costs = Costs(model, "cpu", plan.dtype, plan.context_length, 1, rank=rank, rank_count=count)
        least = 0 if variant == "act-order" else 0.95  # that is planned for the worst order, as a bound
        assert least < bytes_held(loaded.decoder._layers) / sum(map(costs.layer, model.layers)) < 1.05
        assert [own.cache for own in loaded.decoder.spec.layers] == list(map(costs.cache, model.layers))
        total += bytes_held([loaded.decoder, loaded.encode])
    assert total == pytest.approx(plan.weights_bytes, rel=0.1)


def test_drawn_plan_names_each_gpus_rank(published):
    drawn = _draw(plan_for(published(QWEN_7B), "cuda:0=40GiB,cuda:1=48GiB,cpu=64GiB", tp=2)).plain
    share = "with the vision encoder and a share of embeddings, layers.0-27, head, in bfloat16"
    assert f"cuda:1 (48.0 GiB free): rank 0 of 2, {share}" in drawn
    assert f"cuda:0 (40.0 GiB free): rank 1 of 2, {share}" in drawn
    assert "2 ranks, each with" in _draw(plan_for(published(QWEN_7B), "cpu=128GiB", tp=2)).plain
