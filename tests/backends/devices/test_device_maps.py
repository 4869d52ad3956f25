"""Models split over two GPUs and the CPU, under FakeTensorMode: it raises on a missing transfer."""

import sys
from concurrent.futures import Executor
from contextlib import contextmanager

import pytest
import torch
from accelerate import cpu_offload, dispatch_model
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily

from tests.support.fake_gpu import FakeGpus, needs_fake_gpus
from tests.support.hardware import plan_for
from tests.support.local import LocalModel, request, says
from tests.support.photos import photo
from tests.support.pooling import embedder
from tests.support.quantize import quantize
from tests.support.tiny import NATIVE, TRANSFORMERS_ONLY
from vlplat.backends.devices import audit
from vlplat.backends.native.backend import NativeBackend
from vlplat.backends.native.cuda.kernels import CudaKernels
from vlplat.backends.native.request import Request
from vlplat.backends.native.step import StepInput
from vlplat.backends.transformers import dispatch
from vlplat.models.checkpoint import Checkpoint
from vlplat.models.loader import pretrained
from vlplat.models.loader import transformers as transformers_loader
from vlplat.models.loader.device_spec import DeviceSpec, DeviceSpecs
from vlplat.models.weights import layers
from vlplat.models.weights.files import WeightFiles
from vlplat.protocol.chat import Pooling
from vlplat.protocol.errors import VlplatError

pytestmark = needs_fake_gpus

CAT = photo("chelsea", (200, 120))
GPUS = "cuda:0=8GiB,cuda:1=8GiB"
MISMATCH = "same device|Mismatching"


def spread(count):
    """No part is on the device of the part before it."""
    homes = ["cuda:1", "cpu", "cuda:0"][:count]
    if count == 5:  # but for layers that share a cache
        homes = ["cuda:1", "cpu", "cuda:1", "cpu", "cuda:1"]
    ends = {"vision": "cpu" if count == 3 else "cuda:1", "embeddings": "cuda:0", "head": "cuda:1"}
    return ends | {f"layers.{index}": home for index, home in enumerate(homes)}


class Inline(Executor):
    def __init__(self, *_):
        pass

    map = staticmethod(map)


