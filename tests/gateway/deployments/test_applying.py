"""`vlplat apply` and `export` against a real server."""

import io
import json
import shutil
import signal
import subprocess

import pytest

from tests.support import commands, hubs
from tests.support.cluster import Cluster, Stream
from tests.support.server import VLPLAT, eventually
from tests.support.twins import KINDS, connected
from tests.support.weightless import expected_text
from vlplat.protocol.errors import VlplatError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("cluster")
    with hubs.hub(root / "nothing") as hub, Cluster(root, HF_ENDPOINT=hub.url) as cluster:
        cluster.supervisor("serve")
        yield cluster


@pytest.fixture
def cluster(server):
    yield server
    apply(server, "--prune")


def write(cluster, **models):
    """Each is a copy of the weightless checkpoint, beside the file, unless it says otherwise."""
    lines = ["version: 1", "models:" if models else "models: {}"]
    for name, options in models.items():
        fields = {"model": "./plugin", "backend": "weightless"} | options
        lines += [f"  {name}:", *(f"    {key}: {value}" for key, value in fields.items())]
    (path := cluster.root / "models.yaml").write_text("\n".join(lines))
    return path


def apply(cluster, *flags, **models):
    return commands.run(cluster.site, "apply", write(cluster, **models), *flags)


def checkpoint(cluster, name, **settings):
    shutil.copytree(cluster.plugin, cluster.root / name, dirs_exist_ok=True)
    (cluster.root / name / "config.json").write_text(json.dumps({"model_type": "weightless"} | settings))
    return f"./{name}"


def state(cluster):
    infos = cluster.site.http.get("/v1/models").json()["data"]
    return {info["id"]: [replica["pid"] for replica in cluster.replicas(info["id"])] for info in infos}


def test_file_launches_scales_updates_and_prunes_and_a_second_apply_changes_nothing(cluster):
    first = {"a": {"aliases": "[x]"}, "b": {}, "c": {}}
    assert "+ a: launch" in apply(cluster, "--dry-run", **first).stdout
    assert state(cluster) == {}
    apply(cluster, **first)
    before = state(cluster)
    again = apply(cluster, "--prune", **first)
    assert (again.stdout, again.stderr, state(cluster)) == ("", "Nothing to change.\n", before)

    second = {"a": {"aliases": "[x]", "max_queue": 9}, "b": {"replicas": 2}}
    assert "unless --prune is given: c." in apply(cluster, "--dry-run", **second).stderr
    stream = Stream(cluster.site, "Hi", "x", max_tokens=300)
    diff = apply(cluster, "--prune", **second).stdout
    assert diff.startswith(
        "~ a: update\n+   max_queue: 9\n~ b: scale\n-   replicas: 1\n+   replicas: 2\n- c: term"
    )
    assert stream.finish().text == expected_text("Hi", 300)
    after = state(cluster)
    assert list(after) == ["a", "b"] and after["a"] != before["a"] and before["b"][0] in after["b"]
    assert apply(cluster, **second).stdout == ""
    assert apply(cluster, a={}).stdout == "~ a: update\n-   max_queue: 9\n-   aliases: [x]\n"
    assert cluster.site.http.get("/v1/models/a").json()["options"] == {"backend": "weightless"}


def test_export_applies_by_every_path_and_wakes_no_idle_model(cluster):
    cluster.launch("猫", idle_timeout=0.5, tp=1)
    eventually(lambda: state(cluster) == {"猫": []}, 60)
    events, site = cluster.site.http.get("/v1/models/猫/events").json(), cluster.site
    text = site.run("export", env=site.environment | {"PYTHONIOENCODING": "ascii"}).stdout
    assert site.run("apply", "-", "--prune", input=text).stderr == "Nothing to change.\n"
    assert (
        site.http.post("/v1/apply", json={"text": site.http.get("/v1/export").text}).json()["changes"] == []
    )
    for kind in KINDS:
        with connected(kind, site.url) as client:
            assert client.export() == text
            assert client.apply(io.BytesIO(text.encode()), prune=True).unchanged == ["猫"]
    assert "is empty" in site.run("apply", "-", "--prune", input="", ok=False).stderr
    relative = site.http.post("/v1/apply", json={"text": write(cluster, m={}).read_text()})
    assert relative.json()["error"]["message"].startswith("Line 4: Only `vlplat apply`")
    assert site.http.get("/v1/models/猫/events").json() == events


