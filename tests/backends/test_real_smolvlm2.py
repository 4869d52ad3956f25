"""The real SmolVLM2 from the catalogue, in float32, against transformers' `generate`."""

import io
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from PIL import Image
from transformers.video_utils import load_video

from tests.support.documents import video
from tests.support.local import LocalModel, Oracle, assert_same, says
from tests.support.photos import photo
from vlplat.models.registry import load_registry
from vlplat.protocol.media import MediaFile, VideoPart

pytestmark = pytest.mark.slow

LENGTH = 32


@pytest.fixture(scope="module")
def pair():
    [hub_id] = (entry.hub_id for _, entry in load_registry().catalogue if entry.ref == "smolvlm2:500m")
    folder = Path(snapshot_download(hub_id, ignore_patterns=["onnx/*"]))
    with LocalModel(folder) as model:
        yield model, Oracle(folder)


def test_photograph_gets_generates_tokens(pair):
    (model, oracle), chat = pair, says(photo("chelsea"), "Describe this image in detail.")
    result = model.ask(chat, max_tokens=LENGTH)
    assert_same(result, oracle.generate([chat], LENGTH))
    assert "cat" in result.text


def test_video_file_gets_generates_tokens(pair, tmp_path):
    """transformers reads the file, and its processor chooses the frames."""
    model, oracle = pair
    scenes = [Image.open(io.BytesIO(photo(name, (400, 300)))) for name in ("chelsea", "rocket")]
    frames = [scene.crop((2 * n, 0, 2 * n + 320, 240)) for scene in scenes for n in range(30)]
    (path := tmp_path / "clip.mp4").write_bytes(video(frames))
    sampler = oracle.processor.video_processor
    chosen, metadata = load_video(
        str(path), backend="pyav", sample_indices_fn=lambda metadata, **_: sampler.sample_frames(metadata)
    )
    content = [{"type": "video"}, {"type": "text", "text": "Describe this video."}]
    text = oracle.processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = oracle.processor(
        text=[text], videos=[[chosen]], video_metadata=[metadata], do_sample_frames=False, return_tensors="pt"
    )
    part = VideoPart(**vars(MediaFile.read(path.read_bytes(), "clip")))
    result = model.ask(says(part, "Describe this video."), max_tokens=LENGTH)
    assert_same(result, oracle.continue_from(inputs, LENGTH))
    assert len(result.end.seen) == 6
