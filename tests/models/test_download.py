"""`vlplat pull`, against a hub on loopback."""

import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from filelock import FileLock
from huggingface_hub import try_to_load_from_cache

from tests.support.server import VLPLAT, Site, eventually
from tests.support.web import hub

PARTIAL_WEIGHTS = "?" * 64 + ".vlplat.incomplete"  # named by a SHA-256, unlike the small files


@pytest.fixture
def fake_hub(tiny):
    with hub(tiny("llava")) as server:
        yield server


@pytest.fixture
def machine(tmp_path, fake_hub):
    with Site(tmp_path, HF_ENDPOINT=fake_hub.url) as site:
        yield site


def test_download_shows_progress_and_a_complete_cache_needs_no_network(machine, fake_hub, tiny):
    result = machine.run("pull", "acme/tiny")
    folder = Path(result.stdout.strip())
    assert {path.name for path in folder.iterdir()} == {path.name for path in tiny("llava").iterdir()}
    assert result.stderr.count("tiny: downloading") >= 2
    fake_hub.paths.clear()
    assert machine.run("pull", "--model", "acme/tiny").stdout == result.stdout
    assert fake_hub.paths == []


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "chat_template.jinja"])
def test_incomplete_cache_is_completed(machine, name):
    file = Path(machine.run("pull", "acme/tiny").stdout.strip()) / name
    file.unlink()
    machine.run("pull", "acme/tiny")
    assert file.is_file()


@pytest.mark.parametrize(
    ("ref", "words"),
    [("acme/gated", ["is gated", "HF_TOKEN"]), ("acme/absent", ["HTTP 404", "Check the name"])],
)
def test_refused_download_says_what_to_try(machine, ref, words):
    message = machine.run("pull", ref, ok=False).stderr
    assert all(word in message for word in [ref, *words])


def test_stalled_download_says_so_and_keeps_what_arrived(machine):
    machine.environment["VLPLAT_DOWNLOAD_TIMEOUT"] = "5"
    message = machine.run("pull", "acme/stalls", ok=False).stderr
    assert "stalled" in message
    assert "HF_ENDPOINT" in message
    assert list(machine.home.rglob("config.json"))
    [partial] = machine.home.rglob("*.incomplete")
    assert partial.stat().st_size


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_download_resumes_within_a_file_into_the_hubs_layout(machine, fake_hub, tiny, stop):
    weights = (tiny("llava") / "model.safetensors").read_bytes()
    half = len(weights) // 2
    machine.environment["HF_TOKEN"] = "sesame"
    with subprocess.Popen([VLPLAT, "pull", "acme/stalls"], env=machine.environment) as pull:
        eventually(lambda: any(path.stat().st_size == half for path in machine.home.rglob(PARTIAL_WEIGHTS)))
        [downloader] = psutil.Process(pull.pid).children()
        (pull if stop == signal.SIGINT else downloader).send_signal(stop)
    assert pull.returncode != 0
    assert not downloader.is_running()

    fake_hub.exchanges.clear()
    file = Path(machine.run("pull", "acme/stalls").stdout.strip()) / "model.safetensors"
    assert file.read_bytes() == weights
    fetches = [seen for seen in fake_hub.exchanges if seen.command == "GET" and "/resolve/" in seen.path]
    assert [(seen.first_byte, seen.headers["Authorization"]) for seen in fetches] == [(half, "Bearer sesame")]
    assert file.resolve().parent.name == "blobs"
    assert try_to_load_from_cache("acme/stalls", file.name, machine.home / "hf/hub") == str(file)
    assert not list(machine.home.rglob("*.incomplete"))


def test_second_download_of_a_model_waits_for_the_first_and_is_not_stalled(machine):
    machine.environment["VLPLAT_DOWNLOAD_TIMEOUT"] = "5"
    with FileLock(machine.home / "hf/hub/.locks/vlplat--acme--tiny.lock"):
        pull = subprocess.Popen(
            [VLPLAT, "pull", "acme/tiny"], env=machine.environment, stderr=subprocess.PIPE
        )
        assert b"waiting for another download" in pull.stderr.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            pull.wait(6)
    pull.communicate(timeout=60)
    assert pull.returncode == 0


def test_offline_mode_is_named(machine):
    machine.environment["HF_HUB_OFFLINE"] = "1"
    assert "HF_HUB_OFFLINE is set" in machine.run("pull", "acme/tiny", ok=False).stderr


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_folder_that_lacks_a_file_names_it(machine, tiny, tmp_path, name):
    folder = shutil.copytree(tiny("llava"), tmp_path / "copy")
    (folder / name).unlink()
    assert name in machine.run("pull", folder, ok=False).stderr
