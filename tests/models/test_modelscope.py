"""`modelscope:` REFs, against a stand-in on loopback."""

import asyncio
import shutil
from pathlib import Path

import pytest
from vlplat.models.download import needs_download, obtain, obtain_config

from tests.support.server import Site
from tests.support.web import modelscope
from vlplat.protocol.errors import VlplatError


@pytest.fixture
def upstream(tiny, tmp_path):
    return shutil.copytree(tiny("llava"), tmp_path / "upstream")


@pytest.fixture(autouse=True)
def stand_in(upstream, tmp_path, monkeypatch):
    with modelscope(upstream) as server:
        monkeypatch.setenv("MODELSCOPE_DOMAIN", server.url)
        monkeypatch.setenv("VLPLAT_HOME", str(tmp_path / "home"))
        for name in ("MODELSCOPE_API_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        yield server


def pull(name):
    return asyncio.run(obtain(f"modelscope:{name}", lambda *_: None)).folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_pull_fills_a_folder_under_the_home_and_then_needs_no_network(stand_in, upstream, tmp_path):
    with Site(tmp_path / "home", MODELSCOPE_DOMAIN=stand_in.url) as site:
        result = site.run("pull", "modelscope:acme/tiny")
    folder = Path(result.stdout.strip())
    assert folder == tmp_path / "home/models/modelscope/acme/tiny"
    assert contents(folder) == contents(upstream)
    assert result.stderr.count("tiny: downloading") >= 2
    stand_in.paths.clear()
    assert pull("acme/tiny") == folder
    assert stand_in.paths == []

    (folder / "chat_template.jinja").write_text("cut")
    assert contents(pull("acme/tiny")) == contents(upstream)
    assert len(stand_in.paths) == 2  # the listing and that file


def test_config_comes_without_weights_and_is_not_kept_past_a_new_version(stand_in, upstream):
    (upstream / "withdrawn.py").touch()
    assert (asyncio.run(obtain_config("modelscope:acme/tiny")) / "withdrawn.py").is_file()
    assert not [path for path in stand_in.paths if "safetensors" in path]
    assert asyncio.run(needs_download("modelscope:acme/tiny"))

    (upstream / "withdrawn.py").unlink()
    (upstream / "config.json").write_text((upstream / "config.json").read_text().replace(" ", "\t", 1))
    assert contents(pull("acme/tiny")) == contents(upstream)


def test_stalled_download_says_so_and_resumes_within_the_file(stand_in, upstream, monkeypatch):
    monkeypatch.setenv("VLPLAT_DOWNLOAD_TIMEOUT", "5")
    with pytest.raises(VlplatError, match=r"stalled: .*MODELSCOPE_DOMAIN"):
        pull("acme/stalls")
    monkeypatch.delenv("VLPLAT_DOWNLOAD_TIMEOUT")
    assert contents(pull("acme/stalls")) == contents(upstream)
    assert stand_in.exchanges[-1].first_byte == (upstream / "model.safetensors").stat().st_size // 2


def test_private_model_needs_the_token(upstream, monkeypatch):
    with pytest.raises(VlplatError, match=r"no permission.*MODELSCOPE_API_TOKEN"):
        pull("acme/private")
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "sesame")
    assert contents(pull("acme/private")) == contents(upstream)


def test_unknown_model_says_what_to_try():
    with pytest.raises(VlplatError, match=r"modelscope:acme/absent \(HTTP 404\). Check the name"):
        pull("acme/absent")


def test_listed_name_cannot_leave_the_folder(tmp_path):
    with pytest.raises(VlplatError, match="not a name inside its folder"):
        pull("acme/escapes")
    assert not list(tmp_path.rglob("escaped.json"))


def test_offline_mode_is_named(stand_in, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(VlplatError, match="HF_HUB_OFFLINE is set"):
        pull("acme/tiny")
    assert stand_in.paths == []
