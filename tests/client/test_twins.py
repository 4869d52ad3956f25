"""What `Client` and `AsyncClient` must both do, against a server with no weights."""

import email.utils
import io
import json
import os
import pty
import re
import subprocess
import sys
import time

import httpx
import pytest

import vlplat
from tests.support import weightless
from tests.support.server import Site, eventually
from tests.support.twins import KINDS, connected
from tests.support.web import web_server
from tests.support.weightless import expected_text


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    return weightless.install(tmp_path_factory.mktemp("plugin"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, plugin):
    path = os.pathsep.join(filter(None, [str(plugin), os.environ.get("PYTHONPATH")]))
    with (
        Site(tmp_path_factory.mktemp("home"), PYTHONPATH=path, VLPLAT_API_KEY="sesame") as site,
        site.serving(),
    ):
        site.launch(plugin, "m", backend="weightless", max_queue=8)
        yield site


@pytest.fixture(params=KINDS)
def client(request, server):
    with connected(request.param, server.url, "sesame") as client:
        yield client


def test_requests_run_together_and_return_in_order(client, server):
    requests = [{"prompt": f"Q{index}", "max_tokens": 30 - 5 * index} for index in range(5)]
    texts = [reply.text for reply in client.chat_many("m", [*requests, "Last"], max_tokens=2)]
    assert texts == [*(expected_text(*request.values()) for request in requests), expected_text("Last", 2)]


def test_more_requests_than_the_queue_holds_are_all_answered(client, server):
    def refused():
        found = re.search(r'outcome="queue_full"\} (\d+)', client.metrics())
        return int(found[1]) if found else 0

    before = refused()
    replies = client.chat_many("m", map(str, range(16)), max_tokens=40)
    assert [reply.text for reply in replies] == [expected_text(index, 40) for index in range(16)]
    assert refused() > before  # which also shows that they were open at once


def test_failed_request_is_raised_or_takes_its_place(client):
    requests = ["One", {"prompt": "Two", "images": ["absent.png"]}, "Three"]
    one, two, three = client.chat_many("m", requests, return_errors=True, max_tokens=1)
    assert (one.text, two.code, three.text) == (
        expected_text("One", 1),
        "invalid_image",
        expected_text("Three", 1),
    )
    with pytest.raises(vlplat.InvalidRequestError, match=r"absent\.png"):
        client.chat_many("m", requests, max_tokens=1)
    with pytest.raises(vlplat.InvalidRequestError, match=r'requests\[1\] has no "prompt"'):
        client.chat_many("m", ["One", {"text": "Two"}])


def test_conversation_keeps_what_was_answered_and_resets(client):
    talk = client.conversation("m", max_tokens=3)
    talk.chat("One")
    with pytest.raises(vlplat.InvalidRequestError):
        talk.chat("Refused", temperature=-1)
    streamed = "".join(talk.stream("Two"))
    pieces = talk.stream("Three", max_tokens=500)
    begun = next(pieces)
    said = ["One", expected_text("One", 3), "Two", streamed, "Three", begun]
    assert [message["content"] for message in talk.messages] == said
    talk.reset()
    next(pieces)
    pieces.close()
    talk.chat("Four")
    assert [message["content"] for message in talk.messages] == ["Four", expected_text("Four", 3)]
    eventually(lambda: not client.replicas("m")[0].stats["requests"], 5)


def test_errors_have_types(client, server, tmp_path):
    with pytest.raises(vlplat.NotFoundError):
        client.scale("absent", 2)
    with pytest.raises(vlplat.InvalidRequestError, match="replicas"):
        client.scale("m", 0)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(vlplat.LaunchError, match=r"config\.json"):
        client.launch(tmp_path)
    with vlplat.Client(server.url, "wrong") as stranger, pytest.raises(vlplat.AccessError):
        stranger.list_models()


@pytest.mark.parametrize("kind", KINDS)
def test_busy_server_is_asked_again_when_it_says(kind):
    def answer(exchange):
        times.append(time.monotonic())
        status, after = next(script)
        error = {"error": {"message": "Full.", "code": "queue_full", "param": None}}
        exchange.reply(
            status, json.dumps(error if after else {"auth": True}).encode(), Retry_After=after or ""
        )

    past = email.utils.formatdate(0, usegmt=True)
    with web_server(answer) as web, connected(kind, web.url, max_retries=2) as client:
        times, script = [], iter([(429, "0.4"), (503, past), (200, None)])
        assert client.needs_key()
        assert times[1] - times[0] >= 0.4
        for refusals, raised in [
            ([(503, "0")] * 3, vlplat.BusyError),
            ([(429, "86400")], vlplat.BusyError),
            ([(500, "0")], vlplat.ServerError),
        ]:
            times, script = [], iter(refusals)
            with pytest.raises(raised, match="Full"):
                client.needs_key()
            assert len(times) == len(refusals)


@pytest.mark.parametrize("kind", KINDS)
def test_waits_for_a_keys_limit_use_no_retry_and_end_when_they_add_up(kind, monkeypatch):
    """Under --concurrency each is short, so a call behind its own program's open stream would never end."""

    def answer(exchange):
        asked.append(exchange)
        error = {"error": {"message": "Limited.", "code": "rate_limit_exceeded", "param": None}}
        exchange.reply(429 if len(asked) < 9 else 500, json.dumps(error).encode(), Retry_After="0.01")

    asked = []
    monkeypatch.setattr("vlplat.client.steps._LONGEST_PAUSE", 0.045)
    with web_server(answer) as web, connected(kind, web.url, max_retries=1) as client:
        with pytest.raises(vlplat.BusyError, match="Limited"):
            client.needs_key()
        assert len(asked) == 5


@pytest.mark.parametrize("kind", KINDS)
def test_other_server_and_broken_stream_are_named(kind):
    begun = b'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n'
    with web_server(lambda exchange: exchange.reply(200, begun)) as web, connected(kind, web.url) as client:
        for call in (client.list_models, lambda: client.chat("m", "Hi")):
            with pytest.raises(vlplat.ServerError, match="not as vlplat does"):
                call()
        with pytest.raises(vlplat.UnreachableError, match="mid-answer"):
            list(client.stream("m", "Hi"))
    with (
        web_server(lambda exchange: exchange.stall()) as web,
        connected(kind, web.url, timeout=0.2) as client,
        pytest.raises(vlplat.UnreachableError, match="timeout"),
    ):
        client.health()


def test_launch_shows_a_bar_on_a_terminal_and_nothing_elsewhere(server, plugin):
    arguments = f"{str(plugin)!r}, name='m', backend='weightless', max_queue=8"
    code = f"from vlplat import Client; Client().launch({arguments})"
    command, environment = [sys.executable, "-c", code], server.environment | {"TERM": "xterm"}
    ours, theirs = pty.openpty()
    try:
        subprocess.run(command, env=environment, stderr=theirs, check=True)
        assert b"m: ready" in os.read(ours, 65536)
    finally:
        os.close(ours)
        os.close(theirs)
    assert subprocess.run(command, env=environment, capture_output=True, check=True).stderr == b""


def test_every_route_has_a_call(server, plugin, monkeypatch):
    """It ends with `shutdown`, and so comes last."""
    routes = server.http.get("/openapi.json").json()["paths"]
    described = {(method.upper(), path) for path in routes for method in routes[path]}
    dialects = "completions", "responses", "messages", "messages/count_tokens"  # for other people's clients
    described -= {("POST", f"/v1/{path}") for path in dialects}
    called, send = set(), httpx.AsyncClient.send

    def record(self, request, **options):
        path = re.sub(r"(/v1/(models|keys|workers))/[^/]+", r"\1/{name}", request.url.path)
        called.add((request.method, path))
        return send(self, request, **options)

    monkeypatch.setattr(httpx.AsyncClient, "send", record)
    with connected(vlplat.AsyncClient, server.url, "sesame") as client:
        assert client.health().service == "vlplat" and client.needs_key()
        assert "qwen-vl" in [entry.alias for entry in client.catalogue().models]
        assert client.plan(plugin, backend="weightless").fits
        assert not client.is_ready("n #1")
        stages = []
        model = client.launch(plugin, name="n #1", backend="weightless", on_progress=stages.append)
        assert stages[-1] == client.progress(model.id) and model == client.describe(model.id)
        assert model in client.list_models() and client.is_ready(model.id)
        assert client.scale(model.id, 1).ready_replicas == 1
        [worker], [replica] = client.workers(), client.replicas(model.id)
        assert replica.worker == worker.name == client.devices()[0].worker
        assert client.chat(model.id, "Hi", max_tokens=1).text == expected_text("Hi", 1)
        with pytest.raises(vlplat.InvalidRequestError):
            client.count(model.id, "Hi", temperature=-1)
        for name, given in [("inspect", "Hi"), ("tokenize", "Hi"), ("detokenize", [1])]:
            with pytest.raises(vlplat.InvalidRequestError, match=f"/{name} is not supported.* weightless"):
                getattr(client, name)(model.id, given)
        with pytest.raises(vlplat.InvalidRequestError, match="/v1/chat/completions"):
            client.embed(model.id, ["Hi"])
        with pytest.raises(vlplat.InvalidRequestError, match="/v1/chat/completions"):
            client.rerank(model.id, "Hi", ["Ho"])
        assert "Ready" in client.read_logs(model.id, lines=10_000).text
        assert "Ready" in client.logs(model.id) and "vlplat_workers 1" in client.metrics()
        os.kill(replica.pid, 9)
        assert eventually(lambda: [crash for crash in client.crashes() if crash.model == model.id])
        assert "SIGKILL" in [event.exit["signal"] for event in client.events(model.id) if event.exit]
        assert model.id in {row.model for row in client.usage()}
        assert client.update(model.id, max_queue=3).options["max_queue"] == 3
        with pytest.raises(vlplat.NotFoundError):
            client.cancel_update("absent")
        client.terminate(model.id)
        client.apply(io.BytesIO(client.export().encode()), dry_run=True)
        with pytest.raises(vlplat.NotFoundError):
            client.drain("absent")
        client.undrain(worker.name)
        assert client.downloads().downloads == []
        with pytest.raises(vlplat.NotFoundError):
            client.delete_download("acme/absent")
        key = client.create_key("a.b", "admin")
        assert [info.ends_with for info in client.list_keys()] == [key.key[-4:]]
        assert client.update_key(key.name, rpm=5).rpm == 5
        client.revoke_key(key.name, allow_keyless=True)
        assert client.list_keys() == []
        assert server.processes()[0].pid == client.shutdown()
    assert called == described
    eventually(lambda: not server.is_up())
