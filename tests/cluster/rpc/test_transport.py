"""Connections between processes, through real sockets: who is let in, and what a stranger can do."""

import asyncio
import gc
import logging
import pickle
import random
import socket
import ssl
import struct
import tempfile
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.proxy import Proxy
from tests.support.server import free_port
from vlplat.cluster.rpc import transport
from vlplat.cluster.rpc.actors import Peer, PeerAbsentError, PeerForeignError, PeerGoneError, actor_pool
from vlplat.cluster.rpc.certificates import derive_ca_key, make_contexts

OURS, THEIRS = bytes(32), bytes(range(32))


class Echo:
    async def echo(self, value):
        return value

    async def sleep(self, seconds):
        await asyncio.sleep(seconds)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def frame(path):
    header = pickle.dumps(Touch(path))
    return struct.pack("<BQH", 1, len(header), 0) + header


@asynccontextmanager
async def member(monkeypatch):
    """Gives a peer in this process, by a name that sends its calls through a socket."""

    monkeypatch.setenv("VLPLAT_CLUSTER_CA_KEY", OURS.hex())
    transport.inherit_membership()
    async with actor_pool("127.0.0.1") as pool:
        await pool.serve("echo", Echo())
        try:
            yield Peer(f"localhost:{pool.port}", "echo"), pool.port
        finally:
            for client in transport._router()._clients.values():
                await client.close()
            await asyncio.sleep(0.01)


def test_a_token_gives_the_same_key_in_every_release():
    key = derive_ca_key("sixteen letters!")
    assert key.hex() == "79633c35d2b1e70b6b40030aabb815fe100bcae4ec0e4f8faab79920bff6cebf"


def test_messages_of_any_size_arrive_whole_side_by_side_and_a_short_one_is_one_write(monkeypatch):
    rng = random.Random(0)
    values = [
        [rng.randbytes(int(2 ** rng.uniform(0, 21))) for _ in range(rng.randrange(4))] for _ in range(30)
    ]

    async def main():
        async with member(monkeypatch) as (peer, _):
            assert await asyncio.gather(*(peer.call(Echo.echo, v, seconds=60) for v in values)) == values
            [client] = transport._router()._clients.values()
            writer = client.channel.writer
            assert writer.get_extra_info("ssl_object").version() == "TLSv1.3"
            with patch.object(writer, "write", wraps=writer.write) as write:
                await peer.call(Echo.echo, [b"token", "text"])
            assert write.call_count == 1

    asyncio.run(main())


def test_strangers_pickles_are_never_read_and_they_leave_nothing_in_the_log(monkeypatch, tmp_path, caplog):
    def send(port, context, data):
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 30) as plain:
            end = context.wrap_socket(plain) if context else plain
            with end:
                end.sendall(data)
                end.shutdown(socket.SHUT_WR)
                while end.recv(4096):
                    pass

    no_certificate, foreign = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), make_contexts(THEIRS).client
    for context in (no_certificate, foreign):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE

    async def main():
        async with member(monkeypatch) as (peer, port):
            for context in (None, no_certificate, foreign):
                for data in (frame(tmp_path / "stranger"), b"", b"GET / HTTP/1.1\r\n\r\n"):
                    await asyncio.to_thread(send, port, context, data)
            assert await peer.call(Echo.echo, 1) == 1
            assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
            await asyncio.to_thread(send, port, make_contexts(OURS).client, frame(tmp_path / "member"))

    asyncio.run(main())
    assert [path.name for path in tmp_path.iterdir()] == ["member"]


def test_listener_with_another_token_is_sent_nothing(monkeypatch):
    accepted, foreign = [], make_contexts(THEIRS).server
    foreign.verify_mode = ssl.CERT_NONE

    async def main():
        server = await asyncio.start_server(lambda *ends: accepted.append(ends), "127.0.0.1", ssl=foreign)
        async with server, member(monkeypatch):
            address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            with pytest.raises(PeerForeignError, match="another token"):
                await Peer(address, "echo").call(Echo.echo, "a prompt")

    asyncio.run(main())
    assert accepted == []


def test_bytes_that_come_before_a_good_handshake_are_never_read(monkeypatch, tmp_path):
    async def copy(reader, writer):
        with suppress(OSError), closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)

    async def main():
        async with member(monkeypatch) as (_, port):

            async def relay(reader, writer):
                writer.write(frame(tmp_path / "early"))
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
                await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

            async with await asyncio.start_server(relay, "127.0.0.1") as server:
                peer = Peer(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", "echo")
                [outcome] = await asyncio.gather(peer.call(Echo.echo, 1), return_exceptions=True)
                assert (list(tmp_path.iterdir()), type(outcome)) == ([], PeerAbsentError)

    asyncio.run(main())


def test_frozen_handshakes_hold_up_no_other_call(monkeypatch):
    async def main():
        async with member(monkeypatch) as (peer, port):
            with (
                socket.create_server(("127.0.0.1", 0)) as mute,
                socket.create_connection(("127.0.0.1", port)),
            ):
                frozen = Peer(f"127.0.0.1:{mute.getsockname()[1]}", "echo")
                waiting = asyncio.create_task(frozen.call(Echo.echo, 1, seconds=None))
                with pytest.raises(PeerAbsentError):
                    await frozen.call(Echo.echo, 1, seconds=0.05)
                assert await peer.call(Echo.echo, 2) == 2
                assert not waiting.done()
            with pytest.raises(PeerAbsentError):
                await waiting

    asyncio.run(main())


def test_cut_connection_fails_its_call_and_the_next_call_makes_another(monkeypatch, caplog):
    async def main():
        async with member(monkeypatch) as (_, port):
            with Proxy("127.0.0.1", "127.0.0.1", {(front := free_port()): port}) as proxy:
                peer = Peer(f"127.0.0.1:{front}", "echo")
                await peer.call(Echo.echo, 1)
                proxy.freeze()
                call = asyncio.create_task(peer.call(Echo.echo, bytes(2**24), seconds=None))
                await asyncio.sleep(0.05)
                proxy.cut()
                with pytest.raises(PeerGoneError):
                    await call
                proxy.heal()
                assert await peer.call(Echo.echo, 2) == 2

    asyncio.run(main())
    gc.collect()  # an error that nobody read is logged only now
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_slow_call_is_not_taken_for_a_dead_link_and_ends_no_other(monkeypatch):
    monkeypatch.setattr("vlplat.cluster.rpc.actors._LEAST_SILENCE", 0.1)

    async def main():
        async with member(monkeypatch) as (peer, _):
            await peer.call(Echo.echo, 1)
            patient = asyncio.create_task(peer.call(Echo.sleep, 1.2, seconds=60))
            with pytest.raises(PeerGoneError, match="no answer"):
                await peer.call(Echo.sleep, 1.2, seconds=1)
            await patient

    asyncio.run(main())


def test_key_is_on_disk_only_encrypted_and_only_while_it_is_loaded(monkeypatch, tmp_path):
    seen, load = [], ssl.SSLContext.load_cert_chain

    def look_and_load(context, path, **options):
        seen.append(path.read_text())
        load(context, path, **options)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(ssl.SSLContext, "load_cert_chain", look_and_load)
    make_contexts(OURS)
    assert [("BEGIN ENCRYPTED PRIVATE" in text, "BEGIN PRIVATE" in text) for text in seen] == [
        (True, False)
    ] * 2
    assert list(tmp_path.iterdir()) == []
