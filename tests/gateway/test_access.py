import asyncio
import json
from unittest.mock import Mock

import httpx
import pytest
from fastapi import APIRouter

from tests.support.cluster import Cluster
from tests.support.server import Site, eventually
from vlplat.gateway import app
from vlplat.gateway.access import Access, Requires
from vlplat.gateway.cors import parse_origin
from vlplat.gateway.routing.router import Router
from vlplat.protocol.errors import VlplatError

ANSWERING = ("/v1/chat/", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/rerank")
ANSWERING += ("/tokenize", "/detokenize")
PAGE = "https://app.example"


def preflight(site, origin):
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-api-key",
    }
    return httpx.options(
        f"{site.url}/v1/chat/completions", headers={"Origin": origin, **asked}, trust_env=False
    )


def test_named_site_may_chat_with_a_keyless_server_and_do_nothing_else(tmp_path):
    with Site(tmp_path) as site, site.serving("--allow-origin", "https://App.example:443/"):
        allowed = preflight(site, PAGE)
        assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
        assert "x-api-key" in allowed.headers["access-control-allow-headers"]
        assert "access-control-allow-credentials" not in allowed.headers
        assert "access-control-allow-origin" not in preflight(site, f"{PAGE}.other.example").headers
        listed = site.http.get("/v1/models", headers={"Origin": PAGE})
        assert (listed.status_code, listed.headers["access-control-allow-origin"]) == (200, PAGE)
        for path, headers in [
            ("/v1/keys", {"Origin": PAGE}),
            ("/v1/models", {"Origin": PAGE, "Host": "app.example"}),
            ("/v1/models", {"Origin": "https://other.example"}),
        ]:
            assert site.http.get(path, headers=headers).json()["error"]["code"] == "forbidden_origin"


@pytest.mark.parametrize("origin", [PAGE, "*"])
def test_any_origin_does_not_open_a_keyless_server(origin):
    access = Access(Mock(keys={}, has_lost_keys=False), False, None, ["*"])
    scope = {"scheme": "http", "headers": [(b"host", b"127.0.0.1"), (b"origin", origin.encode())]}
    with pytest.raises(VlplatError, match="only if --allow-origin names that site"):
        asyncio.run(access.check(Requires("chat"), scope))


@pytest.mark.parametrize("given", ["null", "app.example", f"{PAGE}/page", "https://*.example", ""])
def test_what_is_no_origin_is_refused(given):
    with pytest.raises(VlplatError, match="is no origin"):
        parse_origin(given)


def test_key_is_required_everywhere_but_health(tmp_path):
    with Site(tmp_path, VLPLAT_API_KEY="sesame") as site, site.serving("--allow-origin", "*"):
        routes = [("GET", "/v1/models"), ("POST", "/v1/chat/completions"), ("DELETE", "/v1/clusters")]
        for method, path in routes:
            for header in ("", "Bearer wrong", "sesame"):
                response = site.http.request(method, path, headers={"Authorization": header})
                assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
        assert httpx.get(f"{site.url}/health", trust_env=False).status_code == 200
        assert site.run("list", "--json").stdout == "[]\n"
        assert preflight(site, PAGE).headers["access-control-allow-origin"] == "*"
        refused = site.http.get("/v1/models", headers={"Origin": PAGE, "Authorization": ""})
        assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, "*")
        keyless = site.environment | {"VLPLAT_API_KEY": ""}
        assert "Set VLPLAT_API_KEY" in site.run("list", ok=False, env=keyless).stderr


def test_stored_keys_have_roles_reach_every_gateway_and_outlive_the_server(tmp_path):
    def status(key, method, path, at=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return (at or site).http.request(method, path, headers=headers).status_code

    with Cluster(tmp_path) as cluster:
        site = cluster.site
        admin = site.run("keys", "create", "boss", "--role", "admin").stdout.strip()  # with no server
        supervisor = cluster.supervisor()
        gateway, _ = cluster.gateway()
        chat = json.loads(site.run("keys", "create", "猫 app", "--json").stdout)["key"]
        assert site.http.get("/v1/cluster/auth").json() == {"auth": True}
        routes = site.http.get("/openapi.json", auth=("anyone", chat)).json()["paths"]
        for route, method in ((own, verb) for own in routes for verb in routes[own]):
            role, path = routes[route][method].get("x-role"), route.replace("{name}", "absent")
            assert role or path in ("/health", "/ready", "/v1/cluster/auth")
            assert (status(None, method, path) == 401) == bool(role), path
            assert (status(chat, method, path) == 403) == (role == "admin"), path
            assert role == "admin" or method == "get" or path.startswith(ANSWERING)
        assert (status(admin, "GET", "/v1/workers"), status(None, "GET", "/docs")) == (200, 401)
        for method, path, *expected in [  # no routes: with no key, a chat key and an admin's
            ("GET", "/v1/absent", 401, 404, 404),
            ("POST", "/v1/chat/absent", 401, 404, 404),
            ("GET", "/v1/chat/completions", 401, 405, 405),
            ("GET", "/v1/plan", 401, 403, 405),
            ("GET", "/v1/models/", 401, 307, 307),
            ("POST", "/health", 405, 405, 405),
            ("POST", "/", 401, 403, 405),
        ]:
            assert [status(key, method, path) for key in (None, chat, admin)] == expected, path
        listed = site.http.post("/v1/absent", headers={"Authorization": f"Bearer {chat}"}).json()["detail"]
        assert ("POST /v1/completions" in listed, "/v1/keys" in listed) == (True, False)
        assert site.http.get("/v1/models", auth=("anyone", admin)).status_code == 401

        eventually(lambda: status(chat, "GET", "/v1/models", gateway) == 200)
        site.run("keys", "revoke", "猫 app")
        assert status(chat, "GET", "/v1/models") == 401
        eventually(lambda: status(chat, "GET", "/v1/models", gateway) == 401)
        assert "--allow-keyless" in site.run("keys", "revoke", "boss", ok=False).stderr
        supervisor.kill()
        assert status(None, "GET", "/v1/models", gateway) == 401
        supervisor.wait()
        assert "boss" in site.run("keys", "list").stdout
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert admin.encode() not in stored
    assert chat.encode() not in stored


def test_route_that_declares_no_role_stops_the_gateway_from_starting(monkeypatch):
    def create_app():
        return app.create_app(Mock(), Router(Mock()), Mock(), Mock(), Mock(), Mock(), None, Mock())

    create_app()
    (forgetful := APIRouter()).get("/v1/forgotten")(lambda: None)
    monkeypatch.setattr(app, "DIALECT_ROUTES", [lambda _: forgetful])
    with pytest.raises(TypeError, match="/v1/forgotten declares no role"):
        create_app()


def test_public_address_needs_a_key(tmp_path):
    with Site(tmp_path) as site:
        assert "vlplat keys create" in site.run("serve", "--host", "0.0.0.0", ok=False).stderr


@pytest.mark.parametrize(
    "headers", [{"Origin": "https://elsewhere.example"}, {"Origin": "null"}, {"Host": "a.example"}]
)
def test_other_sites_cannot_drive_a_keyless_server(site, headers):
    assert site.http.get("/v1/models", headers=headers).status_code == 403
    assert site.http.get("/v1/models", headers={"Origin": site.url}).status_code == 200
    assert "access-control-allow-origin" not in preflight(site, PAGE).headers


def test_unknown_route_has_openais_error_shape(site):
    response = site.http.post("/chat/completions")
    assert response.status_code == 404
    assert "ends in /v1, and Anthropic's does not" in response.json()["error"]["message"]
