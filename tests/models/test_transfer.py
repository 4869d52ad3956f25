"""Fetching a file from servers on loopback that misbehave."""

import hashlib
import random
import threading
from dataclasses import replace

import httpx
import pytest

from tests.support.web import web_server
from vlplat.models import transfer
from vlplat.models.transfer import RemoteFile, Transfer, http_client
from vlplat.protocol.errors import VlplatError

DATA = random.Random(0).randbytes(10_000)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(transfer, "_RETRY_WAITS", (0.01, 0.01))


@pytest.fixture
def file(tmp_path):
    digest = hashlib.sha256(DATA).hexdigest()
    return RemoteFile("shard", "", len(DATA), digest, tmp_path / "shard", tmp_path / "partial")


def fetch(answer, *files, headers=None):
    """Returns the first byte that each request asked for, and the progress reports."""
    reports = []
    with web_server(answer) as server, http_client(server.url, headers or {}) as http:
        located = [replace(file, url=f"{server.url}/{file.name}") for file in files]
        Transfer(http, located, lambda *report: reports.append(report)).fetch(file.name for file in files)
    assert all(file.target.read_bytes() == DATA and not file.partial.exists() for file in files)
    return [exchange.first_byte for exchange in server.exchanges], reports


def serve(exchange):
    exchange.send_file(DATA)


def test_progress_starts_from_the_partial_file(file):
    file.partial.write_bytes(DATA[:3000])
    starts, reports = fetch(serve, file)
    assert (starts, reports[0], reports[-1]) == ([3000], (3000, 10_000), (10_000, 10_000))


def test_whole_partial_file_is_checked_and_not_fetched(file):
    file.partial.write_bytes(DATA)
    assert fetch(serve, file)[0] == []


def test_server_that_ignores_range_starts_the_file_again(file, caplog):
    file.partial.write_bytes(DATA[:3000])
    assert fetch(lambda exchange: exchange.reply(200, DATA), file)[0] == [3000]
    assert "cannot resume shard" in caplog.text


def test_connection_may_drop_often_while_it_gains_ground(file):
    starts, _ = fetch(lambda exchange: exchange.send_file(DATA, until=exchange.first_byte + 2000), file)
    assert starts == [0, 2000, 4000, 6000, 8000]


def test_connection_that_gains_no_ground_is_given_up_and_the_partial_kept(file):
    with pytest.raises(VlplatError, match=r"shard broke off at 2,000 .* 2 more tries"):
        fetch(lambda exchange: exchange.reply(200, DATA[:2000], len(DATA)), file)
    assert file.partial.read_bytes() == DATA[:2000]


def test_busy_server_is_asked_again_and_a_refusing_one_is_not(file):
    statuses = [503, 403, 200]
    with pytest.raises(httpx.HTTPStatusError, match="403"):
        fetch(lambda exchange: exchange.reply(statuses.pop(0)), file)


@pytest.mark.parametrize(
    ("content", "starts"), [(bytes(3000), [3000, 0]), (DATA + b"!", [0])], ids=["bytes", "length"]
)
def test_corrupt_partial_is_named_discarded_and_fetched_again(file, caplog, content, starts):
    file.partial.write_bytes(content)
    assert fetch(serve, file)[0] == starts
    assert "partial shard was corrupt" in caplog.text


@pytest.mark.parametrize(
    ("body", "words"),
    [(bytes(10_000), "corrupt .*SHA-256"), (b"Log in", "a file of 6 bytes")],
    ids=["bytes", "page"],
)
def test_wrong_content_is_refused_and_not_kept(file, body, words):
    with pytest.raises(VlplatError, match=words):
        fetch(lambda exchange: exchange.reply(200, body), file)
    assert file.bytes_held() == 0


@pytest.mark.parametrize("header", ["Authorization", "Cookie"])
def test_token_follows_a_redirect_within_the_hub_and_no_further(file, header):
    file.partial.write_bytes(DATA[:3000])
    tokens = []

    def redirect(exchange):
        tokens.append(exchange.headers[header])
        exchange.reply(302, Location="/renamed" if exchange.path == "/shard" else storage.url)

    with web_server(serve) as storage:
        fetch(redirect, file, headers={header: "sesame"})
    assert tokens == ["sesame", "sesame"]
    assert [(seen.headers[header], seen.first_byte) for seen in storage.exchanges] == [(None, 3000)]


def test_files_arrive_at_once_and_a_shared_target_only_once(file, tmp_path):
    both_asked = threading.Barrier(2, timeout=10)

    def answer(exchange):
        both_asked.wait()
        serve(exchange)

    other = replace(file, name="other", target=tmp_path / "other", partial=tmp_path / "other.partial")
    assert fetch(answer, file, replace(file, name="twin"), other)[0] == [0, 0]
