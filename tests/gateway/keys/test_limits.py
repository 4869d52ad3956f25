"""Keys' limits on a real server, with a model that sees images."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

import vlplat
from tests.support.documents import pdf
from tests.support.photos import photo, user
from tests.support.pooling import embedder
from tests.support.server import Site, eventually

pytestmark = pytest.mark.slow

HELLO = {"messages": [user("Hi")], "max_tokens": 2}
CAT = user(photo("chelsea", (448, 448)), "What is it?")


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("limits")
    with Site(root / "home", VLPLAT_API_KEY="sesame") as site, site.serving("--allow-origin", "*"):
        folders = {"seer": tiny("qwen3_vl"), "secret": embedder(tiny("qwen3_vl"), root / "embedder")}
        aliases = {"seer": ["acme/eye"], "secret": ["hidden"]}
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda n: site.launch(folders[n], n, devices="cpu", aliases=aliases[n]), folders))
        yield site


@pytest.fixture
def keyed(server, request):
    """Makes a key with those limits, and gives an HTTP client that sends it."""
    name = request.node.originalname[:60]

    def make(**limits):
        http.key, http.name = server.http.post("/v1/keys", json={"name": name} | limits).json()["key"], name
        http.headers["Authorization"] = f"Bearer {http.key}"
        return http

    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http:
        yield make
    server.http.delete(f"/v1/keys/{name}?allow_keyless=true").raise_for_status()


def chat(http, model="seer", **fields):
    return http.post("/v1/chat/completions", json={"model": model} | HELLO | fields)


def working_routes(server):
    """Each POST that a chat key may send, with a body that is valid there."""
    bodies = {
        "/v1/completions": {"prompt": "Hi"},
        "/v1/responses": {"input": "Hi"},
        "/v1/messages/count_tokens": {"messages": HELLO["messages"]},
        "/v1/embeddings": {"input": "Hi"},
        "/v1/rerank": {"query": "Hi", "documents": ["Ho"]},
        "/detokenize": {"tokens": [1]},
    }
    key = server.http.post("/v1/keys", json={"name": "lister"}).json()["key"]
    listed = server.http.get("/nowhere", headers={"Authorization": f"Bearer {key}"}).json()["detail"]
    server.http.delete("/v1/keys/lister?allow_keyless=true")
    paths = re.findall(r"POST (/[\w/]+)", listed)
    assert "/v1/chat/completions" in paths
    return {path: bodies.get(path, HELLO) for path in paths}


def tokens_used(response):
    """Under a tpm of 1, where hardly any come back during a test."""
    return seconds_of(response.headers["x-ratelimit-reset-tokens"]) / 60


def seconds_of(duration):
    seconds = 0.0
    for unit, size in (("h", 3600), ("m", 60)):
        if unit in duration.removesuffix("ms"):
            count, duration = duration.split(unit)
            seconds += int(count) * size
    return seconds + (float(duration[:-2]) / 1000 if duration.endswith("ms") else float(duration[:-1]))


def test_every_route_that_does_model_work_is_refused_in_its_own_shape(server, keyed):
    routes, http = working_routes(server), keyed(rpm=1)
    first = chat(http, stream=True)
    assert [first.headers[f"x-ratelimit-{own}-requests"] for own in ("limit", "remaining")] == ["1", "0"]
    assert "x-ratelimit-limit-tokens" not in first.headers
    for path, body in routes.items():
        refused = http.post(path, json=body | {"model": "seer"}, headers={"Origin": "https://app.example"})
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
        assert 1 < int(refused.headers["retry-after"]) <= 60
        assert "x-ratelimit-reset-requests" in refused.headers["access-control-expose-headers"]
    assert http.post("/v1/chat/completions", content=b" " * 30_000_000).status_code == 429
    assert http.get("/v1/models").status_code == 200
    assert 'outcome="rate_limit_exceeded"' in http.get("/metrics").text
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=http.key, max_retries=0)
    with client, pytest.raises(openai.RateLimitError, match="--rpm of 1"):
        client.chat.completions.create(model="seer", **HELLO)
    client = anthropic.Anthropic(base_url=server.url, api_key=http.key, max_retries=0)
    with client, pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
        client.messages.create(model="seer", **HELLO)
    server.run("keys", "update", http.name, "--lift", "rpm")
    assert "x-ratelimit-limit-requests" not in chat(http).raise_for_status().headers


def test_retry_after_is_true_when_followed(keyed):
    http = keyed(rpm=20)
    refused = eventually(lambda: (own := http.post("/tokenize", json={})).status_code == 429 and own)
    time.sleep(int(refused.headers["retry-after"]))
    assert chat(http).status_code == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", HELLO | {"messages": [CAT], "n": 2}),
        ("/v1/completions", {"prompt": ["Hi there", "Ho"], "max_tokens": 40, "ignore_eos": True}),
        ("/v1/embeddings", {"model": "secret", "input": ["Hi there"] * 70}),
    ],
    ids=["chat", "completions", "embeddings"],
)
def test_request_costs_its_usage_even_where_that_is_over_the_whole_limit(keyed, path, body):
    http = keyed(tpm=1)
    counted = http.post("/v1/chat/count", json={"model": "seer", "messages": [CAT]}).raise_for_status()
    assert counted.headers["x-ratelimit-remaining-tokens"] == "1"
    reply = http.post(path, json={"model": "seer"} | body).raise_for_status()
    assert tokens_used(reply) == pytest.approx(total := reply.json()["usage"]["total_tokens"], abs=0.9)
    assert int(chat(http).headers["retry-after"]) == pytest.approx(60 * total, abs=59)


def test_pictures_that_arrive_together_cannot_spend_the_same_tokens(server, keyed):
    cost = server.chat("seer", CAT, max_tokens=1).json()["usage"]["total_tokens"]
    http = keyed(tpm=int(2.2 * cost))  # so that the fourth would be due after 20 s
    with ThreadPoolExecutor(12) as pool:
        statuses = pool.map(lambda _: chat(http, messages=[CAT], max_tokens=1).status_code, range(12))
    assert sorted(statuses) == [200] * 3 + [429] * 9


def test_abandoned_stream_costs_its_picture_and_its_text_and_a_refused_request_nothing(server, keyed):
    prompt, http = server.chat("seer", CAT, max_tokens=1).json()["usage"]["prompt_tokens"], keyed(tpm=1)
    too_long = chat(http, messages=[user("Hi " * 100_000)])
    assert (too_long.status_code, tokens_used(too_long)) == (400, 0)
    body = {"model": "seer", "messages": [CAT], "stream": True, "ignore_eos": True, "max_tokens": 1500}
    with http.stream("POST", "/v1/chat/completions", json=body) as stream:
        for _ in zip(range(40), stream.iter_lines(), strict=False):
            pass
    eventually(lambda: not server.replica("seer")["stats"]["open"])
    assert prompt + 5 < tokens_used(chat(http)) < prompt + 1500


def test_key_sees_and_reaches_only_its_models(server, keyed):
    routes, http = working_routes(server), keyed(models=["acme/eye", "later"])
    assert [chat(http, name).json()["model"] for name in ("seer", "acme/eye")] == ["seer", "acme/eye"]
    assert [info["id"] for info in http.get("/v1/models").json()["data"]] == ["seer"]
    assert http.get("/v1/models/acme/eye").json()["id"] == "seer"
    assert http.post("/tokenize", json={"prompt": "Hi"}).status_code == 200
    assert 'model="seer"' in (metrics := http.get("/metrics").text) and "secret" not in metrics
    for name in ("secret", "hidden", "later", "absent"):
        replies = [http.post(path, json=body | {"model": name}) for path, body in routes.items()]
        for reply in (*replies, http.get(f"/v1/models/{name}")):
            assert (reply.status_code, reply.json()["error"]["message"]) == (
                404,
                f"No model that this key may use is running as '{name}'. "
                "The key's models are acme/eye, later.",
            )
    server.run("keys", "update", http.name, "--model", "secret")
    assert http.post("/v1/embeddings", json={"model": "hidden", "input": "Hi"}).status_code == 200
    assert chat(http).status_code == 404


def test_jobs_finish_under_a_limited_key(server, keyed, tmp_path):
    http = keyed(rpm=120, concurrency=2, tpm=10**6)
    eventually(lambda: http.post("/tokenize", json={}).status_code == 429)
    environment = server.environment | {"VLPLAT_API_KEY": http.key}
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}\n' * 8)
    (tmp_path / "in.pdf").write_bytes(pdf("One", "Two", "Three", "Four"))
    with vlplat.Client(server.url, http.key, max_retries=1) as client:
        assert len(client.chat_many("seer", ["Hi"] * 8, max_tokens=2)) == 8
        client.read("seer", tmp_path / "in.pdf", out=tmp_path / "read", max_tokens=2, max_image_tokens=16)
    out = tmp_path / "out.jsonl"
    server.run("batch", "seer", tmp_path / "in.jsonl", "--out", out, "--max-tokens", 4, env=environment)
    assert [json.loads(line)["error"] for line in out.read_text().splitlines()] == [None] * 8
    pages = (tmp_path / "read/pages.jsonl").read_text().splitlines()
    assert [json.loads(page)["usage"]["completion_tokens"] for page in pages] == [2] * 4


def test_job_outwaits_a_debt_that_a_single_call_reports(server, keyed, monkeypatch):
    monkeypatch.setattr("vlplat.client.steps.LIMIT_PAUSE", 0.1)
    chat(http := keyed(tpm=1)).raise_for_status()
    with vlplat.Client(server.url, http.key) as client, ThreadPoolExecutor() as pool:
        job = pool.submit(client.chat_many, "seer", ["Hi"], max_tokens=2)
        with pytest.raises(vlplat.BusyError, match="--tpm of 1"):
            client.chat("seer", "Hi")
        server.run("keys", "update", http.name, "--tpm", 10_000)
        assert len(job.result(60)) == 1
