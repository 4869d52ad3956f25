import asyncio
import base64
from urllib.parse import quote

import pytest

from tests.support.web import web_server
from vlplat.media import fetch
from vlplat.protocol.errors import VlplatError

DATA = bytes(range(256))
TEXT = base64.b64encode(DATA).decode()


def get(url, **options):
    return asyncio.run(fetch.Fetcher(**options).fetch(url, "part"))


@pytest.fixture
def host():
    def answer(exchange):
        if exchange.path == "/stalls":
            exchange.reply(200, b"x", length=100)
            return exchange.stall()
        targets = {"/moved": "/file", "/loop": "/loop", "/to-file": "file:///picture.png"}
        if exchange.path in targets:
            return exchange.reply(302, Location=targets[exchange.path])
        return exchange.reply(200, DATA) if exchange.path == "/file" else exchange.reply(403)

    with web_server(answer) as server:
        yield server


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.rstrip("="),
        base64.encodebytes(DATA).decode(),
        base64.urlsafe_b64encode(DATA).decode(),
        quote(TEXT),
    ],
    ids=["plain", "unpadded", "lines", "url-safe", "escaped"],
)
def test_spellings_of_base64(text):
    assert get(text) == get(f"data:image/jpg;base64,{text}") == DATA


@pytest.mark.parametrize(
    ("url", "message"), [("data:image/png;base64,@@", "not valid base64"), ("/data/a.jpg", "reads no paths")]
)
def test_what_is_not_base64_is_refused(url, message):
    with pytest.raises(VlplatError, match=message):
        get(url)


def test_addresses_are_classified():
    private = ["127.0.0.1", "10.1.2.3", "192.168.0.1", "169.254.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1"]
    private += ["::1", "fe80::1", "fd00::1", "::ffff:127.0.0.1", "64:ff9b::a00:1", "2002:7f00:1::"]
    assert not any(map(fetch.is_public, private))
    assert all(map(fetch.is_public, ["93.184.216.34", "2606:2800:220:1::1"]))


def test_private_address_is_refused_without_being_contacted(host):
    with pytest.raises(VlplatError, match="--allow-private-urls"):
        get(f"http://localhost:{host.server_port}/file")
    assert host.paths == []


def test_redirect_is_followed_and_checked_again(host, monkeypatch):
    assert get(f"{host.url}/moved", allow_private=True) == DATA
    verdicts = iter([True, False])
    monkeypatch.setattr(fetch, "is_public", lambda _: next(verdicts))
    with pytest.raises(VlplatError, match="private address"):
        get(f"{host.url}/moved")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/secret", "answered 403"),
        ("/stalls", "within 1 s"),
        ("/loop", "redirected more than"),
        ("/to-file", "valid http"),
        ("/file", "is over"),
    ],
)
def test_failing_host_gives_a_400(host, monkeypatch, path, message):
    monkeypatch.setattr(fetch, "MAX_BYTES", 100)
    with pytest.raises(VlplatError, match=message) as refusal:
        get(host.url + path, allow_private=True, deadline=1)
    assert (refusal.value.status, refusal.value.param) == (400, "part")
