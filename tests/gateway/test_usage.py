"""Usage against the replies of a real model, and who may read it."""

import json
from collections import Counter
from datetime import date

import pytest

import vlplat
from tests.support.cluster import Cluster
from tests.support.dialects import PATHS, OpenStream, body_for
from tests.support.documents import pdf
from tests.support.photos import photo, user
from tests.support.request_lines import line_of
from tests.support.server import eventually
from tests.support.twins import KINDS, connected
from tests.support.usage import COUNTS, reported, told

PICTURES = photo("chelsea", (64, 64)), photo("rocket", (64, 64))
ASKED = user(*PICTURES, "Tell these two apart, and say which colours stand out. " * 3)


def test_usage_is_the_sum_of_the_replies_in_every_api(site):
    before, total = reported(site, model="tiny"), Counter()
    prompts = {"prompt": ["One two", "Three"], "max_tokens": 3, "n": 2}
    for stream in (False, True):
        asked = [(PATHS[api], body_for(api, [ASKED], 16), 2) for api in PATHS]
        asked += [(PATHS["chat"], body_for("chat", [ASKED], 3, n=3), 2)]
        asked += [("/v1/completions", prompts | {"stream_options": {"include_usage": True}}, 0)]
        for path, body, images in asked:
            total += told(site.http.post(path, json=body | {"model": "tiny", "stream": stream}), images)
            assert reported(site, model="tiny") == before + total
    assert all(total[name] for name in COUNTS)


def test_each_page_is_an_image(site):
    before = reported(site)
    reply = site.chat("tiny", user(pdf("a", "b", "c"), "Read."), max_tokens=1, max_image_tokens=16)
    assert reported(site) == before + told(reply, images=3)


def test_what_generates_nothing_or_is_refused_is_not_counted(site):
    before = site.http.get("/v1/usage").json()
    assert site.http.post("/v1/chat/count", json={"model": "tiny", "messages": [ASKED]}).is_success
    assert site.http.post("/tokenize", json={"model": "tiny", "prompt": "a"}).is_success
    assert site.chat("no such model", ASKED).status_code == 404
    assert site.chat("tiny", ASKED, stop_token_ids=[10**8]).status_code == 400
    assert site.http.get("/v1/usage").json() == before


def test_abandoned_stream_counts_its_prompt_once_and_what_was_written(site):
    whole, before = told(site.chat("tiny", ASKED, max_tokens=1)), reported(site)
    stream = OpenStream(site, "chat", body_for("chat", [ASKED], 3000, model="tiny", n=2, ignore_eos=True))
    stream.response.close()
    line = line_of(site, stream.response.headers["x-request-id"])
    assert (line["outcome"], line["key"]) == ("abandoned", "(none)")
    assert int(line["prompt_tokens"]) == whole["prompt_tokens"] and 0 < int(line["completion_tokens"]) < 6000
    tokens = {name: int(line[name]) for name in ("prompt_tokens", "completion_tokens")}
    assert reported(site) - before == Counter(requests=1, images=2, **tokens)


@pytest.mark.slow
def test_request_that_is_abandoned_in_the_queue_is_not_counted(site, tiny):
    site.launch(tiny("qwen3_vl"), "narrow", devices="cpu", max_running=1)
    body = body_for("chat", [user("Go on.")], 30_000, model="narrow", ignore_eos=True, stream=True)
    running = OpenStream(site, "chat", body)
    try:
        with site.http.stream("POST", PATHS["chat"], json=body) as queued:
            assert queued.is_success
        assert line_of(site, queued.headers["x-request-id"])["outcome"] == "abandoned"
        assert not reported(site, model="narrow")
    finally:
        running.response.close()
        site.http.delete("/v1/models/narrow")
    assert eventually(lambda: reported(site, model="narrow"))["requests"] == 1


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("since=yesterday", "since is not a day"),
        ("until=2025-02-30", "until is not a day"),
        ("since=2025-02-02&until=2025-02-01", "Swap them"),
    ],
)
def test_bad_days_are_refused_by_name(site, query, message):
    response = site.http.get(f"/v1/usage?{query}")
    assert response.status_code == 400 and message in response.json()["error"]["message"]


@pytest.mark.parametrize("kind", KINDS)
def test_client_reads_it_with_filters(site, kind):
    with connected(kind, site.url) as client:
        client.chat("tiny", "Hi", max_tokens=1)
        rows = client.usage(model="tiny", key="(none)")
        day = date.fromisoformat(rows[-1].day)
        assert client.usage(since=day, until=str(day), model="tiny") == rows[-1:]
        assert client.usage(until="2020-01-01") == client.usage(key="' OR 1 --") == []
    assert site.http.get("/v1/usage?since=&until=&key=&model=").json()["object"] == "list"


