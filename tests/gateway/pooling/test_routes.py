"""Embeddings and scores through a real server, against transformers'."""

import asyncio
import base64
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import openai
import psutil
import pytest
import transformers
from packaging.version import Version
from xinference_client import RESTfulClient

import vlplat
from tests.support.documents import fade, pdf, video
from tests.support.malformed import COUNTS, check_outline, faults_in
from tests.support.photos import image_part, photo, user
from tests.support.pooling import PoolingOracle, embedder, reranker
from tests.support.request_lines import line_of, stages_of
from tests.support.server import Site, eventually
from tests.support.usage import reported, told
from vlplat.gateway.pooling.batch import AT_ONCE, PoolingBatch, PoolingJob
from vlplat.protocol import limits
from vlplat.protocol.chat import ChatRequest
from vlplat.protocol.errors import VlplatError

CAT, ROCKET = photo("chelsea", (128, 96)), photo("rocket", (96, 160))
STORY = "Tell me a story about these two images, and which colours stand out. " * 4


def url(file):
    return "data:application/octet-stream;base64," + base64.b64encode(file).decode()


def assert_close(found, expected):
    """Far closer than a cosine of 0.999, which a tiny model's unrelated vectors can come near."""
    np.testing.assert_allclose(found, expected, atol=5e-5)


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("pooling")
    return {make.__name__: make(tiny("qwen3_vl"), root / make.__name__) for make in (embedder, reranker)}


@pytest.fixture(scope="module")
def server(site, folders):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: site.launch(folders[n], n, devices="cpu", dtype="float32"), folders))
    yield site
    for name in folders:
        site.http.delete(f"/v1/models/{name}")


@pytest.fixture(scope="module")
def embed(folders):
    return PoolingOracle(folders["embedder"]).embed


@pytest.fixture(scope="module")
def score(folders):
    return PoolingOracle(folders["reranker"]).score


def post(site, route, **fields):
    model = {"embeddings": "embedder", "rerank": "reranker"}[route]
    return site.http.post(f"/v1/{route}", content=json.dumps({"model": model} | fields))


def vectors(site, **fields):
    response = post(site, "embeddings", **fields)
    assert response.is_success, response.text
    return [own["embedding"] for own in response.json()["data"]]


def scores(site, **fields):
    response = post(site, "rerank", **fields)
    assert response.is_success, response.text
    results = sorted(response.json()["results"], key=lambda own: (own["index"], own["page"] or 0))
    return [own["relevance_score"] for own in results]


def test_embeddings_match_transformers_in_a_batch_alone_and_from_the_prefix_cache(server, embed):
    inputs = ["A cat.", {"image": url(CAT)}, {"text": STORY, "image": [url(ROCKET), url(CAT)]}, STORY, ""]
    expected = [embed("A cat."), embed(CAT), embed(ROCKET, CAT, STORY), embed(STORY), embed("NULL")]
    assert np.abs(np.diff(expected, axis=0)).max(axis=1).min() > 0.01
    assert_close(vectors(server, input=inputs), expected)
    for own, vector in zip(inputs, expected, strict=True):
        reply = post(server, "embeddings", input=own).json()
        assert_close(reply["data"][0]["embedding"], vector)
        usage = reply["usage"]
        assert 0 < usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] <= 16


def test_many_inputs_have_one_line_in_the_log(server):
    reply = post(server, "embeddings", input=[{"image": url(CAT)}, *map(str, range(70))]).json()
    line = line_of(server, reply["id"])
    assert (line["outcome"], int(line["prompt_tokens"])) == ("stop", reply["usage"]["prompt_tokens"])
    assert stages_of(line)["prefill"] > 0


