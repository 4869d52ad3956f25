"""What a dialect gets from below, shown with one that does nothing but parse and encode."""

import json
import signal
import subprocess
import sys

import anthropic
import pytest
from anthropic.types import ErrorResponse

from tests.support import plain_dialect, weightless
from tests.support.cluster import Cluster, send
from tests.support.dialects import PATHS, Answer, OpenStream, body_for
from tests.support.server import eventually
from vlplat.protocol import limits


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("dialect"), VLPLAT_API_KEY="sesame") as cluster:
        command = [sys.executable, "-P", plain_dialect.__file__, "serve"]
        with subprocess.Popen(command, env=cluster.site.environment) as server:
            try:
                eventually(cluster.site.is_up, 60)
                cluster.launch()
                yield cluster
            finally:
                server.terminate()


def ask(cluster, **fields):
    return cluster.site.http.post("/plain", json={"model": "m", "prompt": "Hi"} | fields)


def stream(cluster, prompt, model="m"):
    body = {"model": model, "prompt": prompt, "live": True}
    with cluster.site.http.stream("POST", "/plain", json=body) as response:
        yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


def ended(cluster, outcome):
    series = f'vlplat_requests_total{{model="m",outcome="{outcome}"}} '
    lines = cluster.site.http.get("/metrics").text.splitlines()
    return sum(float(line.removeprefix(series)) for line in lines if line.startswith(series))


def test_whole_reply_has_its_id_and_is_counted(cluster):
    before, response = ended(cluster, "length"), ask(cluster)
    assert response.json() == {"answer": weightless.expected_text("Hi", 10)}
    assert response.headers["x-request-id"].startswith("plain-")
    eventually(lambda: ended(cluster, "length") == before + 1)


def test_stream_outlives_its_replica(cluster):
    [pid], events = cluster.ready(1), stream(cluster, "Deadlock.")  # which stops after three words
    begun = [next(events) for _ in range(4)]
    send(pid, signal.SIGKILL)
    text = weightless.expected_text("Deadlock.", 10)
    words = [{"more": f"{word} "} for word in text.split()]
    assert [*begun, *events] == ["begin", *words, {"because": "length"}, {"answer": text}]


@pytest.mark.slow
def test_quiet_stream_is_kept_alive(cluster):
    assert "\n: keep-alive\n\n" in ask(cluster, prompt="Slowly.", live=True).text


def test_client_that_leaves_cancels_its_request(cluster):
    events = stream(cluster, "Deadlock.")
    assert next(events) == "begin"
    events.close()
    eventually(lambda: ended(cluster, "abandoned") == 1 and not cluster.replicas()[0]["stats"]["open"])


def begun_in_each_api(cluster):
    turns = [{"role": "user", "content": [{"type": "text", "text": "Deadlock."}]}]
    return [OpenStream(cluster.site, api, body_for(api, turns, 10, model="m")) for api in PATHS]


def test_streams_of_every_api_outlive_their_replica(cluster):
    [pid], streams, before = cluster.ready(1), begun_in_each_api(cluster), ended(cluster, "length")
    send(pid, signal.SIGKILL)
    expected = Answer(weightless.expected_text("Deadlock.", 10), [], "length", 1, 10)
    assert [stream.finish() for stream in streams] == [expected] * 3
    eventually(lambda: ended(cluster, "length") == before + 3)


def test_every_api_needs_the_key_and_is_cancelled_by_leaving(cluster):
    for path in (*PATHS.values(), "/v1/messages/count_tokens"):
        assert cluster.site.http.post(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
    before = ended(cluster, "abandoned")
    for stream in begun_in_each_api(cluster):
        stream.response.close()
    eventually(
        lambda: ended(cluster, "abandoned") == before + 3 and not cluster.replicas()[0]["stats"]["open"]
    )


def test_failure_in_mid_stream_is_its_last_event(cluster, tmp_path):
    cluster.site.launch(weightless.install(tmp_path, resumes=False), "brief", backend="weightless")
    [begin, *_, last] = stream(cluster, "Poison.", "brief")  # which kills its process after three words
    assert (begin, last) == ("begin", {"problem": "replica_lost", "at": None})


def test_fault_of_the_gateways_own_in_mid_stream_is_its_last_event_too(cluster):
    [begin, *_, last] = stream(cluster, "Bug.")
    assert (begin, last) == ("begin", {"problem": "internal_error", "at": None})
    eventually(lambda: ended(cluster, "internal_error") == 1)


@pytest.mark.parametrize(
    ("fields", "status", "code", "param"),
    [
        ({"colour": "red"}, 400, "unsupported_parameter", "colour"),
        ({"model": "absent", "live": True}, 404, "model_not_found", "model"),
        ({"image": "data:image/png;base64,%"}, 400, "invalid_image", "image"),
    ],
)
def test_refusal_has_its_shape(cluster, fields, status, code, param):
    response = ask(cluster, **fields)
    assert (response.status_code, response.json()) == (status, {"problem": code, "at": param})


def test_text_that_no_context_holds_is_refused_by_the_gateway(cluster):
    response = ask(cluster, prompt="a" * (limits.TEXT_CHARACTERS + 1))  # this backend would answer it
    assert response.json()["problem"] == "context_length_exceeded"
    eventually(lambda: ended(cluster, "context_length_exceeded") == 1)


def test_error_before_its_route_runs_has_its_shape(cluster):
    http, wrong = cluster.site.http, {"Authorization": "Bearer wrong"}
    assert http.post("/plain", headers=wrong).json() == {"problem": "invalid_api_key", "at": None}
    assert http.get("/plain").json() == {"problem": "unknown_route", "at": None}
    assert http.post("/v1/chat/completions", headers=wrong).json()["error"]["code"] == "invalid_api_key"


def test_anthropics_client_sends_its_key_in_its_own_header_and_reads_the_refusals(cluster):
    def count(key, model="m"):
        with anthropic.Anthropic(base_url=cluster.site.url, api_key=key) as client:
            return client.messages.count_tokens(model=model, messages=[{"role": "user", "content": "Hi"}])

    assert count("sesame").input_tokens == 1
    for bearer, own, status in (("no", "sesame", 200), ("sesame", "no", 200), ("no", "", 401)):
        headers = {"Authorization": f"Bearer {bearer}", "x-api-key": own}
        assert cluster.site.http.get("/v1/models", headers=headers).status_code == status
    for arguments, kind in ((["no"], "authentication_error"), (["sesame", "absent"], "not_found_error")):
        with pytest.raises(anthropic.APIStatusError) as refused:
            count(*arguments)
        assert ErrorResponse.model_validate(refused.value.body).error.type == kind
