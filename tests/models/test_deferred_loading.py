"""The encoder's matrices and the tables are read only as they are packed."""

import random

import pytest
import torch

from tests.support.local import LocalModel, bytes_held
from tests.support.vision import HOST
from vlplat.backends import ModelConfig
from vlplat.backends.native.layers.kernels import Kernels
from vlplat.backends.native.selection import choose_kernels
from vlplat.models.loader.device_spec import DeviceSpecs
from vlplat.models.weights import stored_matrix
from vlplat.models.weights.rounding import round_to_int8
from vlplat.models.weights.stored_matrix import StoredMatrix
from vlplat.protocol.models import LaunchOptions


def ends_of(folder, defers):
    config = ModelConfig(folder, LaunchOptions())
    loader = config.family.loader(config.checkpoint)
    homes = DeviceSpecs(HOST, HOST, [HOST] * len(loader.spec.layers), HOST)
    return loader.load(config.files, homes, defers=defers).ends


@pytest.mark.parametrize("kind", ["qwen3_vl", "internvl_chat"])
def test_no_matrix_is_held_before_it_is_packed_and_each_is_the_one_that_was_stored(tiny, kind):
    deferred, whole = ends_of(tiny(kind), True), ends_of(tiny(kind), False)
    linears = {name: own for name, own in deferred.vision.named_modules() if type(own) is torch.nn.Linear}
    assert linears and not any(own.weight.numel() for own in linears.values())
    for name, own in linears.items():
        assert torch.equal(deferred.unread[own].read().float(), whole.vision.get_submodule(name).weight)
    assert torch.equal(deferred.embedding.read(), whole.embedding)
    assert isinstance(deferred.take_head(), StoredMatrix)


@pytest.mark.parametrize("seed", range(5))
def test_table_is_read_in_slices_and_rounded_as_the_whole_would_be(monkeypatch, seed):
    rng, sizes = random.Random(seed), []
    count, width = rng.randrange(40, 200), rng.randrange(1, 300)
    table = torch.randn(count, width, generator=torch.Generator().manual_seed(seed)).bfloat16()
    monkeypatch.setattr(stored_matrix, "READ_WEIGHTS", 7 * width)

    def read(rows):
        sizes.append(len(rows))
        return table[rows.start : rows.stop]

    stored = StoredMatrix(read, range(seed, count), width)
    assert torch.equal(stored.read(), table[seed:])
    assert torch.equal(stored.in_int8(HOST.device).dense(), round_to_int8(table[seed:]).dense())
    assert max(sizes) == 7


@pytest.mark.parametrize(
    ("kind", "quantize"), [(choose_kernels, None), (choose_kernels, "int4"), (Kernels, "int8")]
)
def test_tied_table_is_held_once(kind, quantize):
    table = torch.randn(512, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    stored = StoredMatrix(lambda rows: table[rows.start : rows.stop].clone(), range(512), 256)
    embedding, head = kind(HOST, quantize).tied(stored, 512)
    ids, expected = (
        torch.tensor([511, 0, 33, 33]),
        round_to_int8(table).dense() if quantize else table.float(),
    )
    torch.testing.assert_close(embedding(ids), expected[ids])
    assert bytes_held([embedding, head]) == bytes_held(head) < 1.1 * table.numel() * (1 if quantize else 2)


@pytest.mark.parametrize("kind", ["qwen3_vl", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_quantised_model_holds_what_was_planned(tiny, kind):
    with LocalModel(tiny(kind), quantize="int8") as model:
        engine = model.backend._engine
        held = bytes_held([engine._executor._decoder, engine._encoder])
    assert held == pytest.approx(model.plan.weights_bytes, rel=0.1)
