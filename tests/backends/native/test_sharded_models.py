"""Ranks give the logprobs of a model that runs alone, for every architecture and weight format."""

from functools import partial

import pytest

from tests.models.weights.test_formats import WRITERS, grouped, unfused
from tests.support import experts
from tests.support.adapters import launched, train
from tests.support.decoders import load_decoder
from tests.support.local import bytes_held
from tests.support.original import RECIPES
from tests.support.quantize import WIDE_LINEARS, copy_with, quantize_fp8, read_tensors
from tests.support.thread_ranks import Recording, in_threads
from tests.support.tiny import NATIVE
from vlplat.backends.devices.collectives import ALONE
from vlplat.backends.native.layers.kernels import Kernels

slow = pytest.mark.slow
KINDS = [*NATIVE, "gemma4", "gemma4_unified", *RECIPES]
FORMATS = WRITERS | {"gptq4 act-order": partial(grouped, "gptq", act_order="each its own")}


def cases(all_cases, *quick):
    assert set(quick) <= set(all_cases)
    wrapped = {case: case if isinstance(case, tuple) else (case,) for case in all_cases}
    return [pytest.param(*own, marks=() if case in quick else slow) for case, own in wrapped.items()]


def check_counts(recording, monkeypatch, counts=(2, 4)):
    """On the compiled kernels, and then in plain torch. Gives the decoders of the first count."""
    first, *_ = map(recording.assert_ranks_agree, counts)
    assert "compiled" in str(first[0].head_kernels)
    [alone] = recording.decoders([ALONE])
    assert max(map(bytes_held, first)) <= 0.6 * bytes_held(alone)
    monkeypatch.setattr("vlplat.backends.native.cpu.library.is_built", bool)
    for count in counts:
        assert "compiled" not in str(recording.assert_ranks_agree(count)[0].head_kernels)
    return first


@pytest.mark.parametrize("kind", cases(KINDS, "gemma4"))
def test_ranks_give_each_architectures_logprobs(tiny, monkeypatch, kind):
    check_counts(Recording(tiny(kind)), monkeypatch)


@pytest.mark.parametrize(
    ("kind", "writer"),
    cases(
        [*(("qwen3_5_moe", writer) for writer in FORMATS), ("internlm2", "awq"), ("qwen", "gptq4 act-order")],
        ("qwen3_5_moe", "gptq4 act-order"),
    ),
)
def test_ranks_give_each_formats_logprobs(tiny, tmp_path, monkeypatch, kind, writer):
    packed, _ = FORMATS[writer](unfused(tiny(kind), tmp_path), tmp_path)
    check_counts(Recording(packed), monkeypatch)


@pytest.mark.parametrize(
    ("kind", "quantize"),
    cases([(kind, own) for kind in ("qwen3_5_moe", "gemma4") for own in ("int8", "int4")]),
)
def test_ranks_round_as_a_model_alone_does(tiny, monkeypatch, kind, quantize):
    if kind == "gemma4":  # so that 4-bit matrices have their inputs cut too, as in a model of real size
        monkeypatch.setattr("vlplat.models.specs.NARROW_HIDDEN", 0)
    check_counts(Recording(tiny(kind), quantize=quantize), monkeypatch)


@slow
@pytest.mark.parametrize("inputs_first", [False, True])
@pytest.mark.parametrize("is_fp8", [False, True])
def test_ranks_read_fused_experts_in_either_layout(tiny, tmp_path, inputs_first, is_fp8):
    folder = experts.per_expert(tiny("qwen3_5_moe"), tmp_path / "apart")
    folder = quantize_fp8(folder, tmp_path, [16, 16])[0] if is_fp8 else folder
    tensors = experts.fuse_experts(read_tensors(folder), inputs_first)
    Recording(copy_with(folder, tmp_path / "fused", tensors, pickled=not is_fp8)).assert_ranks_agree(4)


@slow
def test_ranks_share_out_a_quantised_head(tiny, tmp_path):
    packed, _ = WRITERS["w4a16 zeros"](tiny("qwen3_vl"), tmp_path, linears=f"{WIDE_LINEARS}|lm_head")
    Recording(packed).assert_ranks_agree(2)


ADAPTERS = {
    "lora": ("qwen2_5_vl", {"target_modules": "all-linear", "bias": "all", "lora_bias": False}),
    "dora": ("qwen3_5", {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["lm_head"]}),
    "tables": ("llava", {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "tied head": ("qwen2_vl", {"target_modules": ["lm_head"]}),
    "experts": (
        "qwen3_vl_moe",
        {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
}


@pytest.mark.parametrize(
    ("adapter", "writer"),
    cases(
        [
            *((adapter, None) for adapter in ADAPTERS),
            ("lora", "awq"),
            ("dora", "gptq4 act-order"),
            ("dora", "fp8 blocks"),
        ]
    ),
)
def test_ranks_apply_an_adapter_merged_or_beside_quantised_weights(
    tiny, tmp_path, monkeypatch, adapter, writer
):
    kind, settings = ADAPTERS[adapter]
    train(tiny(kind), tmp_path / "adapter", merges=False, **settings)
    base = FORMATS[writer](tiny(kind), tmp_path)[0] if writer else tiny(kind)
    first, _ = check_counts(Recording(base, launched, lora=tmp_path / "adapter"), monkeypatch)
    assert ("low-rank" in first.head_kernels.used) == bool(writer)


@slow
def test_ranks_in_bfloat16_differ_about_as_much_as_it_does_from_float32(tiny):
    recording = Recording(tiny("qwen2_5_vl"), dtype="bfloat16")
    [exact] = in_threads(recording.replay, [load_decoder(tiny("qwen2_5_vl"), Kernels)[0]])
    recording.assert_ranks_agree(2, tolerance=2 * float((exact - recording.logprobs).abs().max()))


@slow
def test_ranks_of_the_real_smolvlm_hold_its_uneven_heads(smolvlm):
    recording = Recording(smolvlm, max_image_tokens=128)
    [alone] = recording.decoders([ALONE])
    assert max(map(bytes_held, recording.assert_ranks_agree(2))) <= 0.6 * bytes_held(alone)
