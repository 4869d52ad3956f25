import asyncio
import io
import subprocess
import sys

import pytest
from PIL import Image

from tests.support.photos import photo, user
from tests.support.server import eventually, free_port
from vlplat import Client, UnreachableError, VlplatError

CAT = photo("chelsea", (200, 120))


@pytest.fixture
def client(site):
    with Client(f"{site.url}/v1/") as client:
        yield client


def test_launch_list_chat_and_terminate(client, tiny, monkeypatch):
    monkeypatch.chdir(tiny("llava_onevision").parent)
    name = "my model #1?"
    model = client.launch("llava_onevision", name=name, backend="transformers", context=2048)
    assert (model.id, model.status, model.backend, model.context_length) == (
        name,
        "READY",
        "transformers",
        2048,
    )
    assert model in client.list_models()
    assert client.launch(tiny("llava_onevision"), name=name, backend="transformers", context=2048) == model
    assert client.chat(name, "Describe.", images=[CAT], max_tokens=4).usage.completion_tokens == 4
    client.terminate(name)
    assert name not in [model.id for model in client.list_models()]


def test_every_kind_of_image_and_prompt_gives_one_answer(client, tmp_path):
    path = tmp_path / "cat.png"
    path.write_bytes(CAT)
    expected = client.chat("tiny", [user(CAT, "Describe.")], max_tokens=10)
    assert (expected.finish_reason, expected.usage.image_tokens) == ("length", 24)
    for image in (CAT, path, str(path), Image.open(io.BytesIO(CAT)), Image.open(path).convert("CMYK")):
        assert client.chat("tiny", "Describe.", images=[image], max_tokens=10).text == expected.text
    assert "".join(client.stream("tiny", [user("Describe.")], images=[CAT], max_tokens=10)) == expected.text


def test_leaving_a_stream_cancels_it(client, site):
    before = site.replica("tiny")["stats"]["steps"]
    for _ in client.stream("tiny", "Go on.", ignore_eos=True):
        break
    eventually(lambda: site.replica("tiny")["stats"]["requests"] == 0)
    assert site.replica("tiny")["stats"]["steps"] - before < 2000


def test_works_inside_a_running_event_loop(client):
    async def cell():
        return client.chat("tiny", "Hi", max_tokens=2)

    assert asyncio.run(cell()).usage.completion_tokens == 2


def test_errors_tell_a_refusal_from_no_server(client):
    with pytest.raises(VlplatError, match=r"Running: .*tiny") as refusal:
        list(client.stream("absent", "Hi"))
    assert (type(refusal.value), refusal.value.status, refusal.value.code) == (
        VlplatError,
        404,
        "model_not_found",
    )
    with pytest.raises(VlplatError, match=r"Cannot read the image absent\.png"):
        client.chat("tiny", "Hi", images=["absent.png"])
    with pytest.raises(VlplatError, match="takes a list"):
        client.chat("tiny", "Hi", images="cat.png")
    with pytest.raises(VlplatError, match="cannot name a model"):
        client.launch("acme/model", name="../up")
    with Client(f"127.0.0.1:{free_port()}") as lost, pytest.raises(UnreachableError, match="vlplat serve"):
        lost.list_models()


def test_importing_the_sdk_is_light():
    code = "import sys; from vlplat import Client; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "xoscar", "fastapi", "PIL", "numpy"} & set(modules.split())
