"""Tensor parallelism through a real server, with gloo."""

import itertools

import pytest

from tests.support.adapters import train
from tests.support.photos import NAMES, photo, user
from tests.support.quantize import quantize_fp8
from tests.support.ranks import assert_on_loopback, assert_same_answers, harm, mixed_answers, rank_processes
from tests.support.server import eventually, has_ended


@pytest.fixture
def launch(site):
    names = []

    def launch(folder, tp, **options):
        names.append(name := f"tp{tp}")
        site.launch(folder, name, devices="cpu", tp=tp, dtype="float32", **options)
        assert len(rank_processes(site, name)) == tp
        return name

    yield launch
    for name in names:
        site.http.delete(f"/v1/models/{name}")


def test_two_ranks_answer_as_one_on_loopback_and_end_together(site, tiny, launch):
    name = launch(tiny("qwen3_vl"), 2)
    assert_same_answers(mixed_answers(site, name), mixed_answers(site, "tiny"))
    widths = itertools.count(60)

    def shares_new_images():  # it does where two are ready at the same moment
        images = [photo(NAMES[0], (next(widths), 70)) for _ in range(2)]
        site.chat(name, user(*images, "Compare."), max_tokens=1).raise_for_status()
        return site.replica(name)["stats"].get("images_shared")

    eventually(shares_new_images)
    assert_on_loopback(site, name)
    log = site.http.get(f"/v1/models/{name}/logs").text.splitlines()
    assert any("[rank 0] " in line and "Ready: " in line for line in log)
    assert any("[rank 1] " in line and "Rank 1 is ready" in line for line in log)
    harm(site, name, 1, "kill")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "variant", "tp"),
    [("qwen3_vl_moe", "plain", 4), ("qwen3_5", "fp8", 2), ("llava", "lora", 2)],
)
def test_ranks_answer_as_one(site, tiny, launch, tmp_path, kind, variant, tp):
    folder, options = tiny(kind), {}
    if variant == "fp8":
        folder, _ = quantize_fp8(folder, tmp_path, (16, 16))
    elif variant == "lora":
        train(folder, tmp_path, target_modules="all-linear")
        options = {"lora": str(tmp_path)}
    one, several = launch(folder, 1, **options), launch(folder, tp, **options)
    assert_same_answers(mixed_answers(site, several), mixed_answers(site, one))
    processes = rank_processes(site, several)
    site.http.delete(f"/v1/models/{several}")
    assert all(map(has_ended, processes))