OWN_KEY = "a key of my own choosing"


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("team"), VLPLAT_API_KEY=OWN_KEY) as cluster:
        cluster.supervisor("serve")
        cluster.launch("m", aliases=["gpt-4o"])
        cluster.launch("other")
        yield cluster.site


def new_key(site, name):
    return site.http.post("/v1/keys", json={"name": name}).json()["key"]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def chat(site, key, model="m", tokens=2, text="Hi", **options):
    body = {"model": model, "messages": [user(text)], "max_tokens": tokens}
    return site.http.post(PATHS["chat"], json=body, headers=bearer(key), **options)


@pytest.mark.slow
def test_chat_key_sees_only_its_own_and_not_a_revoked_namesakes(team):
    first, other = new_key(team, "web site"), new_key(team, "猫")
    used, others = told(chat(team, first, "gpt-4o", 3)), told(chat(team, other, "other", 5))
    [row] = team.http.get("/v1/usage", headers=bearer(first)).json()["data"]
    assert (row["key"], row["model"]) == ("web site", "m")
    assert reported(team, bearer(first), key="web site", model="gpt-4o") == used
    with pytest.raises(vlplat.AccessError, match="only its own"), vlplat.Client(team.url, first) as client:
        client.usage(key="猫")
    assert team.http.get("/v1/usage", headers=bearer("wrong")).status_code == 401

    team.http.delete("/v1/keys/web site")
    second = new_key(team, "web site")
    assert not reported(team, bearer(second))
    more = told(chat(team, second, tokens=7))
    assert reported(team, bearer(second)) == more and reported(team, key="web site") == used + more
    assert reported(team, key="猫") == others


@pytest.mark.slow
def test_command_groups_and_adds_up(team):
    key = new_key(team, "job")
    for model, tokens in (("m", 2), ("m", 3), ("other", 4)):
        chat(team, key, model, tokens)
    chat(team, OWN_KEY)
    table = [line.split() for line in team.run("usage", "--key", "job", "--by", "model").stdout.splitlines()]
    assert table == [
        ["MODEL", "REQUESTS", "PROMPT", "COMPLETION", "CACHED", "IMAGES"],
        ["m", "2", "2", "5", "0", "0"],
        ["other", "1", "1", "4", "0", "0"],
        ["TOTAL", "3", "3", "9", "0", "0"],
    ]
    assert json.loads(team.run("usage", "--json").stdout) == team.http.get("/v1/usage").json()["data"]

    def keys_seen(with_key):
        shown = team.run(
            "usage", "--by", "month,key", "--json", env=team.environment | {"VLPLAT_API_KEY": with_key}
        )
        return {row["key"] for row in json.loads(shown.stdout)}

    assert keys_seen(key) == {"job"} and keys_seen("") >= {"job", "(environment)"}  # the home's owner
    assert "--by takes" in team.run("usage", "--by", "week", ok=False).stderr
    assert "No usage matches" in team.run("usage", "--until", "2020-01-01").stderr


@pytest.mark.slow
def test_line_names_the_key_and_no_file_has_a_secret_or_a_prompt(team):
    key = new_key(team, "名 字")
    answered, refused = (
        chat(team, key, text="a private matter"),
        team.http.get("/v1/keys", headers=bearer(key)),
    )
    assert {line_of(team, own.headers["x-request-id"])["key"] for own in (answered, refused)} == {"名 字"}
    for pasted in (team.http.delete(f"/v1/keys/{OWN_KEY}"), chat(team, OWN_KEY, OWN_KEY)):
        line = line_of(team, pasted.headers["x-request-id"])
        assert line["key"] == "(environment)" and {"/v1/keys/...", "..."} & {*line.values()}
    assert reported(team, key="名 字") == told(answered)
    stored = b"".join(path.read_bytes() for path in team.home.rglob("*") if path.is_file())
    assert not [text for text in (key, OWN_KEY, "a private matter") if text.encode() in stored]


@pytest.mark.slow
def test_client_that_leaves_before_the_first_token_is_counted_for_an_estimate_of_its_prompt(team):
    key = new_key(team, "impatient")
    body = body_for("chat", [user("x" * 393, "Slowly.")], 5, model="m", stream=True)
    with team.http.stream("POST", PATHS["chat"], json=body, headers=bearer(key)) as response:
        assert response.is_success
    assert eventually(lambda: reported(team, key="impatient")) == Counter(requests=1, prompt_tokens=100)
