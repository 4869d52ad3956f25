"""How a checkpoint's task is known, and the engine's results on other devices and weights."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.support.adapters import launched, wrap
from tests.support.local import LocalModel, request, says
from tests.support.photos import photo
from tests.support.pooling import PoolingOracle, embedder, reranker, write_modules
from vlplat.backends import ModelConfig
from vlplat.backends.selection import create_backend
from vlplat.gateway.routes.models import LaunchBody
from vlplat.protocol.chat import Pooling
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import LaunchOptions

CAT = photo("chelsea", (128, 96))


def task_of(folder, **options):
    return ModelConfig(folder, LaunchOptions(**options)).task


@pytest.mark.parametrize(
    ("place", "modules", "asked", "task"),
    [
        ("mine", (), "auto", "chat"),
        ("mine", (), "rerank", "rerank"),
        ("mine", ("Pooling", "Normalize"), "auto", "embed"),
        ("Qwen3-VL-Embedding-2B", ("LogitScore",), "auto", "rerank"),
        ("Qwen3-VL-Embedding-2B", ("Pooling",), "chat", "chat"),
        ("Qwen3-VL-Embedding-2B-FP8", (), "auto", "embed"),
        ("models--Qwen--Qwen3-VL-Reranker-8B/snapshots/0a1b", (), "auto", "rerank"),
        ("Qwen3-VL-Embedding/models/Qwen3-VL-2B-Instruct", (), "auto", "chat"),
    ],
)
def test_task_is_the_flags_or_the_files_or_the_names(tiny, tmp_path, place, modules, asked, task):
    folder = shutil.copytree(tiny("qwen3_vl"), tmp_path / place)
    if modules:
        write_modules(folder, *modules)
    assert task_of(folder, task=asked) == task


def test_what_would_give_wrong_numbers_is_refused(tiny, tmp_path):
    folder = embedder(tiny("qwen3_vl"), tmp_path / "embedder")
    with pytest.raises(VlplatError, match=r"transformers backend .* embeds or reranks\. Try --backend auto"):
        create_backend(ModelConfig(folder, LaunchOptions(backend="transformers")))
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    with pytest.raises(VlplatError, match="pooling_mode_mean_tokens"):
        task_of(folder)
    write_modules(folder, "Pooling", "Dense")
    with pytest.raises(VlplatError, match="Dense"):
        task_of(folder, task="embed")
    with pytest.raises(VlplatError, match="Leave out --task"):
        task_of(tiny("llava"), task="embed")


def test_xinferences_launch_finds_the_catalogues_entry():
    body = LaunchBody(
        model_name="Qwen3-VL-Reranker-8B", model_type="rerank", model_engine="sentence_transformers"
    )
    assert (body.ref(), body.name()) == ("qwen3-vl-reranker:8b", "Qwen3-VL-Reranker-8B")
    assert body.launch_options().given() == {"task": "rerank"}


def tie(folder):
    """As the 2B models are."""
    weights, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    weights.pop("lm_head.weight", None)
    save_file(
        {name: own.clone() for name, own in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = True
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.slow, id="cpu"),
        pytest.param({"dtype": "bfloat16"}, marks=pytest.mark.slow, id="bfloat16"),
        pytest.param({"quantize": "int8"}, marks=pytest.mark.slow, id="int8"),
        pytest.param({"devices": "cuda:0"}, marks=pytest.mark.gpu, id="cuda"),
    ],
)
def test_tied_checkpoints_match_transformers(tiny, tmp_path, options):
    def pooled(folder, task, *before):
        with LocalModel(folder, **options) as model:
            asked = [request(*before, says(*own), top_logprobs=None, pooling=Pooling(task)) for own in inputs]
            return [np.frombuffer(own.end.pooled, "<f4") for own in model.together(*asked)]

    inputs = [["A cat."], [CAT], [CAT, "Tell me a story. " * 20]]
    oracle = PoolingOracle(folder := tie(embedder(tiny("qwen3_vl"), tmp_path / "embedder")))
    for vector, own in zip(pooled(folder, "embed"), inputs, strict=True):
        assert vector @ oracle.embed(*own) > 0.999
    oracle = PoolingOracle(folder := tie(reranker(tiny("qwen3_vl"), tmp_path / "reranker")))
    expected = [[oracle.score(["Who?"], own)] for own in inputs]
    np.testing.assert_allclose(pooled(folder, "rerank", says("Who?")), expected, atol=0.02)


@pytest.mark.slow
def test_adapter_is_applied_to_an_embedding_model_with_no_head(tiny, tmp_path):
    oracle = PoolingOracle(folder := embedder(tiny("qwen3_vl"), tmp_path / "embedder"))
    before = oracle.embed(CAT, "Mine.")
    tuned = wrap(oracle.model, target_modules=["q_proj", "down_proj"])
    tuned.save_pretrained(tmp_path / "adapter")
    oracle.model = tuned.merge_and_unload()
    with launched(tmp_path / "adapter", dtype="float32") as model:
        packed = model.ask(says(CAT, "Mine."), top_logprobs=None, pooling=Pooling("embed")).end.pooled
    assert model.backend.config.path == folder and not np.allclose(
        np.frombuffer(packed, "<f4"), before, atol=1e-3
    )
    np.testing.assert_allclose(np.frombuffer(packed, "<f4"), oracle.embed(CAT, "Mine."), atol=1e-4)
