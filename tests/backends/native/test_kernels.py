import platform

import pytest
import torch

from tests.support.local import LocalModel, Oracle, assert_same, says
from tests.support.photos import photo
from vlplat.backends.native import kernels
from vlplat.models.sites import Site

CHAT = [says(photo("chelsea", (200, 120)), "Describe.")]
x86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="FBGEMM needs x86")


def missing(*_, **__):
    raise AttributeError("no such operator")


def wrong(weight, bias, **_):
    return kernels.plain(weight * 1.01, bias)


@x86
@pytest.mark.parametrize(
    ("broken", "left"),
    [({}, "FBGEMM, oneDNN"), ({"fbgemm": wrong}, "oneDNN"), ({"fbgemm": missing, "onednn": wrong}, "torch")],
)
def test_kernel_that_fails_its_check_is_replaced_with_a_notice(tiny, monkeypatch, broken, left):
    for name, packer in broken.items():
        monkeypatch.setattr(kernels, name, packer)
    with LocalModel(tiny("idefics3")) as model:
        assert model.runtime.loaded.kernels == left
        assert sum("failed its check" in notice for notice in model.runtime.loaded.notices) == len(broken)
        assert_same(model.ask(*CHAT), Oracle(tiny("idefics3")).generate(CHAT))


@pytest.mark.parametrize(
    "weight", [torch.linspace(-1, 1, 64), torch.full((64,), 2.0**17), torch.full((64,), 2.0**-30)]
)
def test_weights_that_float16_would_change_are_kept_whole(weight):
    chosen = kernels.Kernels(Site(torch.device("cpu"), torch.float32))
    torch.testing.assert_close(
        chosen.linear(weight.view(8, 8))(torch.eye(8)), weight.view(8, 8).T, atol=0, rtol=0
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_dtypes_stay_close_to_float32(tiny, dtype):
    expected = Oracle(tiny("qwen3_vl")).generate(CHAT)
    with LocalModel(tiny("qwen3_vl"), dtype=dtype) as model:
        result = model.ask(*CHAT, top_logprobs=5)
    assert len(result.ids) == 12
    first = {token.id: token.logprob for token in result.tokens[0].alternatives}
    assert first[expected.ids[0]] == pytest.approx(expected.logprobs[0], abs=0.3)