def test_what_only_the_server_can_tell_is_found_before_anything_is_applied(cluster):
    apply(cluster, old={})
    before, bare = state(cluster), checkpoint(cluster, "bare")
    (cluster.root / "bare/model.safetensors").unlink()
    for options, words in [
        ({"model": "./absent"}, "Line 7: .*absent"),
        ({"model": "qwen-vll"}, "Line 7: .*Did you mean qwen-vl"),
        ({"model": "acme/absent"}, "Line 7: .*HTTP 404"),
        ({"model": bare}, "Line 7: .*no weights"),
        ({"backend": "nativ"}, "Line 8: There is no backend"),
        ({"revision": "v1"}, "Line 9: --revision is for a model on a hub"),
        ({"model": checkpoint(cluster, "huge", weights=2**50)}, "Line 6: bad does not fit"),
    ]:
        with pytest.raises(VlplatError, match=f"(?s){words}.*Nothing was applied"):
            apply(cluster, "--prune", good={}, bad=options)
        assert state(cluster) == before


def test_models_that_fit_only_apart_are_refused_or_take_turns(cluster):
    free = cluster.site.http.get("/v1/devices").json()[-1]["free_bytes"]
    large = {"model": checkpoint(cluster, "large", weights=int(0.55 * free / 4))}  # in float32
    with pytest.raises(VlplatError, match="Line 6: b does not fit beside the rest"):
        apply(cluster, a=large, b=large)
    apply(cluster, a=large)
    renamed = apply(cluster, "--prune", "--json", b=large)
    assert [own["action"] for own in json.loads(renamed.stdout)["changes"]] == ["terminate", "launch"]
    with pytest.raises(VlplatError, match=r"(?s)Give --stop-first.*Nothing was applied"):
        apply(cluster, b=large | {"max_queue": 9})
    apply(cluster, "--stop-first", b=large | {"max_queue": 9})
    assert list(state(cluster)) == ["b"]


def test_late_failure_says_what_was_applied_and_a_second_apply_does_the_rest(cluster):
    apply(cluster, old={})
    models = {"a": {}, "b": {"model": checkpoint(cluster, "crashing", crash=True)}, "c": {}}
    with pytest.raises(VlplatError) as failure:
        apply(cluster, "--prune", **models)
    assert failure.value.code == "apply_failed" and failure.value.message.startswith("launch b failed: ")
    assert "Applied before that: launch a.\nNot applied: launch c, terminate old.\n" in failure.value.message
    assert list(state(cluster)) == ["old", "a"]
    checkpoint(cluster, "crashing")
    assert "Made 3 changes" in apply(cluster, "--prune", **models).stderr


def test_server_finishes_a_file_whose_command_was_interrupted(cluster):
    command = [VLPLAT, "apply", write(cluster, a={}, b={}, c={})]
    with subprocess.Popen(
        command, env=cluster.site.environment, stderr=subprocess.PIPE, text=True
    ) as process:
        eventually(lambda: cluster.site.http.get("/v1/models/a").is_success, 120)
        process.send_signal(signal.SIGINT)
        other = cluster.site.http.post("/v1/apply", json={"text": "version: 1\nmodels: {}", "prune": True})
        assert "goes on" in process.stderr.read()
    assert other.json()["error"]["code"] == "apply_in_progress"
    eventually(lambda: cluster.site.http.get("/ready?model=c").is_success, 120)
    eventually(
        lambda: cluster.site.http.post("/v1/apply", json={"text": "version: 1\nmodels: {}"}).is_success
    )