@contextmanager
def split_engine(folder, monkeypatch, **fields):
    """The real loader and audit, then a function that runs a prompt with an image, and one more token."""
    with LocalModel(folder) as model:
        job = model.prepare(request(says(CAT, "Describe."), **fields))
    footprint = model.backend.footprint
    plan = plan_for(folder, GPUS, device_map=spread(len(footprint.layers)), dtype="bfloat16")
    sites, backend = DeviceSpecs.of(plan), NativeBackend(model.backend.config)
    monkeypatch.setattr(
        "vlplat.backends.native.layers.decoder.ThreadPoolExecutor", Inline
    )  # the mode is a thread's own
    monkeypatch.setattr(CudaKernels, "checked", lambda *_: None)  # a check needs data, which fakes lack
    for owner, name in (
        (WeightFiles, "read"),
        (transformers_loader, "load_without_matrices"),
    ):
        monkeypatch.setattr(owner, name, unset_fake_temporarily()(getattr(owner, name)))

    read_projection = layers.read_projection

    def read_with_values(*given):
        with FakeGpus():
            return read_projection(*given)

    monkeypatch.setattr(layers, "read_projection", read_with_values)

    def run(scored=0):
        running, [image] = Request(job, executor.spec), job.prompt.images
        # Some towers depend on their data, so their output is stood in.
        shape = image.layout.tokens, footprint.hidden * footprint.image.features
        running.features[image.layout.key] = torch.empty(
            shape, dtype=torch.bfloat16, device=sites.vision.device
        )
        sequence, length = running.sequence, len(running.sequence.tokens)
        sequence.blocks = sequence.window_blocks = list(reversed(range(length // 16 + 2)))
        sequence.tokens.append(7)
        cut = sequence.chunk_end(0, 9)
        for start, end in ((0, cut), (cut, length), (length, length + 1)):
            step = StepInput([], [], [], [], [])
            features = running.add_to(step, start, end)
            if scored and end == length:
                step.scored_rows, step.scored_ids, step.top_logprobs = list(range(scored)), [7] * scored, 2
            logits = executor.execute(step, features)
        return executor.scores if scored else logits

    with FakeTensorMode(allow_non_fake_inputs=True):
        backend.load_model(plan, sites)
        executor = backend._engine._executor
        assert [cache.device for cache in executor._caches] == [site.device for site in sites.layers]
        yield run, footprint


@pytest.mark.parametrize(
    "kind",
    [
        *NATIVE,
        "qwen",
        "internvl_chat",
        "awq",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("gemma4", "internlm2", "gptq")),
    ],
)
def test_native_runs_from_features_to_logits_over_three_devices(tiny, tmp_path, monkeypatch, kind):
    packed = kind in ("awq", "gptq")
    folder = quantize(tiny("qwen3_vl"), tmp_path, kind, act_order=kind == "gptq")[0] if packed else tiny(kind)
    monkeypatch.setattr(  # a fake tensor has no values to count
        "vlplat.backends.native.layers.feed_forward.tokens_per_expert",
        lambda chosen, count: [len(chosen)] * chosen.shape[1] + [0] * (count - chosen.shape[1]),
    )
    with split_engine(folder, monkeypatch) as (run, footprint):
        logits = run()
    assert (logits.shape, str(logits.device)) == ((1, footprint.vocabulary), "cuda:1")


def test_prompt_is_scored_on_the_heads_device(tiny, monkeypatch):
    with split_engine(tiny("qwen3_vl"), monkeypatch) as (run, _):
        scores = run(scored=5)
    assert (scores.shape, scores.dtype, str(scores.device)) == ((5, 5), torch.float32, "cuda:1")


@pytest.mark.slow
def test_embedding_model_gives_hidden_states_over_three_devices(tiny, tmp_path, monkeypatch):
    folder = embedder(tiny("qwen3_vl"), tmp_path / "embedder")
    with split_engine(folder, monkeypatch, pooling=Pooling("embed")) as (run, footprint):
        hidden = run()
    assert (hidden.shape, str(hidden.device)) == ((1, footprint.hidden), "cuda:1")


def test_removing_any_transfer_is_noticed(tiny, monkeypatch):
    take, lines, skipped = DeviceSpec.take, set(), None

    def leaky(site, tensor):
        lines.add(line := sys._getframe(1).f_lineno)
        return tensor if line == skipped else take(site, tensor)

    with split_engine(tiny("qwen3_vl"), monkeypatch) as (run, _):
        monkeypatch.setattr(DeviceSpec, "take", leaky)
        run()
        assert len(lines) == 4  # features in, hidden states on, later features in, and out to the head
        for skipped in sorted(lines):  # noqa: B007
            with pytest.raises(RuntimeError, match=MISMATCH):
                run()


def test_audit_names_a_layer_that_is_not_where_the_plan_says(tiny, monkeypatch):
    monkeypatch.setattr(
        "vlplat.backends.native.layers.kernels.Kernels.rms_norm", lambda _, w, *__: lambda x: x * w
    )
    message = r"layers\.0\.norms\.0\.norm\.w \(on cpu, not cuda:1\)"
    with pytest.raises(VlplatError, match=message), split_engine(tiny("llava"), monkeypatch):
        pass


def on_transformers(folder, device_map):
    sites = DeviceSpecs.of(plan_for(folder, GPUS, "transformers", device_map=device_map))
    model = pretrained.load_model(
        folder, pretrained.load_config(Checkpoint(folder)), {"": "cpu"}, torch.bfloat16
    )
    return model, dispatch.module_map(model, sites)


@pytest.mark.parametrize("kind", [*NATIVE, *TRANSFORMERS_ONLY])
def test_transformers_gets_the_map_through_accelerate_with_nothing_on_meta(tiny, kind):
    model, device_map = on_transformers(tiny(kind), spread(3) | {"vision": "cuda:1", "head": "cuda:0"})
    assert any(name.endswith("rotary_emb") for name in device_map)
    with FakeTensorMode(allow_non_fake_inputs=True):
        dispatch.run_in_place(model, device_map)
        dispatch.audit_model(model, device_map)
        if kind.endswith("moe"):  # its kernel asks the real driver
            return
        if kind == "internvl":  # dynamic scaling reads the positions
            model.get_decoder().rotary_emb.rope_type = "default"
        features = torch.empty(1, 9, 64, dtype=torch.bfloat16, device="cuda:0")
        positions = torch.arange(9).to("cuda:0")[None]
        hidden = model.get_decoder()(inputs_embeds=features, position_ids=positions, use_cache=True)[0]
        assert model.get_output_embeddings()(hidden).shape == (1, 9, 512)


class Resampler(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = torch.nn.MultiheadAttention(8, 2)

    def forward(self, patches):
        return self.attn(patches, patches, patches)[0]


def test_offloading_leaves_a_resampler_on_meta_and_the_audit_refuses_it(tmp_path):
    model = torch.nn.ModuleDict({"vision": Resampler(), "decoder": torch.nn.Linear(8, 8)})
    dispatch_model(model, {"vision": "disk", "decoder": "cpu"}, offload_dir=tmp_path)
    assert model["decoder"](torch.ones(3, 8)).isfinite().all()  # text is answered
    with pytest.raises(RuntimeError, match="Tensor on device meta is not on the expected device"):
        model["vision"](torch.ones(3, 8))  # the first image is not
    with pytest.raises(VlplatError, match=r"vision\.attn\.out_proj\.weight.* were left on the meta device"):
        dispatch.audit_model(model, {"": "cpu"})


def test_what_accelerate_offloads_from_a_mixed_map_is_brought_back_to_run(tiny):
    model, device_map = on_transformers(tiny("llava_next"), spread(3))
    other = torch.device("cpu")  # not equal to its name, so it passes for a second device
    device_map = {name: "cpu" if device == "cpu" else other for name, device in device_map.items()}
    expected = model(torch.arange(9)[None]).logits
    cpu_offload(model.get_decoder().layers[1], "cpu")  # as `from_pretrained` does with the host's modules
    with pytest.raises(VlplatError, match=r"layers\.1\..* were left on the meta device"):
        dispatch.audit_model(model, device_map)
    dispatch.run_in_place(model, device_map)
    dispatch.audit_model(model, device_map)
    assert torch.equal(model(torch.arange(9)[None]).logits, expected)


def test_copy_that_arrives_changed_refuses_the_launch(monkeypatch):
    first, second, third = (torch.device("cuda", index) for index in range(3))
    trail = []

    def copy(tensor, device):
        trail.append(device)
        is_faulty = len(trail) % 2 == 0 and trail[-2:] == [third, second]
        return tensor.index_fill(0, torch.tensor(70_000), 0) if is_faulty else tensor.clone()

    monkeypatch.setattr(audit, "_is_usable", lambda gpu: gpu != third)
    with pytest.raises(VlplatError, match=r"cannot use cuda:2.*--devices cpu"):
        audit.check_copies([third])
    monkeypatch.setattr(audit, "_is_usable", lambda _: True)
    monkeypatch.setattr(audit, "_copy", copy)
    audit.check_copies([first, second])
    with pytest.raises(VlplatError, match="from cuda:2 to cuda:1 arrived changed"):
        audit.check_copies([first, second, third])
