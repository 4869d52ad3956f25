import signal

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
