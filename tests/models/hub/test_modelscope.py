"""`modelscope:` REFs, through ModelScope's own client and a stand-in on loopback."""

from pathlib import Path

import pytest

from tests.support.hubs import files_of, modelscope
from tests.support.server import Site

pytest.importorskip("modelscope_hub")


@pytest.fixture
def files(tiny):
    return files_of(tiny("llava"))


@pytest.fixture
def fake(tiny):
    with modelscope(tiny("llava")) as server:
        yield server


@pytest.fixture
def machine(tmp_path, fake):
    own = {"MODELSCOPE_ENDPOINT": fake.url, "MODELSCOPE_HOME": str(tmp_path / "modelscope")}
    with Site(tmp_path, **own) as site:
        yield site


def pull(machine, name="acme/tiny", *flags):
    folder = Path(machine.run("pull", f"modelscope:{name}", *flags).stdout.strip())
    return {name: data for name, data in files_of(folder).items() if not name.startswith(".")}


def refusal(machine, name="acme/tiny"):
    return machine.run("pull", f"modelscope:{name}", ok=False).stderr


def test_pull_fills_a_folder_under_the_home_and_then_needs_no_network(machine, fake, files):
    machine.environment["MODELSCOPE_DOMAIN"] = machine.environment.pop("MODELSCOPE_ENDPOINT")
    assert pull(machine) == files
    fake.paths.clear()
    assert pull(machine) == files
    assert fake.paths == []
    (machine.home / "models/modelscope/acme/tiny/chat_template.jinja").write_text("cut")
    assert pull(machine) == files
    assert len(fake.fetches) == 1


def test_hub_that_is_busy_stalls_and_cuts_a_file_short_still_gives_it_whole(machine, fake, files):
    files["model.safetensors"] += bytes(2**22)  # the client keeps whole mebibytes
    fake.publish(files)
    faults = [
        lambda exchange, _: exchange.reply(429, Retry_After="1"),
        lambda exchange, data: exchange.send_file(data, until=len(data) // 3) or exchange.stall(),
        lambda exchange, data: exchange.send_file(data, until=2 * len(data) // 3),
        lambda exchange, data: exchange.send_file(data),
    ]
    fake.on_weights = lambda *given: faults.pop(0)(*given)
    machine.environment["VLPLAT_DOWNLOAD_TIMEOUT"] = "1"
    assert pull(machine) == files
    assert faults == [] and fake.fetches[-1][1] > 0


def test_another_revision_does_not_replace_weights_that_may_be_in_use(machine, fake, files):
    assert pull(machine) == files
    fake.publish(tuned := files | {"note.txt": b"tuned"}, "tuned")
    assert pull(machine, "acme/tiny", "--revision", "tuned") == tuned
    assert pull(machine) == files


def test_private_model_needs_the_token(machine, files):
    assert "MODELSCOPE_API_TOKEN" in refusal(machine, "acme/private")
    machine.environment["MODELSCOPE_API_TOKEN"] = "sesame"
    assert pull(machine, "acme/private") == files


def test_unknown_model_says_what_to_try(machine):
    assert "modelscope:acme/absent (HTTP 404). Check the name" in refusal(machine, "acme/absent")


def test_listed_name_cannot_leave_the_folder(machine, fake, files):
    fake.publish(files | {"../escaped.json": b"{}"})
    assert "not a name inside its folder" in refusal(machine)
    assert not list(machine.home.rglob("escaped.json"))


def test_offline_mode_is_named(machine, fake):
    machine.environment["HF_HUB_OFFLINE"] = "1"
    assert "HF_HUB_OFFLINE is set" in refusal(machine)
    assert fake.paths == []
