"""On a CPU under --dtype auto, keys and values are kept in float16."""

import pytest
import torch

from tests.support.decoders import chunk_of
from tests.support.hardware import plan_for
from tests.support.local import LocalModel, says
from tests.support.photos import photo
from vlplat.backends.native.cpu import library
from vlplat.backends.native.layers.paged_attention import PagedAttention
from vlplat.cli.plan import _draw
from vlplat.placement.limits import BLOCK_SIZE

CHAT = says(photo("chelsea", (200, 120)), "Describe.")


@pytest.mark.parametrize(
    ("kind", "is_compiled"),
    [
        ("qwen3_5", True),
        ("llava", False),
        *(pytest.param("gemma4", own, marks=pytest.mark.slow) for own in (True, False)),
    ],
)
def test_cache_is_as_planned_and_answers_stay_close(tiny, monkeypatch, kind, is_compiled):
    monkeypatch.setattr(library, "is_built", lambda: is_compiled)
    with LocalModel(tiny(kind), dtype="auto") as model, LocalModel(tiny(kind)) as exact:
        found, expected = (own.ask(CHAT, max_tokens=2, top_logprobs=5).tokens[0] for own in (model, exact))
    for own, dtype in ((model, torch.float16), (exact, torch.float32)):
        executor = own.backend._engine._executor
        for layer, cache in zip(executor.spec.layers, executor._caches, strict=True):
            assert cache.dtype == (torch.float32 if layer.cache.state_width else dtype)
        assert sum(cache.nbytes for cache in set(executor._caches)) == own.plan.devices[0].kv_cache_bytes
    assert {t.id: t.logprob for t in found.alternatives}[expected.id] == pytest.approx(
        expected.logprob, abs=0.05
    )


def test_values_beyond_float16_are_clamped():
    attend = PagedAttention([chunk_of(0, 0, 1)], BLOCK_SIZE, torch.device("cpu"), torch.float32)
    keys_values = torch.tensor([[[1e6, -1e6], [-1e6, 3.0]]])
    output = attend(torch.ones(1, 1, 2), keys_values, torch.zeros(BLOCK_SIZE, 4, dtype=torch.float16))
    assert output.tolist() == [[-65504, 3]]


def test_drawn_plan_names_a_narrower_cache(tiny):
    auto, exact = (_draw(plan_for(tiny("llava"), "cpu=8GiB", dtype=own)).plain for own in ("auto", "float32"))
    assert "in float32 with a float16 KV cache\n" in auto
    assert "in float32\n" in exact
