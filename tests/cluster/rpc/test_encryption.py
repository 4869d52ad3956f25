"""What a proxy between the nodes of a real cluster sees, and who may join."""

import asyncio
import hashlib
import io
import json
import random

import pytest
from PIL import Image

from tests.support.cluster import Cluster
from tests.support.photos import user
from tests.support.proxy import Proxy
from tests.support.server import eventually, free_port, free_range
from tests.support.web import web_server
from tests.support.weightless import expected_text
from vlplat.cluster.rpc.certificates import derive_ca_key
from vlplat.cluster.rpc.joining import PROTOCOL, JoinRefusedError, by_url

WITHOUT_TLS = """
import asyncio

async def do_nothing(*_, **__):
    pass

start_server, about = asyncio.start_server, asyncio.StreamWriter.get_extra_info
asyncio.start_server = lambda *args, ssl, ssl_handshake_timeout, **rest: start_server(*args, **rest)
asyncio.StreamWriter.start_tls = do_nothing
asyncio.StreamWriter.get_extra_info = lambda writer, name: name == "peercert" or about(writer, name)
"""
PROMPT = "What does the confidential scan show?"
REPLY = {"protocol": PROTOCOL, "version": "0.1.0", "host": None, "port": 5}


@pytest.mark.slow
@pytest.mark.parametrize("is_control", [False, True])
def test_proxy_on_every_link_sees_no_secret_and_would_without_tls(tmp_path, is_control):
    Image.frombytes("RGB", (256, 256), random.Random(0).randbytes(3 * 2**16)).save(png := io.BytesIO(), "PNG")
    actor_port, ports = free_port(), free_range(2, ["127.0.0.2", "127.0.0.4"])
    with (
        Cluster(tmp_path) as cluster,
        Proxy("127.0.0.3", "127.0.0.1", [cluster.site.port, actor_port]) as to_supervisor,
        Proxy("127.0.0.4", "127.0.0.2", ports) as to_worker,
    ):
        if is_control:
            (cluster.plugin / "sitecustomize.py").write_text(WITHOUT_TLS)
        site = cluster.site
        cluster.start(site, "supervisor", "--advertise", "127.0.0.3", "--actor-port", str(actor_port))
        site.url = f"http://127.0.0.3:{site.port}"  # for those that join
        cluster.worker(
            "one", "--host", "127.0.0.2", "--advertise", "127.0.0.4", "--ports", f"{ports[0]}-{ports[1]}"
        )
        gateway, _ = cluster.gateway()
        eventually(site.is_up, 60)
        cluster.wait_for_workers(1)
        cluster.launch()
        key = site.http.post("/v1/keys", json={"name": "ann", "role": "chat"}).json()["key"]
        eventually(lambda: gateway.http.get("/v1/models").status_code == 401)
        gateway.http.headers["Authorization"] = f"Bearer {key}"
        answer = gateway.chat("m", user(png.getvalue(), PROMPT)).json()["choices"][0]["message"]["content"]
        assert answer == expected_text(PROMPT, 10)
        passed = to_supervisor.recorded() + to_worker.recorded()
        used = {connection.port for connection in to_supervisor.connections + to_worker.connections}

    ca_key = derive_ca_key(cluster.token)
    secrets = {
        "prompt": [PROMPT.encode()],
        "image": [png.getvalue()[start : start + 32] for start in range(1000, 190_000, 10_000)],
        "answer": [
            b"\x8c%c%s \x94" % (len(word) + 1, word.encode()) for word in answer.split()
        ],  # as pickled
        "key's hash": [hashlib.sha256(key.encode()).hexdigest().encode()],
        "key": [key.encode()],
        "token": [cluster.token.encode(), bytes.fromhex(cluster.token), ca_key, ca_key.hex().encode()],
    }
    seen = [name for name, forms in secrets.items() if any(form in data for form in forms for data in passed)]
    assert used == {site.port, actor_port, *ports}
    assert sum(map(len, passed)) > len(png.getvalue())
    assert seen == (["prompt", "image", "answer", "key's hash"] if is_control else [])


@pytest.mark.slow
def test_running_nodes_are_told_of_a_changed_token_and_join_again_when_it_is_back(tmp_path):
    def restart(process, token):
        process.kill()
        process.wait()
        cluster.site.environment["VLPLAT_TOKEN"] = token
        return cluster.supervisor()

    with Cluster(tmp_path) as cluster:
        supervisor = cluster.supervisor()
        cluster.worker("worker")
        gateway, _ = cluster.gateway()
        cluster.wait_for_workers(1)
        supervisor = restart(supervisor, "another cluster's token")
        logs = [tmp_path / name / "process.log" for name in ("worker", "gateway")]
        eventually(lambda: all("refused the token" in log.read_text() for log in logs), 60)
        refusal = gateway.http.get("/v1/workers")
        assert (refusal.status_code, "refused the token" in refusal.text) == (503, True)
        assert cluster.site.http.get("/v1/workers").json() == []
        restart(supervisor, cluster.token)
        cluster.wait_for_workers(1)
        assert [log.read_text().count("its machine. This ") for log in logs] == [1, 1]
        assert "WARNING" not in (cluster.site.home / "process.log").read_text()


def locate(status, reply):
    """Gives the address, and the headers that were sent."""

    with web_server(lambda exchange: exchange.reply(status, json.dumps(reply).encode())) as server:
        return asyncio.run(by_url(server.url)()), set(server.exchanges[0].headers)


def test_join_request_has_nothing_of_the_node():
    assert locate(200, REPLY) == (
        "127.0.0.1:5",
        {"Host", "Accept", "Accept-Encoding", "Connection", "User-Agent"},
    )


@pytest.mark.parametrize(
    ("status", "reply", "said"),
    [
        (401, {"error": {"code": "invalid_token"}}, "runs an earlier vlplat"),
        (200, REPLY | {"protocol": PROTOCOL + 1, "version": "9.0"}, "runs vlplat 9.0. Install that here too"),
        (200, REPLY | {"host": "unixsocket:///1"}, "no vlplat supervisor"),
        (200, REPLY | {"port": 70_000}, "no vlplat supervisor"),
        (200, REPLY | {"protocol": 0, "version": "1\nERROR"}, "no vlplat supervisor"),
    ],
)
def test_another_releases_reply_asks_for_an_upgrade_and_a_malformed_one_is_refused(status, reply, said):
    with pytest.raises(JoinRefusedError, match=said):
        locate(status, reply)