def test_scores_match_transformers_in_a_batch_alone_and_from_the_prefix_cache(server, score):
    documents = ["A cat.", {"image": url(CAT), "text": "Mine."}, {"content": [image_part(ROCKET)]}, STORY]
    query = {"image": url(CAT), "text": "Who?"}
    expected = [score([CAT, "Who?"], own) for own in (["A cat."], [CAT, "Mine."], [ROCKET], [STORY])]
    assert np.diff(sorted(expected)).min() > 2e-4  # or the tolerance could hide a mix-up
    assert_close(scores(server, query=query, documents=documents), expected)
    assert_close([scores(server, query=query, documents=own)[0] for own in documents], expected)
    best = post(server, "rerank", query=query, documents=documents, top_n=2).json()
    assert [own["index"] for own in best["results"]] == list(np.argsort(expected)[::-1][:2])
    assert best["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_openai_embeds_texts_and_vllms_messages(server, embed, folders):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        reply = client.embeddings.create(model="embedder", input=["A cat.", STORY], dimensions=24)
        assert_close(
            [own.embedding for own in reply.data], [embed(t, dimensions=24) for t in ("A cat.", STORY)]
        )
        inputs = PoolingOracle(folders["embedder"]).inputs
        prompts = [inputs("Represent the user's input.", [text]).input_ids[0] for text in ("A cat.", STORY)]
        assert reply.usage.total_tokens == sum(map(len, prompts))
        type(reply).model_validate(reply.model_dump())
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
            client.embeddings.create(model="embedder", input=[[1, 2]])
    messages = [{"role": "system", "content": "Find it"}, user(CAT, ""), {"role": "assistant", "content": ""}]
    found = vectors(server, messages=messages, continue_final_message=True, add_special_tokens=True)
    assert_close(found, [embed(CAT, instruction="Find it")])


def test_xinference_embeds_and_reranks_with_instructions(server, embed, score):
    client = RESTfulClient(server.url)
    inputs = [{"text": "A cat.", "instruction": "Find it"}, {"image": url(CAT)}]
    data = client.get_model("embedder").create_embedding(inputs, instruction="Look!")["data"]
    expected = [embed("A cat.", instruction="Find it."), embed(CAT, instruction="Look!")]
    assert_close([own["embedding"] for own in data], expected)
    ranking = client.get_model("reranker").rerank(["A cat."], "Who?", return_len=True, instruction="Pets")
    [result] = ranking["results"]
    assert result["document"] == {"text": "A cat."}
    assert_close(result["relevance_score"], score(["Who?"], ["A cat."], "Pets"))


def test_descriptions_have_what_dify_reads(server):
    chat, embeds, ranks = (
        server.http.get(f"/v1/models/{n}").json() for n in ("tiny", "embedder", "reranker")
    )
    assert (chat["model_name"], chat["model_format"], chat["model_type"]) == ("tiny", "pytorch", "LLM")
    assert chat["model_ability"] == ["chat", "vision", "tools"]
    assert (embeds["model_type"], ranks["model_type"]) == ("embedding", "rerank")
    assert embeds["max_tokens"] == embeds["context_length"]
    assert embeds["dimensions"] == len(vectors(server, input="A cat.")[0])


def test_sdk_reads_files_and_gives_a_result_for_each_page(server, embed, tmp_path):
    (cat := tmp_path / "cat.png").write_bytes(CAT)
    (report := tmp_path / "report.pdf").write_bytes(pdf("One", "Two", "Three", size=(200, 150)))
    alone = [{"file": {"file_data": report, "pages": page}} for page in (1, 2, 3)]
    with vlplat.Client(server.url) as client:
        found = client.embed("embedder", [str(cat), cat, {"image": str(cat), "text": "Mine."}]).vectors
        assert_close(found, [embed(str(cat)), embed(CAT), embed(CAT, "Mine.")])
        paged = client.embed("embedder", [cat, report], per_page=True, max_image_tokens=64)
        assert [(own.index, own.page) for own in paged.data] == [(0, None), (1, 1), (1, 2), (1, 3)]
        assert_close(paged.vectors[1:], client.embed("embedder", alone, max_image_tokens=64).vectors)
        assert not np.allclose(paged.vectors[1], paged.vectors[2], atol=1e-3)

    async def rerank(documents, **options):
        async with vlplat.AsyncClient(server.url) as client:
            return (await client.rerank("reranker", "Two", documents, max_image_tokens=64, **options)).results

    by_page, by_index = asyncio.run(rerank([report], per_page=True)), asyncio.run(rerank(alone))
    assert [own.page for own in by_page] == [own.index + 1 for own in by_index]


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="it placed frames otherwise")
def test_video_is_embedded_as_transformers_embeds_it(server, folders):
    files = [photo(name, (128, 64)) for name in ("chelsea", "coffee", "rocket", "astronaut")]
    expected = PoolingOracle(folders["embedder"]).embed_video(files, 0.5, "What moves?")
    clip = {"video": {"url": list(map(url, files)), "fps": 0.5}, "text": "What moves?"}
    found, film = vectors(server, input=[clip, {"video": url(video(fade(8)))}])
    assert_close(found, expected)
    assert_close(vectors(server, input={"file": url(video(fade(8)))}), [film])


