"""Real processes: launching, failing, crashing and ending."""

import json
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.support import weightless
from tests.support.cluster import Stream
from tests.support.forms import check_forms
from tests.support.hubs import hub
from tests.support.local import Oracle, says
from tests.support.photos import photo, user
from tests.support.server import Site, eventually, has_ended

CAT = photo("chelsea", (200, 120))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "gemma4", "vipllava"])
def test_forms_pass_for_the_families_with_no_reference_checkpoint(site, tiny, kind):
    site.launch(tiny(kind), kind)
    try:
        check_forms(site, kind)
    finally:
        site.http.delete(f"/v1/models/{kind}")


@pytest.mark.parametrize(
    ("kind", "family"),
    [pytest.param("internvl", "internvl", marks=pytest.mark.slow), ("vipllava", "generic")],
)
def test_family_answers_through_the_server_and_terminate_frees_its_processes(site, tiny, kind, family):
    """Qwen-VL and LLaVA do so in test_reference.py, and SmolVLM in test_launch.py."""
    site.launch(tiny(kind), "again", dtype="float32")
    assert site.http.get("/v1/models/again").json()["family"] == family
    reply = site.chat("again", user(CAT, "Describe."), max_tokens=8, logprobs=True).json()
    logprobs = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
    assert logprobs == pytest.approx(
        Oracle(tiny(kind)).generate([says(CAT, "Describe.")], 8).logprobs, abs=2e-3
    )

    replica = psutil.Process(site.replica("again")["pid"])
    processes = [replica, *replica.children()]
    assert site.http.delete("/v1/models/again").status_code == 200
    assert has_ended(replica)
    eventually(lambda: all(map(has_ended, processes)))
    assert site.chat("again", user("Hi")).status_code == 404


def test_failed_launch_shows_its_cause_and_frees_its_name(site, tiny, tmp_path):
    folder = shutil.copytree(tiny("llava"), tmp_path / "broken")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["num_hidden_layers"] = 4
    (folder / "config.json").write_text(json.dumps(config))
    before = len(site.processes()[0].children())

    assert "layers.3.input_layernorm.weight" in site.run("launch", "--model", folder, ok=False).stderr
    assert "layers.3.input_layernorm.weight" in site.run("logs", "broken").stdout
    assert "broken" not in site.run("list").stdout
    assert len(site.processes()[0].children()) == before
    retry = site.http.post(
        "/v1/models", json={"model_name": str(tmp_path / "nowhere"), "model_uid": "broken"}
    )
    assert "There is no folder" in retry.json()["detail"]


def test_launch_can_be_terminated_while_it_loads(site, tiny):
    before = len(site.processes()[0].children())
    site.http.post(
        "/v1/models?wait_ready=false", json={"model_name": str(tiny("llava")), "model_uid": "brief"}
    )
    eventually(lambda: site.http.get("/v1/models/brief/progress").json()["stage"] == "loading")
    early = site.chat("brief", user("Hi"))
    assert (early.status_code, "Retry-After" in early.headers) == (503, True)
    site.http.delete("/v1/models/brief")
    assert len(site.processes()[0].children()) == before


def test_stream_waits_for_the_replacement_of_its_only_replica(site):
    fields = {"model": "tiny", "max_tokens": 500, "ignore_eos": True}
    expected, pid = Stream(site, "Hi", **fields).finish().text, site.replica("tiny")["pid"]
    stream = Stream(site, "Hi", **fields)
    psutil.Process(pid).send_signal(signal.SIGABRT)
    assert (stream.finish().text, stream.error) == (expected, None)
    assert site.replica("tiny")["pid"] != pid
    log = site.http.get("/v1/models/tiny/logs?lines=1000").text
    assert "killed by SIGABRT" in log
    assert "most recent call first" in log


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")
def test_only_a_replica_loads_torch(site):
    def loads_torch(pid):
        return "libtorch" in Path(f"/proc/{pid}/maps").read_text()

    replica = site.replica("tiny")["pid"]
    assert loads_torch(replica)
    assert not any(loads_torch(p.pid) for p in [site.processes()[0], *psutil.Process(replica).children()])


def test_launch_from_a_hub_and_no_process_outlives_a_killed_server(tiny, tmp_path):
    plugin = {"PYTHONPATH": str(weightless.install(tmp_path / "plugin"))}
    with (
        hub(tiny("llava")) as fake,
        Site(tmp_path, HF_ENDPOINT=fake.url, **plugin) as site,
        site.serving() as server,
    ):
        stalled = {"model_name": "acme/stalls", "backend": "weightless"}
        site.http.post("/v1/models?wait_ready=false", json=stalled)
        eventually(lambda: site.http.get("/v1/models/stalls/progress").json()["downloaded_bytes"], 90)
        site.run("terminate", "stalls")
        assert len(site.processes()) == 1

        site.http.post("/v1/models?wait_ready=false", json=stalled)
        assert "tiny is ready" in site.run("launch", "--model", "acme/tiny").stdout
        processes = site.processes()
        assert len(processes) >= 4  # the server, a download, a replica and its image decoder
        server.kill()
        eventually(lambda: all(map(has_ended, processes)))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_a_foreground_server_cleanly(tmp_path, stop):
    with Site(tmp_path) as site, site.serving() as server:
        assert "Cannot listen" in site.run("serve", ok=False).stderr
        server.send_signal(stop)
        assert server.wait(30) == 0
    assert "Traceback" not in (tmp_path / "serve.log").read_text()
