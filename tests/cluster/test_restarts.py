"""Restarting any part of a cluster, in any order."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.cluster import QUICK, Cluster, Stream, send
from tests.support.photos import user
from tests.support.server import VLPLAT, eventually, has_ended
from tests.support.weightless import expected_text


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, **QUICK) as cluster:
        yield cluster


def two_workers(cluster):
    supervisor, workers = cluster.supervisor(), [cluster.worker("one"), cluster.worker("two")]
    cluster.wait_for_workers(2)
    cluster.launch(replicas=2)
    assert len({replica["worker"] for replica in cluster.replicas()}) == 2
    return supervisor, workers


def test_supervisor_is_killed_under_load_and_no_request_fails_and_no_replica_reloads(cluster):
    supervisor, _ = two_workers(cluster)
    (gateway, _), pids, done, answers = cluster.gateway(), cluster.ready(2), threading.Event(), []

    def keep_asking(number):
        while not done.is_set():
            reply = gateway.chat("m", user(f"Hello {number}"), max_tokens=5).json()
            assert reply["choices"][0]["message"]["content"] == expected_text(f"Hello {number}", 5)
            answers.append(number)

    def more_answers():
        before = len(answers)
        eventually(lambda: len(answers) > before + 60 or any(client.done() for client in clients))

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(keep_asking, number) for number in range(6)]
        try:
            more_answers()
            supervisor.kill()
            more_answers()
            assert gateway.http.delete("/v1/models/m").json()["error"]["code"] == "supervisor_unreachable"
            assert [model["id"] for model in gateway.http.get("/v1/models").json()["data"]] == ["m"]
            assert "vlplat_supervisor_up 0" in gateway.http.get("/metrics").text
            cluster.supervisor()
            assert cluster.ready(2) == pids
            more_answers()
        finally:
            done.set()
    assert [client.result() for client in clients] == [None] * 6
    assert (cluster.ready(2), cluster.exits()) == (pids, [])
    assert gateway.http.delete("/v1/models/m").status_code == 200


def test_every_model_returns_after_all_is_killed_and_started_in_another_order(cluster):
    supervisor, workers = two_workers(cluster)
    cluster.launch("other", context=99)
    cluster.launch("gone")
    cluster.site.run("terminate", "gone")
    cluster.site.chat("m", user("Fork."))
    processes = [child for worker in workers for child in psutil.Process(worker.pid).children(recursive=True)]
    send(cluster.ready(2).pop(), signal.SIGSTOP)
    for process in (supervisor, *workers):
        process.kill()
    eventually(lambda: all(map(has_ended, processes)))  # grandchildren and a stopped replica too

    (gateway, _), _, _ = cluster.gateway(), cluster.worker("two"), cluster.worker("one")
    assert gateway.http.get("/ready").status_code == 503
    cluster.supervisor()
    assert gateway.chat("other", user("Hi")).status_code == 200  # it waits for the model
    cluster.ready(2)
    assert len({replica["worker"] for replica in cluster.replicas()}) == 2
    models = {model["id"]: model["context_length"] for model in gateway.http.get("/v1/models").json()["data"]}
    assert models == {"m": 4096, "other": 99}
    assert gateway.http.get("/ready?model=other").status_code == 200


@pytest.mark.slow
def test_paused_worker_comes_back_without_duplicates(cluster):
    _, (paused, _) = two_workers(cluster)
    before = cluster.ready(2)
    paused.send_signal(signal.SIGSTOP)
    assert cluster.site.http.get("/v1/models", timeout=1).status_code == 200
    cluster.wait_for_workers(1)
    everyone = before | cluster.ready(2)
    assert len(everyone) == 3
    paused.send_signal(signal.SIGCONT)
    cluster.wait_for_workers(2)
    eventually(lambda: sum(map(psutil.pid_exists, everyone)) == 2)
    assert cluster.ready(2) == before  # spread again
    assert {ending["cause"] for ending in cluster.exits()} == {"stopped"}


@pytest.mark.slow
def test_sigterm_drains_a_worker_and_a_gateway(cluster):
    two_workers(cluster)
    gateway, process = cluster.gateway()
    stream = Stream(gateway, "Go on.", max_tokens=150)
    worker = psutil.Process(cluster.busy()["pid"]).parent()
    worker.terminate()
    process.terminate()
    assert stream.finish().text == expected_text("Go on.", 150)
    assert process.wait(30) == 0
    assert "lost its replica" not in (gateway.home / "process.log").read_text()
    eventually(lambda: has_ended(worker))
    cluster.ready(2)
    assert len(cluster.site.http.get("/v1/workers").json()) == 1


@pytest.mark.slow
def test_lost_replica_moves_to_a_worker_where_it_fits(cluster):
    cluster.supervisor()
    first, _ = cluster.worker("first"), cluster.worker("small", WEIGHTLESS_BYTES=str(2**50))
    cluster.wait_for_workers(2)
    cluster.launch()
    first.kill()
    assert "does not fit" in eventually(lambda: cluster.site.http.get("/v1/models/m").json()["error"])
    assert "does not fit" in cluster.site.chat("m", user("Hi")).json()["detail"]
    cluster.worker("third")
    cluster.ready(1)
    assert cluster.site.chat("m", user("Hi")).status_code == 200


@pytest.mark.slow
def test_bound_and_advertised_addresses_can_differ(cluster):
    cluster.supervisor()
    cluster.worker("one", "--host", "127.0.0.1", "--advertise", "localhost")
    cluster.wait_for_workers(1)
    cluster.launch()
    assert cluster.site.http.get("/v1/workers").json()[0]["address"].startswith("localhost:")
    assert cluster.site.chat("m", user("Hi")).status_code == 200


def test_wrong_token_and_wrong_url_and_a_second_server_in_one_home_are_refused(cluster):
    cluster.supervisor()
    site, (gateway, _) = cluster.site, cluster.gateway()
    for command in (["worker"], ["gateway", "--port", str(gateway.port + 1)]):
        assert (
            "refused the token" in site.run(*command, "--join", site.url, "--token", "wrong", ok=False).stderr
        )
    assert (
        "no vlplat supervisor"
        in site.run("worker", "--join", gateway.url, "--token", cluster.token, ok=False).stderr
    )
    assert "Another vlplat server is using" in site.run("serve", "--port", gateway.port + 1, ok=False).stderr
    assert (site.home / "cluster-token").stat().st_mode & 0o077 == 0


def test_sighup_to_the_launching_shell_leaves_the_server_and_keep_brings_its_models_back(cluster):
    site = cluster.site
    launch = f"{VLPLAT} launch --model {cluster.plugin} --name m --backend weightless"
    command = f"{launch} > /dev/null; echo done; sleep 60"
    with site:
        shell = subprocess.Popen(
            ["sh", "-c", command], env=site.environment, stdout=subprocess.PIPE, start_new_session=True
        )
        assert shell.stdout.readline() == b"done\n"
        pids = cluster.ready(1)
        os.killpg(shell.pid, signal.SIGHUP)
        os.killpg(shell.pid, signal.SIGKILL)  # under nohup, the shell has ignored that
        shell.communicate()
        site.processes()[0].send_signal(signal.SIGHUP)
        assert site.chat("m", user("Hi")).status_code == 200
        assert cluster.ready(1) == pids

        site.run("shutdown", "--keep")
        server = cluster.supervisor("serve")
        assert site.chat("m", user("Hi")).status_code == 200
        site.run("shutdown")
        assert server.wait(1) == 0
        cluster.supervisor("serve")
        assert site.http.get("/v1/models").json()["data"] == []
