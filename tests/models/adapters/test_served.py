"""Adapters through the CLI and a real server, from folders and from a hub."""

import shutil

import psutil
import pytest

from tests.support.adapters import question, train
from tests.support.hubs import files_of, hub
from tests.support.original import change_json
from tests.support.photos import photo, user
from tests.support.server import Site, eventually
from vlplat.models.parts import BORROWED_FILES


def assert_serves(site, oracle):
    message = user(photo("chelsea", (112, 84)), "Describe this picture.")
    reply = site.chat("m", message, max_tokens=4, temperature=0, logprobs=True).json()
    logprobs = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
    assert logprobs == pytest.approx(oracle.generate([question()], 4).logprobs, abs=0.01)


def test_lora_is_launched_by_a_relative_path(tiny, tmp_path):
    oracle = train(tiny("qwen3_vl"), folder := tmp_path / "saves/lora", target_modules="all-linear")
    before = files_of(folder)
    with Site(tmp_path / "home") as site:
        flags = "--lora", "saves/lora", "--name", "m", "--dtype=float32"
        site.run("launch", "--model", tiny("qwen3_vl"), *flags, cwd=tmp_path)
        assert_serves(site, oracle)
    assert files_of(folder) == before


@pytest.mark.slow
def test_adapter_on_a_hub_finds_its_base_and_keeps_its_commit_over_a_restart(tiny, tmp_path):
    oracle = train(tiny("llava"), folder := tmp_path / "lora", target_modules=["q_proj"])
    stated = {"base_model_name_or_path": "acme/tiny", "revision": "base"}
    change_json(folder / "adapter_config.json", lambda config: config.update(stated))
    with hub(folder) as fake, Site(tmp_path / "home", HF_ENDPOINT=fake.url) as site:
        fake.publish(files_of(tiny("llava")), "base")
        assert "base model is acme/tiny" in site.run("plan", "--model", "acme/lora").stdout
        assert fake.fetches == []
        site.run("launch", "--model", "acme/lora", "--name", "m", "--dtype=float32")
        assert_serves(site, oracle)
        server, *_ = processes = site.processes()
        server.kill()
        psutil.wait_procs(processes, 20)

        fake.publish(files_of(tiny("qwen2_vl")), "base")
        fake.paths.clear()
        with site.serving():
            eventually(lambda: site.http.get("/v1/models/m").json().get("status") == "READY", 120)
            assert_serves(site, oracle)
        assert fake.paths == []


@pytest.mark.slow
def test_hub_gives_only_the_processor_that_a_fine_tune_lacks(tiny, tmp_path):
    folder = shutil.copytree(
        tiny("llava"), tmp_path / "tuned", ignore=shutil.ignore_patterns(*BORROWED_FILES)
    )
    change_json(folder / "config.json", lambda config: config.update(_name_or_path="acme/tiny"))
    with hub(folder) as fake, Site(tmp_path / "home", HF_ENDPOINT=fake.url) as site:
        fake.publish(files_of(tiny("llava")))
        site.run("pull", "acme/lora", "--revision", fake.first_commit)
        assert fake.fetches == [("model.safetensors", 0)]
        fake.paths.clear()
        site.run("pull", "acme/lora", "--revision", fake.first_commit)
        assert fake.paths == []
