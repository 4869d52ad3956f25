"""One server with a weightless model that misbehaves on request."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import weightless
from tests.support.cluster import QUICK, Cluster, Stream, send
from tests.support.photos import photo, user
from tests.support.server import eventually, has_ended
from tests.support.weightless import expected_text
from vlplat import system


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("server"), **QUICK, VLPLAT_DRAIN_TIMEOUT="6") as cluster:
        cluster.supervisor("serve")
        yield cluster


@pytest.fixture
def cluster(server):
    """`exits` gives this test's alone."""
    response = server.site.http.get("/v1/models/m/events")
    before, exits = len(server.exits()) if response.is_success else 0, server.exits
    server.exits = lambda: exits()[before:]
    yield server
    del server.exits
    weightless.install(server.plugin)
    (server.plugin / "no-room").unlink(missing_ok=True)
    server.site.http.delete("/v1/models/m")


def answer(cluster, *parts, **fields):
    reply = cluster.site.chat("m", user(*parts), **fields).json()
    return reply["choices"][0]["message"]["content"] if "choices" in reply else reply["error"]


def test_request_that_kills_replicas_is_refused_after_three_deaths_and_its_neighbours_finish(cluster):
    cluster.launch()
    neighbours = [Stream(cluster.site, f"Neighbour {number}", max_tokens=60) for number in range(3)]
    response = cluster.site.chat("m", user("Poison."))
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (422, "request_kills_replica")
    assert f"died 3 times while it ran {response.headers['x-request-id']}" in error["message"]
    assert [stream.finish().text for stream in neighbours] == [
        expected_text(f"Neighbour {n}", 60) for n in range(3)
    ]
    assert answer(cluster, "Hi") == expected_text("Hi", 10)
    assert [ending["signal"] for ending in cluster.exits()] == ["SIGABRT"] * 3
    assert "Last words." in cluster.exits()[0]["log"]
    assert "weightless.py" in cluster.exits()[0]["stacks"]


def test_deadlocked_replica_is_replaced_and_a_slow_one_is_not(cluster):
    cluster.launch()
    pids = cluster.ready(1)
    assert answer(cluster, "Slowly.") == expected_text("Slowly.", 10)
    assert cluster.ready(1) == pids
    assert Stream(cluster.site, "Deadlock.").finish().text == expected_text("Deadlock.", 10)
    [ending] = cluster.exits()
    assert ending["cause"] == "hang"
    assert " in wait" in ending["stacks"]


def test_backend_that_cannot_resume_retries_only_where_nothing_was_sent(cluster):
    weightless.install(cluster.plugin, resumes=False)
    cluster.launch()
    stream = Stream(cluster.site, "Streamed.", max_tokens=100)
    with ThreadPoolExecutor(1) as pool:
        whole = pool.submit(answer, cluster, "Whole.", max_tokens=100)
        eventually(lambda: cluster.busy()["stats"]["requests"] == 2)
        time.sleep(0.1)
        send(cluster.busy()["pid"])
    assert whole.result() == expected_text("Whole.", 100)
    assert stream.finish().error["code"] == "replica_lost"
    assert expected_text("Streamed.", 100).startswith(stream.text)
    assert cluster.site.chat("m", user("Hi"), n=1000).status_code == 400  # which is not the server's fault
    eventually(lambda: 'vlplat_server_errors_total{model="m"} 1.0' in cluster.site.http.get("/metrics").text)


def test_crash_loop_ends_in_a_failed_state_that_shows_its_cause(cluster):
    cluster.launch()
    weightless.install(cluster.plugin, crash=True)
    send(cluster.ready(1).pop())
    assert "SIGABRT" in answer(cluster, "Hi")["message"]
    model = cluster.site.http.get("/v1/models/m").json()
    assert (model["status"], len(cluster.exits())) == ("ERROR", 7)
    assert "failed 7 times in a row" in cluster.site.run("list").stderr
    assert "SIGABRT" in cluster.site.run("events", "m").stdout
    weightless.install(cluster.plugin)
    cluster.launch()
    assert answer(cluster, "Hi") == expected_text("Hi", 10)


def test_replica_that_outgrows_its_plan_is_drained_and_replaced(cluster):
    cluster.launch()
    pids = cluster.ready(1)
    eventually(lambda: "vlplat_replica_memory_bytes{" in cluster.site.http.get("/metrics").text)
    stream = Stream(cluster.site, "Leak.", max_tokens=350)
    assert stream.finish().text == expected_text("Leak.", 350)
    [ending] = eventually(cluster.exits)
    assert (ending["cause"], "past its plan" in ending["message"]) == ("memory", True)
    assert f"{stream.id} lost" not in (cluster.site.home / "process.log").read_text()
    assert cluster.ready(1) != pids