def test_pages_are_not_counted_on_past_the_limit(monkeypatch):
    opened = []

    async def pages_of(_, job):
        opened.append(job)
        await asyncio.sleep(0)
        return [job] * limits.PAGES

    monkeypatch.setattr(PoolingBatch, "_pages_of", pages_of)
    jobs = [PoolingJob(index, "input", ChatRequest("id", ())) for index in range(limits.FILES)]
    with pytest.raises(VlplatError, match="2,048 pages"):
        asyncio.run(PoolingBatch(None, SimpleNamespace(capacity=1), None, None).by_page(jobs))
    assert len(opened) < 10


def test_query_that_no_context_holds_is_not_sent_to_a_replica_with_each_document(server):
    response = post(server, "rerank", query="a" * (limits.TEXT_CHARACTERS + 1), documents=["a"] * 64)
    error = response.json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "documents")


def test_model_of_the_wrong_kind_names_the_route_that_answers(server):
    bodies = {
        "/v1/chat/completions": {"messages": [user("Hi")], "max_tokens": 1},
        "/v1/embeddings": {"input": "Hi"},
        "/v1/rerank": {"query": "Hi", "documents": ["Hi"]},
    }
    for model, right in zip(("tiny", "embedder", "reranker"), bodies, strict=True):
        for route, body in bodies.items():
            response = server.http.post(route, json=body | {"model": model})
            assert response.status_code == (200 if route == right else 400)
            assert route == right or f"POST {right}" in response.json()["error"]["message"]
    others = {
        "completions": {"prompt": "Hi"},
        "responses": {"input": "Hi"},
        "messages": bodies["/v1/chat/completions"],
    }
    for route, body in others.items():
        response = server.http.post(f"/v1/{route}", json=body | {"model": "embedder"})
        assert response.status_code == 400 and "POST /v1/embeddings" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("embeddings", {"input": []}, "input"),
        ("embeddings", {"input": "a", "dimensions": 10**6}, "dimensions"),
        ("embeddings", {"input": ["a", {"image": url(b"no picture")}]}, "input[1].image[0]"),
        ("embeddings", {"input": [{"image": url(b"a")}] * 513}, "input"),
        ("embeddings", {"messages": [user("a"), user("b")]}, "messages"),
        ("rerank", {"query": "a", "documents": ["a", "word " * 30_000]}, "documents[1]"),
        ("rerank", {"query": "a", "documents": ["a"], "instruction": "a" * 100_001}, "instruction"),
        ("rerank", {"query": "a", "documents": ["a"], "max_chunks_per_doc": 2}, "max_chunks_per_doc"),
    ],
)
def test_refusal_names_the_field(server, route, fields, param):
    response = post(server, route, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.slow
def test_no_malformed_body_gets_a_500(server):
    rng = random.Random(20)
    leaves = [
        None,
        True,
        -1,
        2,
        10**30,
        0.5,
        "",
        "a",
        "{",
        '{"top_n": []}',
        "\ud800",
        "user",
        url(CAT),
        [],
        {},
    ]
    inner = ["text", "image", "video", "file", "content", "type", "role", "url", "instruction", "pages"]
    outer = ["dimensions", "kwargs", "chat_template_kwargs", "instruct", "instruction", "per_page", "top_n"]

    def value(depth):
        if not depth or rng.random() < 0.4:
            return rng.choice(leaves)
        values = [value(depth - 1) for _ in range(rng.randint(1, 2))]
        return values if rng.random() < 0.3 else dict(zip(rng.sample(inner, 2), values, strict=False))

    for route, good in [("embeddings", {"input": "a"}), ("rerank", {"query": "a", "documents": ["a"]})] * 100:
        field = rng.choice([*good, "messages"] if rng.random() < 0.6 else outer)
        response = post(server, route, **(body := good | {field: value(3)}))
        assert response.is_success or (response.status_code < 500 and response.json()["error"]["param"]), body


@pytest.mark.parametrize("count", COUNTS)
def test_spoilt_body_is_answered_or_refused_by_its_fields_name(server, count):
    inputs = ["a", {"text": "a", "image": url(CAT)}, {"content": [image_part(CAT)]}]
    for route, good in {
        "/v1/embeddings": {"model": "embedder", "input": inputs},
        "/v1/rerank": {"model": "reranker", "query": {"text": "a"}, "documents": inputs},
    }.items():
        check_outline(server, route, good)
        faults = faults_in(server, route, good, count)
        assert not faults, "\n".join(faults)


def test_requests_and_tokens_are_counted(server):
    def counted(name):
        lines = server.http.get("/metrics").text.splitlines()
        return sum(float(own.split()[-1]) for own in lines if own.startswith(name) and '"embedder"' in own)

    names = "vlplat_requests_total", 'vlplat_tokens_total{kind="prompt"'
    before = list(map(counted, names))
    usage = post(server, "embeddings", input=["a", "b"]).json()["usage"]
    assert list(map(counted, names)) == [before[0] + 1, before[1] + usage["prompt_tokens"]]


def many_texts(count):
    return [f"{index} {STORY * 8}" for index in range(count)]


@pytest.mark.slow
def test_client_that_leaves_cancels_its_inputs(server):
    before = server.replica("embedder")["stats"]["completed"]
    body = json.dumps({"model": "embedder", "input": many_texts(2000)}).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST /v1/embeddings HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        eventually(lambda: server.replica("embedder")["stats"]["open"])
    eventually(lambda: not (stats := server.replica("embedder")["stats"])["open"] and not stats["requests"])
    assert server.replica("embedder")["stats"]["completed"] - before < 1000


@pytest.mark.slow
def test_replica_killed_in_mid_batch_changes_nothing(server, embed):
    texts, replica = many_texts(300), server.replica("embedder")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(vectors, server, input=texts)
        eventually(lambda: server.replica("embedder")["stats"]["completed"] > replica["stats"]["completed"])
        psutil.Process(replica["pid"]).kill()
        assert_close(answer.result()[::23], [embed(text) for text in texts[::23]])
    assert 'vlplat_lost_replicas_total{model="embedder"} 1.0' in server.http.get("/metrics").text


@pytest.mark.slow
def test_cli_refuses_to_chat_with_it(server, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "Hi"}\n')
    for command in (["chat", "embedder"], ["batch", "embedder", rows, "--out", tmp_path / "out.jsonl"]):
        assert "embedder is an embedding model" in server.run(*command, ok=False, input="").stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "path", "body", "key"),
    [
        ("embedder", "/v1/embeddings", {"input": "A cat."}, "data"),
        ("reranker", "/v1/rerank", {"query": "A cat?", "documents": ["A cat."]}, "results"),
    ],
)
def test_batch_file_is_answered_as_the_route_answers(server, tmp_path, model, path, body, key):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"custom_id": "a", "url": path, "body": body}))
    server.run("batch", model, rows, "--out", out := tmp_path / "out.jsonl")
    expected = server.http.post(path, json=body | {"model": model}).json()
    assert json.loads(out.read_text())["response"]["body"][key] == expected[key]


