"""A real model in float32, on two workers: whatever happens to its replica, the client's text is the same."""

import signal

import psutil
import pytest

from tests.support.cluster import QUICK, Cluster, Stream, send
from tests.support.dialects import PATHS, OpenStream, body_for
from tests.support.photos import photo, user
from tests.support.server import eventually

CONTENT = user(photo("chelsea", (200, 120)), "Describe.")["content"]
# It must outlast the heartbeat that shows which replica has it.
LONG = {"max_tokens": 2400, "ignore_eos": True, "logprobs": True, "stop": ["a stop that it only begins"]}
WAYS = [
    {"temperature": 0},
    {"temperature": 1, "seed": 5, "repetition_penalty": 1.2, "frequency_penalty": 0.1},
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny):
    with Cluster(tmp_path_factory.mktemp("cluster"), **QUICK | {"VLPLAT_STALL_TIMEOUT": "6"}) as cluster:
        cluster.supervisor()
        cluster.workers = [cluster.worker("one"), cluster.worker("two")]
        cluster.wait_for_workers(2)
        cluster.site.launch(tiny("qwen3_vl"), "m", replicas=2, dtype="float32", devices="cpu")
        cluster.undisturbed = [Stream(cluster.site, CONTENT, **LONG, **way).finish() for way in WAYS]
        yield cluster


def disturb(cluster, harm):
    cluster.ready(2, seconds=120)
    streams = [Stream(cluster.site, CONTENT, **LONG, **way) for way in WAYS]
    victim = cluster.busy()
    harm(victim)
    for stream, expected in zip(streams, cluster.undisturbed, strict=True):
        assert (stream.finish().error, stream.text) == (None, expected.text)
        assert [token["bytes"] for token in stream.logprobs] == [
            token["bytes"] for token in expected.logprobs
        ]
        assert stream.usage["completion_tokens"] == 2400
        assert stream.usage["prompt_tokens"] == expected.usage["prompt_tokens"]
        assert f"{stream.id} lost its replica" in (cluster.site.home / "process.log").read_text()
    return victim, streams


@pytest.mark.parametrize(
    ("number", "cause", "ended_by"),
    [
        (signal.SIGKILL, "crash", "SIGKILL"),
        pytest.param(signal.SIGABRT, "crash", "SIGABRT", marks=pytest.mark.slow),
        (signal.SIGSTOP, "hang", "SIGKILL"),
    ],
    ids=["SIGKILL", "SIGABRT", "SIGSTOP"],
)
def test_stream_survives_its_replica(cluster, number, cause, ended_by):
    before = len(cluster.exits())
    _, streams = disturb(cluster, lambda replica: send(replica["pid"], number))
    [ending] = eventually(lambda: cluster.exits()[before:])
    assert (ending["cause"], ending["signal"], ending["out_of_memory"]) == (cause, ended_by, False)
    assert "Ready: " in ending["log"]
    assert ("native/backend.py" in ending["stacks"]) == (number != signal.SIGKILL)
    assert number != signal.SIGSTOP or all(stream.keep_alives for stream in streams)


@pytest.mark.slow
def test_sampled_streams_of_every_api_survive_their_replica(cluster):
    cluster.ready(2, seconds=120)
    turns, fields = [{"role": "user", "content": CONTENT}], {"model": "m", "ignore_eos": True, **WAYS[1]}
    streams = [OpenStream(cluster.site, api, body_for(api, turns, 2400, **fields)) for api in PATHS]
    for pid in cluster.ready(2):
        send(pid)
    expected = cluster.undisturbed[1]
    for stream in streams:
        answer = stream.finish()
        assert (answer.text, answer.tokens) == (expected.text, 2400)
        assert answer.prompt_tokens == expected.usage["prompt_tokens"]
        log = (cluster.site.home / "process.log").read_text()
        assert f"{stream.response.headers['x-request-id']} lost its replica" in log


def test_stream_survives_its_whole_worker_and_the_replica_moves(cluster):

    victim, _ = disturb(cluster, lambda replica: psutil.Process(replica["pid"]).parent().kill())
    eventually(lambda: victim["worker"] not in {replica["worker"] for replica in cluster.replicas()})
    assert victim["pid"] not in cluster.ready(2, seconds=120)
