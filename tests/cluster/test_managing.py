"""What launching, scaling, terminating and planning say, on a real server."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, send
from tests.support.photos import user
from tests.support.server import eventually


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("managing")) as cluster:
        cluster.supervisor("serve")
        yield cluster


@pytest.fixture
def cluster(server):
    yield server
    server.site.http.delete("/v1/models/m")


def launch(cluster, folder=None, **options):
    body = {"model_name": str(folder or cluster.plugin), "model_uid": "m", "backend": "weightless"}
    return cluster.site.http.post("/v1/models", json=body | options)


def scale(cluster, replicas):
    return cluster.site.http.patch("/v1/models/m", json={"replicas": replicas})


def refusal_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


def test_edited_checkpoint_is_not_called_ready_nor_mixed_with_the_old(cluster, tmp_path):
    folder = shutil.copytree(cluster.plugin, tmp_path / "model")
    launch(cluster, folder)
    (folder / "README.md").write_text("Notes.")
    assert launch(cluster, folder).is_success
    (folder / "model.safetensors").write_text("Trained further.")
    (folder / "chat_template.jinja").touch()
    for reply in (launch(cluster, folder), scale(cluster, 2)):
        assert refusal_of(reply) == (409, "checkpoint_changed")
        assert "loaded: chat_template.jinja, model.safetensors. " in reply.json()["detail"]
    cluster.site.http.delete("/v1/models/m")
    assert launch(cluster, folder).is_success


def test_replicas_on_one_device_are_all_reserved_and_a_dead_threads_error_is_the_event(cluster):
    def check_reserved():
        planned = sum(replica["plan"]["devices"][-1]["used_bytes"] for replica in cluster.replicas())
        assert cluster.site.http.get("/v1/devices").json()[-1]["models"] == {"m": planned}

    launch(cluster, replicas=2)
    check_reserved()
    scale(cluster, 1)
    check_reserved()
    with ThreadPoolExecutor() as pool:
        pool.submit(cluster.site.chat, "m", user("Lose a thread."))
        [ending] = eventually(lambda: [own for own in cluster.exits() if own["cause"] == "crash"][:1])
        cluster.site.http.delete("/v1/models/m")
    assert ending["message"] == "The model's process failed: KeyError: 'the cause'"


def hold_a_loading_replica(cluster):
    def loading():
        found = cluster.replicas()
        return isinstance(found, list) and [r["pid"] for r in found if r["pid"] and r["status"] == "LOADING"]

    send(eventually(loading)[0], signal.SIGSTOP)


def test_launch_or_scaling_that_is_cut_short_says_by_what(cluster):
    with ThreadPoolExecutor() as pool:
        launching = pool.submit(launch, cluster)
        hold_a_loading_replica(cluster)
        cluster.site.http.delete("/v1/models/m")
        assert refusal_of(launching.result()) == (409, "model_terminated")
        assert "m was terminated before it was ready" in cluster.site.http.get("/v1/models/m/progress").text

        launch(cluster)
        scaling = pool.submit(scale, cluster, 2)
        hold_a_loading_replica(cluster)
        assert scale(cluster, 1).is_success
        assert refusal_of(scaling.result()) == (409, "scale_superseded")

        scaling = pool.submit(scale, cluster, 2)
        hold_a_loading_replica(cluster)
        cluster.site.http.delete("/v1/models/m")
        assert refusal_of(scaling.result()) == (409, "model_terminated")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"revision": "v2"}, "--revision is for a model on a hub"),
        ({"pins": ["timm"]}, "--pin and --remote-python are for"),
        ({"remote_python": "3.10"}, "--pin and --remote-python are for"),
        ({"engine_args": ["-x"]}, "--allow-remote-code"),
        ({"engine_python": "/bin/python"}, "--allow-remote-code"),
        ({"model_uid": "a/b"}, "cannot name a model"),
    ],
)
def test_plan_and_launch_both_refuse_what_could_not_take_effect(cluster, options, words):
    body = {"model_name": str(cluster.plugin), "backend": "weightless"} | options
    assert words in cluster.site.http.post("/v1/plan", json=body).json()["detail"]
    assert words in launch(cluster, **options).json()["detail"]


def test_plan_and_launch_both_refuse_a_folder_with_no_preprocessor_config(cluster, tmp_path):
    folder = shutil.copytree(cluster.plugin, tmp_path / "model")
    (folder / "preprocessor_config.json").unlink()
    planned = cluster.site.http.post("/v1/plan", json={"model_name": str(folder), "backend": "weightless"})
    assert "lacks preprocessor_config.json" in planned.json()["detail"]
    assert planned.json()["detail"] == launch(cluster, folder).json()["detail"]


def test_plan_counts_replicas_and_its_remedy_fits(cluster):
    body = {"model_name": str(cluster.plugin), "backend": "weightless", "assume": "cpu=8GiB", "replicas": 50}
    refused = cluster.site.http.post("/v1/plan", json=body).json()
    count = 8 * 2**30 // refused["devices"][0]["used_bytes"]
    assert (refused["fits"], refused["short_bytes"], refused["fitting_replicas"]) == (False, 0, count)
    assert [remedy["options"] for remedy in refused["remedies"]] == [{"replicas": count}]
    assert cluster.site.http.post("/v1/plan", json=body | {"replicas": count}).json()["fits"]
    flags = "--backend", "weightless", "--assume", "cpu=8GiB", "--replicas", "50"
    assert refused["refusal"] in cluster.site.run("plan", "-m", cluster.plugin, *flags, ok=False).stdout


def test_only_an_admin_reads_a_models_options(cluster):
    launch(cluster, context=99)
    http, seen = cluster.site.http, []
    admin = {
        "Authorization": f"Bearer {http.post('/v1/keys', json={'name': 'a', 'role': 'admin'}).json()['key']}"
    }
    chat = {
        "Authorization": f"Bearer {http.post('/v1/keys', json={'name': 'c'}, headers=admin).json()['key']}"
    }
    for headers in (admin, chat):
        seen += [
            http.get("/v1/models/m", headers=headers).json(),
            *http.get("/v1/models", headers=headers).json()["data"],
        ]
    for name in "ca":
        http.delete(f"/v1/keys/{name}?allow_keyless=true", headers=admin)
    assert [info["options"] for info in seen] == [{"backend": "weightless", "context": 99}] * 2 + [{}] * 2


@pytest.mark.slow
def test_idle_model_is_scaled_after_a_restart(tmp_path):
    with Cluster(tmp_path) as cluster:
        server = cluster.supervisor("serve")
        launch(cluster, idle_timeout=2)
        eventually(lambda: cluster.site.http.get("/v1/models/m").json()["status"] == "IDLE")
        eventually(lambda: 'vlplat_wanted_replicas{model="m"} 0.0' in cluster.site.http.get("/metrics").text)
        server.terminate()
        server.wait(30)
        cluster.supervisor("serve")
        assert cluster.site.http.get("/v1/models/m").json()["was_ready"]
        assert scale(cluster, 2).json()["ready_replicas"] == 2


@pytest.mark.slow
def test_plan_adds_up_the_workers_and_passes_over_one_with_no_room(tmp_path):
    def count():
        body = {"model_name": str(cluster.plugin), "backend": "weightless", "replicas": 10_000}
        return cluster.site.http.post("/v1/plan", json=body).json()["fitting_replicas"]

    with Cluster(tmp_path) as cluster:
        cluster.supervisor()
        cluster.worker("one")
        cluster.wait_for_workers(1)
        alone = count()
        cluster.worker("two")
        cluster.worker("small", WEIGHTLESS_BYTES=str(2**50))
        cluster.wait_for_workers(3)
        assert count() == pytest.approx(2 * alone, rel=0.25)
