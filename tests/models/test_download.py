"""`vlplat pull`, against a hub on loopback."""

import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support.server import VLPLAT, Site
from tests.support.web import hub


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


def test_stalled_download_says_so_and_leaves_no_partial_file(machine):
    machine.environment["VLPLAT_DOWNLOAD_TIMEOUT"] = "5"
    message = machine.run("pull", "acme/stalls", ok=False).stderr
    assert "stalled" in message
    assert "HF_ENDPOINT" in message
    assert list(machine.home.rglob("config.json"))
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
