import pytest
import torch

from tests.support.local import LocalModel, Oracle, assert_same, says
from tests.support.photos import photo
from vlplat.backends.native.cpu import check, library
from vlplat.backends.native.cpu.layer import CompiledLayer
from vlplat.backends.native.layers import linear
from vlplat.backends.native.selection import choose_kernels
from vlplat.backends.probe import probe_devices
from vlplat.cluster.worker.devices import host_device
from vlplat.models.loader.device_spec import DeviceSpec

CHAT = [says(photo("chelsea", (200, 120)), "Describe.")]


def wrong(weight, bias, *_):
    return linear.plain(weight * 1.01, bias)


@pytest.mark.parametrize(("onednn", "left"), [(linear.onednn, "oneDNN"), (wrong, "torch")])
def test_kernel_that_fails_its_check_is_replaced_with_a_notice(tiny, monkeypatch, onednn, left):
    monkeypatch.setattr(linear, "onednn", onednn)
    monkeypatch.setattr(CompiledLayer, "__call__", lambda *_: None)
    monkeypatch.setattr(check, "check_library", check.check_library.__wrapped__)
    with LocalModel(tiny("idefics3")) as model:
        assert model.loaded.kernels == left
        notices = model.loaded.notices
        failed = len(library.usable_libraries()) + (onednn is wrong)
        assert sum("failed its check" in notice for notice in notices) == failed
        assert_same(model.ask(*CHAT), Oracle(tiny("idefics3")).generate(CHAT))


def test_build_that_fails_its_check_gives_way_to_the_next(monkeypatch):
    best, *others = library.usable_libraries()

    def check_library(code):
        assert code is not best, "wrong"

    monkeypatch.setattr(check, "check_library", check_library)
    kernels = choose_kernels(DeviceSpec(torch.device("cpu"), torch.float32))
    assert kernels.used == {f"compiled {own.name}" for own in others[:1]}
    assert [f"compiled {best.name} kernel failed" in notice for notice in kernels.notices] == [True]


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen"])
def test_with_no_compiled_kernels_torch_gives_the_same_and_the_doctor_says_so(tiny, monkeypatch, kind):
    with LocalModel(tiny(kind)) as compiled:
        assert compiled.loaded.kernels.startswith("compiled ")
        monkeypatch.setattr(library, "is_built", bool)
        with LocalModel(tiny(kind)) as plain:
            assert plain.loaded.notices == [library.NOT_BUILT]
            assert_same(plain.ask(*CHAT), compiled.ask(*CHAT))
    assert probe_devices([host_device()], None)["problems"][0] == f"On cpu: {library.NOT_BUILT}"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_dtypes_stay_close_to_float32(tiny, dtype):
    expected = Oracle(tiny("qwen3_vl")).generate(CHAT)
    with LocalModel(tiny("qwen3_vl"), dtype=dtype) as model:
        result = model.ask(*CHAT, top_logprobs=5)
    assert len(result.ids) == 12
    first = {token.id: token.logprob for token in result.tokens[0].alternatives}
    assert first[expected.ids[0]] == pytest.approx(expected.logprobs[0], abs=0.3)
