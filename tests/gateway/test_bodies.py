"""What one request's body may cost the others, and how a refused one is accounted for."""

import asyncio
import json
import socket
import tracemalloc
from contextlib import ExitStack

import pytest
from starlette.requests import Request

from tests.support.server import eventually
from vlplat.gateway.in_flight import ByteReservation, BytesInFlight
from vlplat.gateway.openai.request import ChatBody
from vlplat.gateway.validation import read_body
from vlplat.protocol import limits
from vlplat.protocol.errors import VlplatError

HELLO = {"role": "user", "content": "Hi"}
MIB = 2**20


def metric(site, series):
    lines = site.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vlplat_{series} "))


def test_half_sent_bodies_are_bounded_together_and_small_chats_still_pass(site):
    def status(padding):
        return site.chat("tiny", HELLO, max_tokens=1, user=" " * padding).status_code

    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {255 * MIB}\r\n\r\n"
    with ExitStack() as senders:
        for _ in range(2):
            connection = senders.enter_context(socket.create_connection(("127.0.0.1", site.port)))
            connection.sendall(head.encode() + b" " * (254 * MIB))
        eventually(lambda: status(8 * MIB) == 429)
        assert status(0) == 200
    eventually(lambda: status(8 * MIB) == 200)


@pytest.mark.parametrize("pause", [60, 0.02], ids=["stalls", "drips"])
def test_body_that_stalls_or_drips_is_given_up(monkeypatch, pause):
    async def receive():
        await asyncio.sleep(pause)
        return {"type": "http.request", "body": b" ", "more_body": True}

    monkeypatch.setattr(limits, "BODY_SILENCE_SECONDS", 0.1)
    scope = {"type": "http", "headers": [], "state": {"reservation": ByteReservation(BytesInFlight())}}
    with pytest.raises(VlplatError, match="stopped arriving"):
        asyncio.run(read_body(Request(scope, receive), ChatBody))


def read(data):
    chunks = (data[start : start + MIB] for start in range(0, len(data) + MIB, MIB))

    async def receive():
        chunk = next(chunks)
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    scope = {"type": "http", "headers": [], "state": {"reservation": ByteReservation(BytesInFlight())}}
    return asyncio.run(read_body(Request(scope, receive), ChatBody))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_body_is_read_in_each_of_jsons_encodings(encoding):
    text = json.dumps({"model": "猫", "messages": [HELLO]}, ensure_ascii=False)
    assert read(text.encode(encoding)).model == "猫"


def test_body_in_another_encoding_is_refused_with_the_cause():
    with pytest.raises(VlplatError, match="not valid JSON: 'utf-8' codec can't decode byte 0xe9"):
        read('{"model": "café"}'.encode("latin-1"))


def test_large_body_is_never_held_three_times():
    data = json.dumps({"model": "m", "messages": [HELLO], "user": "a" * 32 * MIB}).encode()
    tracemalloc.start()
    try:
        read(data)
        assert tracemalloc.get_traced_memory()[1] < 2.6 * len(data)
    finally:
        tracemalloc.stop()


def test_refused_body_has_an_id_and_is_counted(site):
    series = 'requests_total{model="tiny",outcome="unsupported_parameter"}'
    before, answers = metric(site, series), metric(site, "answers_total")
    assert site.chat("tiny", HELLO, colour="red").headers["x-request-id"].startswith("chatcmpl-")
    assert site.chat("tiny", HELLO, max_tokens=1).is_success
    assert (metric(site, series), metric(site, "answers_total")) == (before + 1, answers + 1)


@pytest.mark.parametrize("fields", [{"max_tokens": 1}, {"max_tokens": 1, "stream": True}, {"colour": "red"}])
def test_clients_request_id_comes_back(site, fields):
    body, header = json.dumps({"model": "tiny", "messages": [HELLO]} | fields), {"X-Request-Id": "job 7/<a>"}
    for path in ("/v1/chat/completions", "/absent"):
        assert site.http.post(path, content=body, headers=header).headers["x-request-id"] == "job 7/<a>"


def test_key_whose_files_fill_the_gateway_leaves_room_for_anothers():
    in_flight = BytesInFlight()
    ByteReservation(in_flight, "batch").take(limits.BYTES_IN_FLIGHT)
    ByteReservation(in_flight, "chat").take(20 * 2**20)
    with pytest.raises(VlplatError, match="hold all of its"):
        ByteReservation(in_flight, "batch").take(2**20)
