"""Keys' limits with real gateways that are killed, and keys as they are stored."""

import json
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.support.cluster import Cluster
from tests.support.server import Site, eventually

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[2] / "cluster/supervisor/released"
LIMITS = ("rpm", "tpm", "concurrency", "models", "expires_at")


def request(key, tokens=1, model="m", **fields):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": tokens} | fields
    return {"method": "POST", "url": "/v1/chat/completions", "json": body, "headers": {"x-api-key": key}}


def status(site, key, **fields):
    return site.http.request(**request(key, **fields)).status_code


def test_limits_hold_across_gateways_and_through_kills(tmp_path):
    with Cluster(tmp_path) as cluster, ExitStack() as streams:
        supervisor = cluster.supervisor()
        cluster.worker("worker")
        (one, _), (two, second) = cluster.gateway("one"), cluster.gateway("two")
        cluster.launch()
        cluster.launch("asleep", idle_timeout=1)
        admin = cluster.site.http
        admin.headers["x-api-key"] = admin.post("/v1/keys", json={"name": "a", "role": "admin"}).json()["key"]

        def key(name, **limits):
            made = admin.post("/v1/keys", json={"name": name} | limits).json()["key"]
            for site in (one, two):
                eventually(
                    lambda site=site: site.http.get("/v1/models", headers={"x-api-key": made}).is_success
                )
            return made

        def passed(key, count, sites=(one, two)):
            with ThreadPoolExecutor(count) as pool:
                statuses = list(pool.map(lambda n: status(sites[n % len(sites)], key), range(count)))
            assert set(statuses) <= {200, 429}
            return statuses.count(200)

        def hold(site, key):
            reply = streams.enter_context(site.http.stream(**request(key, 50_000, stream=True)))
            if reply.is_error:
                reply.close()
            return reply.status_code

        assert passed(key("rpm", rpm=5), 30) == 5
        single = key("single", concurrency=1)  # its slot is free by the time that a reply has ended
        assert [status((one, two)[n % 2], single, stream=n % 3 == 0) for n in range(30)] == [200] * 30
        slots, outage, frozen = key("slots", concurrency=3), key("outage", rpm=2), key("frozen", rpm=1)
        assert [hold(site, slots) for site in (one, two, two, one, two)] == [200, 200, 200, 429, 429]

        eventually(lambda: admin.get("/v1/models/asleep").json()["status"] == "IDLE")
        assert status(one, key("narrow", models=["m"]), model="asleep") == 404
        assert admin.get("/v1/models/asleep").json()["status"] == "IDLE"

        supervisor.send_signal(signal.SIGSTOP)
        assert passed(frozen, 6, [one]) == 1
        supervisor.kill()
        supervisor.wait()
        assert passed(outage, 12) == 2 * 2
        assert [status(site, slots) for site in (one, two)] == [200, 200]
        cluster.supervisor()
        eventually(lambda: status(cluster.site, slots) == 429, 60)
        eventually(lambda: [status(site, slots) for site in (one, two)] == [429, 429])

        second.kill()
        eventually(lambda: hold(one, slots) == 200)
        assert [hold(one, slots) for _ in range(2)] == [200, 429]


def test_limits_are_set_with_no_server_and_expiry_of_the_last_key_leaves_it_closed(tmp_path):
    with Site(tmp_path) as site:
        flags = ["--rpm", 6, "--tpm", 7000, "--concurrency", 8, "--model", "a", "--model", "b/c"]
        key = site.run("keys", "create", "猫 1", *flags, "--expires", "30d").stdout.strip()
        [made] = json.loads(site.run("keys", "list", "--json").stdout)
        expiry = pytest.approx(time.time() + 30 * 86_400, abs=120)
        assert [made[name] for name in LIMITS] == [6, 7000, 8, ["a", "b/c"], expiry]
        for arguments, message in [
            (["create", "x", "--expires", "soon"], "--expires: give a duration"),
            (["create", "x", "--model", "a,b"], "--model: give each model by itself"),
            (["create", "x", "--role", "admin", "--model", "a"], "An admin key manages every model"),
            (["update", "猫 1", "--rpm", 1, "--lift", "rpm"], "not both"),
            (["update", "x", "--rpm", 1], "No key is named"),
        ]:
            assert message in site.run("keys", *arguments, ok=False).stderr
        site.run("keys", "update", "猫 1", "--lift", "model", "--expires", "1s")
        with site.serving():
            refused = eventually(
                lambda: (own := site.http.request(**request(key))).status_code == 401 and own
            )
            assert refused.json()["error"]["code"] == "expired_api_key"
            assert site.http.get("/v1/models").status_code == 401
            assert "(expired)" in site.run("keys", "list").stdout
            advice = refused.json()["detail"].split("`")[1].split()[1:]
            renewed = site.run(*("猫 1" if word == "NAME" else word for word in advice), "--json")
            assert [json.loads(renewed.stdout)[name] for name in LIMITS] == [6, 7000, 8, None, expiry]
            assert site.http.get("/v1/models", headers={"x-api-key": key}).status_code == 200


@pytest.mark.parametrize("number", range(1, 7))
def test_keys_of_a_released_format_work_with_no_limits(tmp_path, number):
    with closing(sqlite3.connect(tmp_path / "state.db")) as database:
        database.executescript((RELEASED / f"state-{number}.sql").read_text("utf-8"))
    key = "vlplat-key-" + "a" * 43
    with Cluster(tmp_path / "cluster") as cluster:  # with no worker, so that no stored model is fetched
        (tmp_path / "state.db").rename(cluster.site.home / "state.db")
        cluster.supervisor()
        http = cluster.site.http
        assert http.get("/v1/models").status_code == (200 if number == 1 else 401)  # format 1 had no keys
        http.headers["x-api-key"] = key
        assert "猫" in [info["id"] for info in http.get("/v1/models").json()["data"]]
        listed = [[own[name] for name in ("name", "role", *LIMITS)] for own in http.get("/v1/keys").json()]
        assert listed == [["猫", "admin", *[None] * 5]] * (number > 1)
        reply = http.request(**request(key, model="absent"))
        assert reply.status_code == 404 and not any("ratelimit" in name for name in reply.headers)
