import httpx
import pytest

from tests.support.server import Site


def test_key_is_required_everywhere_but_health(tmp_path):
    with Site(tmp_path, VLPLAT_API_KEY="sesame") as site, site.serving():
        routes = [("GET", "/v1/models"), ("POST", "/v1/chat/completions"), ("DELETE", "/v1/clusters")]
        for method, path in routes:
            for header in ("", "Bearer wrong", "sesame"):
                response = site.http.request(method, path, headers={"Authorization": header})
                assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
        assert httpx.get(f"{site.url}/health", trust_env=False).status_code == 200
        assert site.run("list", "--json").stdout == "[]\n"
        keyless = site.environment | {"VLPLAT_API_KEY": ""}
        assert "Set VLPLAT_API_KEY" in site.run("list", ok=False, env=keyless).stderr


def test_public_address_needs_a_key(tmp_path):
    with Site(tmp_path) as site:
        assert "Set VLPLAT_API_KEY" in site.run("serve", "--host", "0.0.0.0", ok=False).stderr


@pytest.mark.parametrize(
    "headers", [{"Origin": "https://elsewhere.example"}, {"Origin": "null"}, {"Host": "a.example"}]
)
def test_other_sites_cannot_drive_a_keyless_server(site, headers):
    assert site.http.get("/v1/models", headers=headers).status_code == 403
    assert site.http.get("/v1/models", headers={"Origin": site.url}).status_code == 200


def test_unknown_route_has_openais_error_shape(site):
    response = site.http.post("/chat/completions")
    assert response.status_code == 404
    assert "/v1" in response.json()["error"]["message"]
