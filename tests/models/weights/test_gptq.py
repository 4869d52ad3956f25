"""Rounding to 4 bits with a sample of a matrix's inputs."""

import pytest
import torch

from vlplat.models.weights import gptq
from vlplat.models.weights.gptq import Hessian, round_with
from vlplat.models.weights.projection import CPU
from vlplat.models.weights.rounding import pack_int4, round_to_int4, unpack_int4


def seeded(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator)


@pytest.mark.parametrize(("outputs", "width", "block"), [(48, 128, 4096), (33, 200, 4096), (40, 320, 150)])
def test_outputs_on_other_inputs_are_nearer_than_with_the_nearest_steps(monkeypatch, outputs, width, block):
    monkeypatch.setattr(gptq, "_BLOCK", block)
    random = seeded(width)
    weight, mixing = random(outputs, width), random(16, width)
    sample, unseen = ((random(1200, 16) @ mixing + random(1200, width)) * random(width).exp()).chunk(2)

    def error(matrix):
        return ((matrix.dense() - weight) @ unseen.T).square().sum()

    fitted, weighed = (round_with(Hessian.of(sample, own), weight) for own in (False, True))
    assert error(fitted) < 0.6 * error(weighed)
    assert error(weighed) < 0.9 * error(round_to_int4(weight))
    assert fitted.layout == round_to_int4(weight).layout
    assert max(fitted.codes.max(), fitted.zeros.max()) <= 15
    assert torch.equal(unpack_int4("m", pack_int4("m", fitted), width, CPU).dense(), fitted.dense())


@pytest.mark.parametrize("kind", ["zeros", "one token", "one input", "huge first token"])
def test_poor_sample_still_leaves_the_weights_near(kind):
    random = seeded(0)
    weight, sample = random(20, 100), random(50, 100)
    weight[0] = 0
    sample = {
        "zeros": sample * 0,
        "one token": sample[:1],
        "one input": sample * (torch.arange(100) == 3),
        "huge first token": torch.cat([sample[:1] * 1e6, sample]),
    }[kind]
    rounded = round_with(Hessian.of(sample), weight).dense()
    assert (rounded - weight).norm() < 0.13 * weight.norm()
    assert not rounded[0].any()


@pytest.mark.slow
def test_number_of_threads_changes_nothing():
    random, before, results = seeded(1), torch.get_num_threads(), []
    weight, sample = random(512, 1024), random(600, 1024)
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            hessian = Hessian.of(sample)
            results.append((hessian.blocks[0][1], round_with(hessian, weight).dense()))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
