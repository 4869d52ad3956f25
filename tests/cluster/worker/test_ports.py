"""`vlplat worker --ports`, with real processes."""

import socket

import psutil
import pytest

from tests.support.cluster import Cluster
from tests.support.photos import user
from tests.support.server import free_port, free_range
from tests.support.weightless import expected_text
from vlplat.cluster.rpc.ports import PortRange
from vlplat.protocol.errors import VlplatError

HOST = "127.0.0.2"  # so that what is for other machines can be told from what is for this one


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


def flag(ports):
    return f"{ports[0]}-{ports[-1]}"


def listening(process):
    tree = [own := psutil.Process(process.pid), *own.children(recursive=True)]
    sockets = [found for member in tree for found in member.net_connections("inet") if not found.raddr]
    return {tuple(found.laddr) for found in sockets}


@pytest.mark.parametrize(
    "text", ["", "9100", "9100-9100", "9101-9100", "0-5", "1-65536", "9100:9131", "a-b", "-1-5", "1-2-3"]
)
def test_bad_range_is_refused_with_an_example_that_works(text):
    with pytest.raises(VlplatError, match="no range of two or more ports") as refusal:
        PortRange.parse(text)
    example = refusal.value.message.split()[-1].rstrip(".")
    assert sorted(PortRange.parse(f" {example} ").shuffled()) == list(range(9100, 9132))


@pytest.mark.slow
def test_workers_share_a_range_pass_over_a_busy_port_and_say_when_it_is_full(cluster):
    ports = free_range(8, [HOST])
    cluster.supervisor()
    with socket.create_server((HOST, ports[2])):
        workers = [
            cluster.worker("a", "--host", HOST, "--ports", flag(ports[:7])),
            cluster.worker("b", "--host", HOST, VLPLAT_WORKER_PORTS=flag(ports[:7])),
        ]
        cluster.wait_for_workers(2)
        cluster.launch(replicas=4)
        assert listening(workers[0]) | listening(workers[1]) == {
            (HOST, port) for port in ports[:7] if port != ports[2]
        }
        full = f"No port in {flag(ports[:7])} is free on {HOST} (Address already in use)"
        assert full in cluster.site.run("scale", "m", 5, ok=False).stderr
        join = ["worker", "--join", cluster.site.url, "--token", cluster.token, "--host", HOST]
        assert full in cluster.site.run(*join, "--ports", flag(ports[:7]), ok=False).stderr
        assert "like 9100-9131" in cluster.site.run(*join, "--ports", "9100", ok=False).stderr
    cluster.site.run("scale", "m", 5)
    assert cluster.site.chat("m", user("Hi")).json()["choices"][0]["message"]["content"] == expected_text(
        "Hi", 10
    )


@pytest.mark.slow
def test_busy_actor_port_is_named(cluster):
    with socket.create_server(("127.0.0.1", port := free_port())):
        said = cluster.site.run("supervisor", "--actor-port", port, ok=False).stderr
    assert f"127.0.0.1:{port} (Address already in use). Give another --actor-port" in said
