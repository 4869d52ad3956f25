import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.local import LocalModel, Oracle, says
from tests.support.photos import photo

CHAT = [says(photo("chelsea", (200, 120)), "Describe.")]


@pytest.fixture(scope="module")
def overflowing(tiny, tmp_path_factory):
    """As in the real Qwen2.5-VL, the tower's last block gives more than float16 holds."""
    folder = shutil.copytree(tiny("qwen2_5_vl"), tmp_path_factory.mktemp("overflowing") / "model")
    tensors = load_file(folder / "model.safetensors")
    last = max(name for name in tensors if "visual" in name and name.endswith("mlp.down_proj.weight"))
    for name in (last, last.replace("down_proj", "up_proj")):
        tensors[name] *= 2000
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_qwen2_5_vls_tower_does_not_overflow_beside_a_decoder_in_float16(overflowing, backend, device):
    oracle = Oracle(overflowing)
    expected = oracle.generate(CHAT, 1)
    oracle.model.half()
    assert torch.tensor(oracle.generate(CHAT, 1).logprobs).isnan().all()
    with LocalModel(overflowing, backend=backend, dtype="float16", devices=device) as model:
        result = model.ask(*CHAT, max_tokens=1)
    assert result.ids == expected.ids
    assert result.logprobs == pytest.approx(expected.logprobs, abs=0.05)
