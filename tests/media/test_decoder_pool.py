import signal
import sys
import threading
from contextlib import closing

import psutil
import pytest

from tests.support.photos import photo
from tests.support.server import eventually, has_ended
from vlplat.media.decoder_pool import DecoderPool
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.media import ImagePart

CAT, CUP = photo("chelsea", (60, 40)), photo("coffee", (30, 20))


def size_of(pool, data):
    return pool.submit([(ImagePart.of(data, param="here"), 0)], lambda pictures: pictures[0].image.size)


@pytest.fixture
def frozen():
    """A pool whose one decoder hangs on its next file, and that decoder."""
    pool, before = DecoderPool(1, deadline=4), set(psutil.Process().children())
    assert size_of(pool, CAT).result() == (60, 40)
    [decoder] = set(psutil.Process().children()) - before
    decoder.send_signal(signal.SIGSTOP)
    yield pool, decoder
    pool.close()
    assert set(psutil.Process().children()) <= before


def test_hung_decoder_costs_one_request_and_holds_up_no_other(frozen):
    pool, decoder = frozen
    hung = size_of(pool, CUP)
    assert size_of(pool, photo("rocket", (20, 20))).result() == (20, 20)
    with pytest.raises(VlplatError, match=r"The image at here .* over 4 s"):
        hung.result()
    assert has_ended(decoder)


def test_crashed_decoder_costs_one_request(frozen):
    pool, decoder = frozen
    doomed = size_of(pool, CUP)
    eventually(lambda: not pool._idle)
    decoder.kill()
    with pytest.raises(VlplatError, match="crashed its decoder"):
        doomed.result()
    assert size_of(pool, CUP).result() == (30, 20)


def test_cancelling_ends_the_decoder(frozen):
    pool, decoder = frozen
    unwanted = size_of(pool, CUP)
    eventually(lambda: not pool._idle)
    assert unwanted.cancel()
    eventually(lambda: has_ended(decoder), 3)


def test_small_file_does_not_wait_while_a_large_one_is_processed():
    with closing(DecoderPool(1)) as pool:
        served = threading.Event()
        large = pool.submit([(ImagePart.of(CAT + bytes(2**20)), 0)], lambda _: served.wait(10))
        assert size_of(pool, CUP).result() == (30, 20)
        served.set()
        assert large.result()


def test_file_is_not_taken_for_slow_because_its_decoder_had_to_start(monkeypatch):
    monkeypatch.setattr("vlplat.media.decoder_pool.QUICK_SECONDS", 0.6)
    late = "import runpy, time; time.sleep(0.8); runpy.run_module('vlplat.media.decode', run_name='__main__')"
    monkeypatch.setattr("vlplat.system.python_module", lambda _: [sys.executable, "-c", late])
    with closing(DecoderPool(1)) as pool:
        lane = pool.submit([(ImagePart.of(CUP), 0)], lambda _: threading.current_thread().name)
        assert "slow" not in lane.result()
