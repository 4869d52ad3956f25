"""Faults of the links between real processes. `benchmarks/link_faults.py` has every link with every fault."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import weightless
from tests.support.cluster import Stream
from tests.support.links import PATIENCE, Clients, ProxiedCluster, run_case
from tests.support.photos import user
from tests.support.proxy import OUT
from tests.support.server import eventually
from tests.support.weightless import expected_text

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with ProxiedCluster(tmp_path_factory.mktemp("two")) as cluster:
        cluster.assemble().launch(replicas=2)
        yield cluster


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with ProxiedCluster(tmp_path_factory.mktemp("one")) as cluster:
        yield cluster.assemble(workers=1, port_count=4)


@pytest.fixture
def one(shared):
    yield shared
    weightless.install(shared.plugin)
    for model in shared.site.http.get("/v1/models").json()["data"]:
        shared.site.http.delete(f"/v1/models/{model['id']}")


def launch(cluster, name="m", **options):
    cluster.launch(name, **options)
    eventually(lambda: cluster.far.chat(name, user("Hi"), max_tokens=1).is_success)


def listening(cluster, name):
    sockets = (own for pid in cluster.ready(3, name) for own in psutil.Process(pid).net_connections("tcp"))
    return {f"{cluster.workers[0].advertised}:{own.laddr.port}" for own in sockets if own.status == "LISTEN"}


def reset_as_it_goes(worker, stream, times):
    for _ in range(times):
        worker.inbound.cut()
        worker.inbound.heal()
        least = len(stream.text) + 20
        eventually(lambda least=least: stream.error or len(stream.text) > least, PATIENCE)


@pytest.mark.parametrize(
    ("link", "fault", "order"),
    [
        ("gateway-replica", "freeze-back", "none"),
        ("whole-worker", "forget", "terminate"),
    ],
)
def test_no_request_is_lost_and_the_replicas_are_those_asked_for(two, link, fault, order):
    run_case(two, link, fault, order, seconds=1)


def test_flapping_link_to_every_replica_is_not_blamed_on_the_request(one):
    launch(one, replicas=3)
    before, stream = sum(one.taken().values()), Stream(one.far, "Long", max_tokens=300)
    reset_as_it_goes(*one.workers, stream, 5)
    assert (stream.finish().error, stream.text) == (None, expected_text("Long", 300))
    assert sum(one.taken().values()) - before > 3


def test_stream_that_cannot_move_outlasts_resets_and_lost_answers(one):
    weightless.install(one.plugin, resumes=False)
    launch(one)
    [worker], stream = one.workers, Stream(one.far, "Long", max_tokens=400)
    reset_as_it_goes(worker, stream, 2)
    worker.inbound.forget()
    assert (stream.finish().error, stream.text) == (None, expected_text("Long", 400))


def test_stream_on_the_old_replica_of_an_update_outlasts_a_cut_in_which_it_ends(one, tmp_path):
    launch(one)
    (gate := tmp_path / "gate").touch()
    new = weightless.install(tmp_path / "new", salt="B", wait_while=str(gate))
    one.site.http.post("/v1/models/m/update?wait_ready=false", json={"model": str(new)}).raise_for_status()
    eventually(lambda: one.site.http.get("/v1/models/m/update").json()["stage"] == "warming up", PATIENCE)
    stream = Stream(one.far, "Long", max_tokens=300)
    gate.unlink()
    eventually(lambda: one.site.http.get("/v1/models/m").json()["source"] == str(new), PATIENCE)
    with one.fault("gateway-replica", "cut-both", *one.workers):
        time.sleep(10)  # the answer takes six seconds
    assert (stream.finish().error, stream.text) == (None, expected_text("Long", 300))


def test_replica_of_a_worker_that_the_supervisor_has_lost_answers_while_there_is_no_other(one):
    launch(one)
    pids = one.ready(1)
    with Clients([one.far, one.site]) as clients, one.fault("worker-supervisor", "refuse", *one.workers):
        one.wait_for_workers(0)
        clients.wait_for_answers()
    assert one.ready(1) == pids


def test_scaling_outlasts_a_forgotten_connection_to_the_worker(one):
    launch(one)
    with one.fault("supervisor-worker", "forget", *one.workers):
        assert one.site.http.patch("/v1/models/m", json={"replicas": 2}).json()["ready_replicas"] == 2


def test_upload_that_outlasts_the_timeouts_on_a_slow_link_is_sent_once(one):
    launch(one)
    [worker], before = one.workers, sum(one.taken().values())
    worker.inbound.slow(OUT, bytes_a_second=1_000_000)
    try:
        with ThreadPoolExecutor(20) as pool:
            long = [user("x" * 1_000_000), user("Hi")]
            replies = list(pool.map(lambda _: one.far.chat("m", *long).json(), range(20)))
    finally:
        one.heal()
    assert [reply.get("error") for reply in replies] == [None] * 20
    assert sum(one.taken().values()) - before == 20


def test_old_address_never_leads_to_the_model_that_has_its_port_now(one):
    launch(one, replicas=3)  # with the worker, they fill the range
    addresses = listening(one, "m")
    with ThreadPoolExecutor(1) as pool, one.fault("gateway-supervisor", "freeze-both", *one.workers):
        one.site.http.delete("/v1/models/m")
        one.launch("other", replicas=3)
        assert listening(one, "other") == addresses
        asking = pool.submit(one.far.chat, "m", user("Hi"))
        log = one.far.home / "process.log"
        eventually(lambda: any(f"nothing listens at {own}" in log.read_text() for own in addresses), PATIENCE)
        one.heal()
        assert asking.result().json()["error"]["message"] == "m was terminated before it had answered."
    assert [replica["stats"]["taken"] for replica in one.replicas("other")] == [0, 0, 0]
