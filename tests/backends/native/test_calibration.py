"""`--quantize int4`: calibrating a decoder, and keeping its layers on disk."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from safetensors.torch import save_file
from transformers import PreTrainedModel

from tests.support.adapters import launched, train
from tests.support.decoders import chunk_of, load_decoder
from tests.support.local import says
from tests.support.original import RECIPES, loader_of
from tests.support.quantize import quantize, read_tensors
from tests.support.server import Site, eventually
from tests.support.tiny import NATIVE
from vlplat.backends.native.calibration import cache
from vlplat.backends.native.calibration.cache import LayerCache
from vlplat.backends.native.calibration.calibrator import Calibrator
from vlplat.backends.native.layers.kernels import Kernels
from vlplat.backends.native.step import Batch
from vlplat.models.checkpoint import Checkpoint
from vlplat.models.loader.device_spec import DeviceSpec, DeviceSpecs
from vlplat.models.specs import DeltaNetSpec, LinearSpec
from vlplat.models.weights.files import WeightFiles
from vlplat.models.weights.projection import CPU

slow = pytest.mark.slow


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr("vlplat.protocol.settings.rounded_weights", lambda: tmp_path / "home" / "int4")
    return tmp_path / "home" / "int4"


@pytest.fixture
def rounded(monkeypatch):
    """The numbers of the layers that have been calibrated."""
    numbers, round_layer = [], Calibrator.round_layer
    monkeypatch.setattr(Calibrator, "round_layer", lambda own, i: numbers.append(i) or round_layer(own, i))
    return numbers


def answer(folder, **options):
    with launched(folder, quantize="int4", **options) as model:
        notices = [notice for notice in model.loaded.notices if "4-bit" in notice or "int4" in notice]
        return model.ask(says("Hello."), max_tokens=3).logprobs, " ".join(notices)


@pytest.mark.parametrize(
    "kind", ["gemma4", *(pytest.param(own, marks=slow) for own in (*NATIVE, "gemma4_unified", *RECIPES))]
)
def test_calibration_runs_each_architecture_as_the_decoder_does_and_rounds_all_its_matrices(tiny, kind):
    loader, host, ids = loader_of(tiny(kind)), DeviceSpec(CPU, torch.float32), torch.arange(3, 43)
    count = len(loader.spec.layers)
    model = loader.load(WeightFiles(Checkpoint(tiny(kind))), DeviceSpecs(host, host, [host] * count, host))
    calibrator = Calibrator(model, ids.tolist(), [CPU] * count)
    for index, layer in enumerate(loader.spec.layers):
        names = {name.removesuffix(".codes") for name in calibrator.round_layer(index) if "codes" in name}
        matrices = {name for name, part in layer.parts().items() if isinstance(part, LinearSpec)}
        spared = {*layer.sensitive, *DeltaNetSpec.gates, *(layer.experts.routers if layer.experts else ())}
        assert names <= matrices - spared
        assert all(".experts." in f".{name}" for name in matrices - spared - names)  # that no token chose
    decoder, caches = load_decoder(tiny(kind), Kernels)
    batch = Batch(ids, torch.arange(40)[:, None].repeat(1, 3), ids, len(ids))
    expected = decoder.hidden_states(batch, decoder.lay_out([chunk_of(0, 0, len(ids))]), caches)
    assert (calibrator._hidden - expected).norm() < 1e-4 * expected.norm()


def test_layers_are_rounded_once_and_a_damaged_one_again(tiny, saved, rounded):
    first = answer(tiny("idefics3"))
    assert (first[1], rounded) == ("", [0, 1, 2])
    assert (answer(tiny("idefics3")), rounded) == (first, [0, 1, 2])

    [file] = saved.glob("*/layer-1")
    whole = file.read_bytes()
    file.write_bytes(whole[:-100])
    logprobs, notice = answer(tiny("idefics3"))
    assert (logprobs, rounded, file.read_bytes()) == (first[0], [0, 1, 2, 1], whole)
    assert "damaged or removed" in notice


def test_any_change_to_a_file_is_noticed(saved):
    own = LayerCache("model")
    own.folder.mkdir(parents=True)
    for index in (0, 1):
        own.write(index, {"codes": torch.arange(50) + index})
    whole = (own.folder / "layer-0").read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 7)]
    for content in (b"", whole[:3], whole + b"\0", (own.folder / "layer-1").read_bytes(), *flipped):
        (own.folder / "layer-0").write_bytes(content)
        with pytest.raises(cache.DamagedLayerError):
            own.read(0)


def test_least_recently_used_models_make_room_unless_they_are_being_written(saved, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=35_000, free=2**40))
    models = {name: LayerCache(name) for name in ("locked", "used", "old", "new")}
    with models["locked"].lock:
        for age, (name, own) in enumerate(models.items()):
            if name == "new":
                models["used"].mark_used([])
            own.folder.mkdir(parents=True, exist_ok=True)
            own.write(0, {"codes": torch.zeros(1000, dtype=torch.uint8)})
            os.utime(own.folder, (age, age))
    assert {folder.name for folder in saved.iterdir()} == {"locked", "used", "new"}


@pytest.mark.parametrize("fault", ["full", pytest.param("not a folder", marks=slow)])
def test_disk_that_takes_nothing_costs_a_notice_and_no_quality(tiny, saved, monkeypatch, fault):
    with monkeypatch.context() as patch:
        if fault == "full":
            patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=2**20))
        else:
            saved.parent.touch()
        logprobs, notice = answer(tiny("idefics3"))
    assert "cannot be saved" in notice
    assert "damaged" not in notice
    if fault != "full":
        saved.parent.unlink()
    assert answer(tiny("idefics3")) == (logprobs, "")


@slow
def test_other_weights_in_the_same_place_are_rounded_anew(tiny, tmp_path, saved):
    folder = shutil.copytree(tiny("idefics3"), tmp_path / "model")
    answers, weights = [answer(folder)[0]], folder / "model.safetensors"
    before = weights.stat()
    tuned = {name: -own if "down_proj" in name else own.clone() for name, own in read_tensors(folder).items()}
    save_file(tuned, weights, {"format": "pt"})
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights.stat().st_size == before.st_size
    answers.append(answer(folder)[0])
    for target in ("up_proj", "down_proj"):
        train(folder, tmp_path / "lora", target_modules=[target])
        answers.append(answer(folder, lora=tmp_path / "lora")[0])
    assert len(set(map(tuple, answers))) == len(list(saved.iterdir())) == 4


@slow
def test_replicas_that_start_together_round_once(tiny, saved, rounded):
    folder, together = tiny("idefics3"), threading.Barrier(2)
    answer(folder)  # the libraries' lazy imports are not for two threads
    shutil.rmtree(saved)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: (together.wait(), answer(folder))[1], range(2))
    assert (first, rounded) == (second, [0, 1, 2] * 2)
    assert PreTrainedModel.tie_weights.__name__ == "tie_weights"  # which a load replaces for a while


@slow
def test_quantised_checkpoint_says_that_it_is_not_calibrated(tiny, tmp_path, saved):
    assert "without calibration" in answer(quantize(tiny("qwen3_vl"), tmp_path, "awq")[0])[1]
    assert not saved.exists()


@slow
def test_ranks_wait_for_anothers_rounding_with_progress_and_then_share_it(tiny, tmp_path):
    def logprobs(name):
        reply = site.chat(name, {"role": "user", "content": "Hi"}, max_tokens=2, temperature=0, logprobs=True)
        return [token["logprob"] for token in reply.json()["choices"][0]["logprobs"]["content"]]

    def progress():
        return site.http.get("/v1/models/ranks/progress").json().get("progress", 0)

    with Site(tmp_path / "home") as site, site.serving(), ThreadPoolExecutor(1) as pool:
        site.launch(tiny("qwen3_vl"), "alone", quantize="int4", devices="cpu")
        *_, last = sorted((site.home / "int4").glob("*/layer-*"))
        last.unlink()
        with FileLock(last.parent / "lock"):
            launch = pool.submit(site.launch, tiny("qwen3_vl"), "ranks", quantize="int4", devices="cpu", tp=2)
            eventually(lambda: 0.8 < progress() < 0.95, 120)
            time.sleep(1)
            assert not last.exists()
        launch.result(120)
        assert logprobs("ranks") == pytest.approx(logprobs("alone"), abs=0.05)
        assert last.exists()
