"""The proxy does to a link what the tests that use it say that it does."""

import socket
import time

import pytest

from tests.support.proxy import BACK, OUT, Proxy


@pytest.fixture
def link():
    with socket.create_server(("127.0.0.2", 0)) as listener:
        port, ends = listener.getsockname()[1], []

        def connect():
            ends.extend([socket.create_connection(("127.0.0.3", port), 10), listener.accept()[0]])
            ends[-1].settimeout(10)
            return ends[-2:]

        with Proxy("127.0.0.3", "127.0.0.2", [port]) as proxy:
            yield proxy, connect
        for end in ends:
            end.close()


def passes(sender, receiver):
    sender.sendall(b"word")
    return receiver.recv(4) == b"word"


def is_silent(end):
    end.settimeout(0.05)
    try:
        end.recv(1)
    except TimeoutError:
        return True
    finally:
        end.settimeout(10)


def test_a_frozen_direction_holds_data_and_the_close_until_it_heals(link):
    proxy, connect = link
    caller, callee = connect()
    proxy.freeze(OUT)
    assert passes(callee, caller)
    caller.sendall(b"late")
    caller.close()
    assert is_silent(callee)
    proxy.heal()
    assert [callee.recv(4), callee.recv(4)] == [b"late", b""]
    assert proxy.recorded() == [b"late", b"word"]


def test_a_cut_in_one_direction_leaves_the_other_end_half_open(link):
    proxy, connect = link
    caller, callee = connect()
    assert passes(caller, callee)
    proxy.cut(BACK)
    with pytest.raises(ConnectionResetError):
        caller.recv(1)
    assert is_silent(callee)
    proxy.refuse()
    with pytest.raises(ConnectionRefusedError):
        connect()
    proxy.heal()
    assert passes(*connect())


def test_a_forgotten_connection_stays_silent_and_a_slow_one_is_late(link):
    proxy, connect = link
    caller, callee = connect()
    proxy.forget()
    caller.sendall(b"lost")
    assert is_silent(callee)
    proxy.slow(delay=0.1)
    began = time.monotonic()
    assert passes(*connect())
    assert time.monotonic() - began >= 0.1
