"""What only a real card can show. Run them alone with `pytest -m gpu`."""

import pytest
import torch

from tests.support.local import LocalModel, Oracle, assert_same, request, says
from tests.support.photos import photo
from tests.support.quantize import quantize
from tests.support.tiny import NATIVE
from vlplat.cluster.devices import survey_devices
from vlplat.protocol.chat import Finished

pytestmark = pytest.mark.gpu

CHAT = [says(photo("chelsea", (200, 120)), "Describe.")]
SMALL = {"dtype": "float32", "kv_cache": "64MiB"}


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def test_nvml_and_torch_see_the_same_cards():
    cards = [device for device in survey_devices().devices if device.uuid]
    seen = {str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())}
    assert {card.uuid.partition("-")[2] for card in cards} == seen


@pytest.mark.parametrize("kind", NATIVE)
def test_one_card_gives_the_cpus_answer(tiny, kind):
    with LocalModel(tiny(kind), devices="cuda:0", **SMALL) as model:
        assert_same(model.ask(*CHAT), Oracle(tiny(kind)).generate(CHAT))


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=pytest.mark.gpu(2))])
@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_split_model_gives_the_cpus_answer(tiny, backend, other):
    device_map = {"vision": 0, "embeddings": 0, "layers.0": 0, "layers.1-2": other, "head": 0}
    with LocalModel(
        tiny("qwen3_vl"), backend=backend, devices="auto", device_map=device_map, dtype="float32"
    ) as model:
        assert_same(model.ask(*CHAT), Oracle(tiny("qwen3_vl")).generate(CHAT))


def test_int4_kernel_passes_its_check(tiny, tmp_path):
    packed, _ = quantize(tiny("internlm2"), tmp_path, "awq", group_size=128)
    with LocalModel(packed, devices="cuda:0", kv_cache="64MiB") as model:
        assert model.runtime.loaded.notices == []
        assert len(model.ask(*CHAT).ids) == 12


def test_peak_on_a_card_stays_under_the_plan(smolvlm):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with LocalModel(smolvlm, devices="cuda:0", kv_cache="512MiB") as model:
        count = model.plan.concurrent_requests
        results = model.together(
            *(request(says(photo("astronaut", (900 + n, 900)), "Hi")) for n in range(count))
        )
    assert all(isinstance(result.end, Finished) for result in results)
    assert torch.cuda.max_memory_reserved() < model.plan.devices[0].used_bytes