@pytest.mark.slow
def test_ranks_give_the_same_results_and_a_key_is_needed(folders, embed, score, tmp_path):
    with Site(tmp_path, VLPLAT_API_KEY="sesame") as site, site.serving():
        client = RESTfulClient(site.url, api_key="sesame")
        for name, kind in zip(folders, ("embedding", "rerank"), strict=True):
            options = {"devices": "cpu", "tp": 2, "dtype": "float32"}
            client.launch_model(name, model_type=kind, model_path=str(folders[name]), **options)
            assert len(client.describe_model(name)["ranks"]) == 2
        assert_close(vectors(site, input=[STORY, {"image": url(CAT)}]), [embed(STORY), embed(CAT)])
        assert_close(scores(site, query="Who?", documents=[{"image": url(CAT)}]), [score(["Who?"], [CAT])])
        for route in ("embeddings", "rerank"):
            assert site.http.post(f"/v1/{route}", json={}, headers={"Authorization": "no"}).status_code == 401


def test_usage_is_the_sum_of_the_replies(server):
    before = reported(server)
    embedded = post(server, "embeddings", input=[STORY, {"image": url(CAT)}, STORY])
    ranked = post(server, "rerank", query=STORY, documents=[{"image": url(CAT)}, {"image": url(ROCKET)}])
    assert reported(server) == before + told(embedded, images=1) + told(ranked, images=2)


@pytest.mark.slow
def test_abandoned_batch_counts_its_finished_inputs(server):
    each = told(post(server, "embeddings", input=STORY * 8))["prompt_tokens"]
    before, done = reported(server), server.replica("embedder")["stats"]["completed"]
    body = json.dumps({"model": "embedder", "input": [STORY * 8] * limits.POOLED})
    head = f"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: server.replica("embedder")["stats"]["completed"] > done + AT_ONCE)
    more = eventually(lambda: reported(server) - before)
    inputs, rest = divmod(more["prompt_tokens"], each)
    assert (more["requests"], rest) == (1, 0) and 0 < inputs < limits.POOLED
