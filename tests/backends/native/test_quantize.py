"""`--quantize`: rounding weights as they load."""

from functools import partial

import pytest
import torch

from tests.support.decoders import chunk_of, load_decoder
from tests.support.hardware import footprint_of, plan_for
from tests.support.local import LocalModel, assert_same, says
from tests.support.photos import photo
from tests.support.quantize import rewrite
from vlplat.backends.native.cpu import library
from vlplat.backends.native.selection import choose_kernels
from vlplat.backends.native.step import Batch
from vlplat.models.weights.rounding import round_to_int4, round_to_int8
from vlplat.placement.device_map import modules_of
from vlplat.placement.limits import LOADERS, SMALLER_LIMITS
from vlplat.placement.memory import Costs, repacking_bytes
from vlplat.protocol.errors import VlplatError

CHAT = [says(photo("chelsea", (200, 120)), "Describe.")]


@pytest.mark.parametrize("shape", [(3, 1), (70, 200), (5, 70_000)])
def test_rounding_stays_near_the_weights(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    for rounded, share in [
        (round_to_int8(weight), 0.008),
        (round_to_int8(weight, bits=7), 0.016),
        (round_to_int4(weight), 0.1),
    ]:
        assert (rounded.dense() - weight).norm() < share * weight.norm()


@pytest.mark.parametrize("kind", ["qwen3_vl", "llava_onevision", "qwen", "internlm2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_int8_stays_close_to_the_unquantised_model(tiny, kind, dtype):
    with LocalModel(tiny(kind)) as plain, LocalModel(tiny(kind), quantize="int8", dtype=dtype) as model:
        expected, first = plain.ask(*CHAT).tokens[0], model.ask(*CHAT, top_logprobs=5).tokens[0]
        assert "int8" in model.loaded.kernels
    assert {t.id: t.logprob for t in first.alternatives}[expected.id] == pytest.approx(
        expected.logprob, abs=0.4
    )


def test_int4_answers_alike_on_compiled_kernels_and_on_torch(tiny, monkeypatch):
    with LocalModel(tiny("idefics3"), quantize="int4") as compiled:
        monkeypatch.setattr(library, "is_built", bool)
        with LocalModel(tiny("idefics3"), quantize="int4") as plain:
            assert "int4 widening" in plain.loaded.kernels
            # With no image: the encoder is in int8, whose inputs only the compiled kernels round.
            assert_same(*(model.ask(says("Describe a cat.")) for model in (compiled, plain)))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_narrow", [False, True])
def test_int4_spares_the_delta_nets_gates_and_leaves_some_matrices_8_bits(
    tiny, tmp_path, monkeypatch, dtype, is_narrow
):
    if not is_narrow:
        monkeypatch.setattr("vlplat.models.specs.NARROW_HIDDEN", 0)

    def rounded(name, weight):
        is_sensitive = name.split(".")[-2] in (
            "k_proj",
            "v_proj",
            *("o_proj", "out_proj", "down_proj") * is_narrow,
        )
        return (round_to_int8 if is_sensitive else round_to_int4)(weight).dense(), {}

    wide = rewrite(tiny("qwen3_5"), tmp_path, rounded)[1]  # all but those gates
    ids, hidden = torch.arange(5), []
    for folder, quantize in ((tiny("qwen3_5"), "int4"), (wide, None)):
        kind = partial(choose_kernels, quantize=quantize)
        decoder, caches = load_decoder(folder, kind, dtype=getattr(torch, dtype))
        batch = Batch(ids, ids[:, None].repeat(1, 3), ids, len(ids))
        hidden.append(decoder.hidden_states(batch, decoder.lay_out([chunk_of(0, 0, len(ids))]), caches))
    assert (hidden[0] - hidden[1]).norm() < (1e-4 if dtype == "float32" else 0.05) * hidden[1].norm()


def test_backend_that_cannot_quantise_says_so(tiny):
    with pytest.raises(VlplatError, match=r"has no --quantize\. Leave --quantize out"):
        LocalModel(tiny("qwen3_vl"), backend="transformers", quantize="int8")


def test_planner_offers_quantising_and_knows_the_sizes(published):
    folder = published("Qwen--Qwen2.5-VL-7B-Instruct")
    offered = [remedy.options for remedy in plan_for(folder, "cuda:0=16GiB").remedies]
    assert {"quantize": "int8"} in offered
    assert {"quantize": "int4"} in offered
    sizes = [
        plan_for(folder, "cuda:0=80GiB", quantize=kind).weights_bytes / 1e9 for kind in (None, "int8", "int4")
    ]
    assert sizes == pytest.approx([16.6, 8.6, 6.2], abs=0.1)


def test_gpu_is_planned_with_room_to_repack_before_it_has_a_cache(published):
    model = footprint_of(published("Qwen--Qwen2.5-VL-7B-Instruct"), "auto")
    costs = Costs(model, "cuda:0", "bfloat16", 512, 256, quantize="int4", batch=SMALLER_LIMITS[-1])
    share = costs.share(dict.fromkeys(modules_of(len(model.layers)), "cuda:0"))
    beside_weights = share.fixed - share.weights + share.kv_token * costs.context
    loaders = LOADERS * repacking_bytes(2 * model.inner * model.hidden, True)
    assert beside_weights == loaders + 512 * 2**20  # and CUDA's own