def test_scaling_works_live_and_scaling_down_and_terminating_drain_first(cluster):
    cluster.launch()
    assert "has 3 replicas" in cluster.site.run("scale", "m", "3").stderr
    streams = [Stream(cluster.site, f"Story {number}", max_tokens=200) for number in range(3)]
    assert [replica["stats"]["requests"] for replica in cluster.replicas()] == [1, 1, 1]
    assert cluster.site.http.patch("/v1/models/m", json={"replicas": 1}).json()["ready_replicas"] == 1
    answer(cluster, "Fork.")
    streams.append(Stream(cluster.site, "Story 3", max_tokens=200))
    replica = psutil.Process(cluster.ready(1).pop())
    processes = [replica, *replica.children(recursive=True)]
    cluster.site.http.delete("/v1/models/m")
    assert all(map(has_ended, processes))
    assert [stream.finish().text for stream in streams] == [
        expected_text(f"Story {n}", 200) for n in range(4)
    ]
    assert not any(f"{s.id} lost" in (cluster.site.home / "process.log").read_text() for s in streams)


@pytest.mark.slow
def test_answer_that_outlasts_the_drain_ends_in_an_error_when_its_model_is_terminated(cluster):
    cluster.launch()
    stream = Stream(cluster.site, "For ever.", max_tokens=4000)
    cluster.site.http.delete("/v1/models/m")
    assert "terminated" in stream.finish().error["message"]


def test_answer_that_outlasts_the_drain_moves_on_with_no_death_laid_to_it(cluster):
    cluster.launch(replicas=2, max_queue=1)
    streams = [Stream(cluster.site, f"Epic {number}", max_tokens=420) for number in range(2)]
    cluster.site.http.patch("/v1/models/m", json={"replicas": 1})
    assert [stream.finish().text for stream in streams] == [expected_text(f"Epic {n}", 420) for n in range(2)]
    log = (cluster.site.home / "process.log").read_text()
    assert sorted((f"{s.id} moves" in log, f"{s.id} lost" in log) for s in streams) == [
        (False, False),
        (True, False),
    ]


def test_scaling_past_what_fits_fails_and_keeps_what_runs(cluster):
    cluster.launch()
    pids = cluster.ready(1)
    (cluster.plugin / "no-room").touch()
    assert "does not fit" in cluster.site.run("scale", "m", "--replicas", "2", ok=False).stderr
    assert cluster.site.http.get("/v1/models/m/progress").json()["error"] is None
    assert (cluster.ready(1), cluster.site.http.get("/v1/models/m").json()["replicas"]) == (pids, 1)
    cluster.launch()


def test_questions_about_a_picture_go_to_the_replica_that_has_it(cluster):
    cluster.launch(replicas=2)
    for number in range(6):
        answer(cluster, photo("chelsea", (20, 20)), f"Question {number}", max_tokens=1)
    assert sorted(replica["stats"]["taken"] for replica in cluster.replicas()) == [0, 6]


def test_full_queue_gives_429_with_retry_after_at_any_gateway(cluster):
    cluster.launch(max_queue=2)
    other, _ = cluster.gateway()
    streams = [Stream(cluster.site, "Busy.", max_tokens=100) for _ in range(2)]
    for site in (cluster.site, other):
        refusal = site.chat("m", user("Hi"), stream=True)
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
    assert all(stream.finish().error is None for stream in streams)
    assert other.chat("m", user("Hi")).status_code == 200


def test_idle_model_is_unloaded_and_the_next_request_loads_it(cluster):
    cluster.launch(idle_timeout=1)
    [pid] = cluster.ready(1)
    assert answer(cluster, "Long.", max_tokens=150) == expected_text("Long.", 150)
    assert cluster.exits() == []
    eventually(lambda: not psutil.pid_exists(pid))
    assert cluster.site.http.get("/v1/models/m").json()["status"] == "IDLE"
    assert answer(cluster, "Hi") == expected_text("Hi", 10)
    eventually(lambda: cluster.replicas() == [])
    weightless.install(cluster.plugin, weights=2**50)
    assert "does not fit" in answer(cluster, "Hi")["message"]


def test_metrics_count_latency_tokens_memory_and_restarts(cluster):
    def values():
        families = text_string_to_metric_families(cluster.site.http.get("/metrics").text)
        samples = [
            sample for family in families for sample in family.samples if sample.labels.get("model") == "m"
        ]
        return {(s.name, s.labels.get("kind") or s.labels.get("outcome")): s.value for s in samples}

    cluster.launch()
    stream = Stream(cluster.site, "Hi", max_tokens=50)
    assert values()["vlplat_open_requests", None] == 1
    send(cluster.busy()["pid"])
    stream.finish()
    cluster.site.chat("no such model", user("Hi"))
    found = eventually(lambda: ("vlplat_replica_memory_bytes", None) in values() and values())
    counts = {
        "first_token_seconds_count": 1,
        "token_seconds_count": 49,
        "restarts_total": 1,
        "open_requests": 0,
        "wanted_replicas": 1,
        "server_errors_total": 0,
    }
    assert {name: found[f"vlplat_{name}", None] for name in counts} == counts
    assert (found["vlplat_tokens_total", "completion"], found["vlplat_requests_total", "length"]) == (50, 1)
    assert "no such model" not in cluster.site.http.get("/metrics").text
    cluster.site.http.delete("/v1/models/m")
    assert values() == {}


def test_worker_tells_a_replica_its_cores_without_making_it_import_torch(cluster):
    cluster.launch()
    eventually(lambda: cluster.site.replica("m")["stats"].get("cores") == system.usable_cores())
    libraries = psutil.Process(cluster.site.replica("m")["pid"]).memory_maps()
    assert not any("libtorch" in library.path for library in libraries)
