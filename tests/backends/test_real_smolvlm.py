"""The real SmolVLM in float32, on photographs, against transformers' `generate`."""

import json
import shutil

import pytest

from tests.support.local import LocalModel, Oracle, assert_same, request, says
from tests.support.photos import photo

LENGTH = 24
QUESTION = "Describe this image in detail."
CHATS = [
    [says(photo("chelsea", (600, 300)), QUESTION)],
    [says(photo("coffee", (600, 300)), QUESTION)],
    [says("Tell me about the moon.")],
]


@pytest.fixture(scope="module")
def folder(smolvlm, tmp_path_factory):
    """With images capped at 1024 pixels: three tiles for these photographs, where the default cuts nine."""
    folder = shutil.copytree(smolvlm, tmp_path_factory.mktemp("real") / "smolvlm")
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"size": {"longest_edge": 1024}}))
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    oracle = Oracle(folder)
    return [oracle.generate(chat, LENGTH) for chat in CHATS]


def test_matches_alone_and_from_a_warm_cache(folder, expected):
    with LocalModel(folder) as model:
        assert model.runtime.loaded.dtype == "float32"
        cat, cup, _ = cold = [model.ask(*chat, max_tokens=LENGTH) for chat in CHATS]
        assert "cat" in cat.text
        assert "coffee" in cup.text or "cup" in cup.text
        warm = model.together(*(request(*chat, max_tokens=LENGTH) for chat in CHATS))
        for result, answer in zip(cold + warm, expected * 2, strict=True):
            assert_same(result, answer)
        assert (cat.end.cached_tokens, warm[0].end.cached_tokens) == (0, 208)
        assert model.backend.stats()["images_encoded"] == 2


def test_matches_in_a_batch_and_after_preemption(folder, expected, monkeypatch):
    # The second image is encoded within one step of the first, so the two run side by side.
    monkeypatch.setattr("vlplat.backends.native.engine.ENCODER_SLICE_SECONDS", 600)
    # Two prompts take 14 blocks each, and their answers a 15th. A block is 16 tokens of 46,080 bytes.
    with LocalModel(folder, context=256, kv_cache=29 * 16 * 46_080) as model:
        results = model.together(*(request(*chat, max_tokens=LENGTH) for chat in CHATS[:2]))
        for result, answer in zip(results, expected[:2], strict=True):
            assert_same(result, answer)
        assert model.backend.stats()["preemptions"] > 0
