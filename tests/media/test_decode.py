import os
import signal

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.support.photos import encoded, photo
from tests.support.server import has_ended
from vlplat.media.decode import UndecodableError, decode
from vlplat.media.decoder_pool import DecoderPool
from vlplat.protocol.chat import ImagePart
from vlplat.protocol.errors import VlplatError

CAT = photo("chelsea", (60, 40))


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = decode(CAT)
    assert decode(encoded(upright.rotate(90, expand=True), exif=exif)).tobytes() == upright.tobytes()


@pytest.mark.parametrize(
    ("picture", "kind", "colour"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 0)), "PNG", (255, 255, 255)),
        (Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), "PNG", (100, 100, 100)),
        (Image.new("F", (8, 8), 0.2), "TIFF", (51, 51, 51)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
    ],
)
def test_colour_modes_look_as_a_viewer_shows_them(picture, kind, colour):
    assert decode(encoded(picture, kind)).getpixel((0, 0)) == colour


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (300, 3), (5, 1093), (60_000, 1)])
def test_tiny_and_thin_pictures_are_made_acceptable(size):
    picture = decode(encoded(Image.new("RGB", size, "red")))
    assert min(picture.size) >= 4
    assert max(picture.size) <= 100 * min(picture.size)
    assert picture.getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "known format"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "known format"),
        (encoded(decode(CAT), "JPEG")[:-128], "damaged"),
        (encoded(Image.new("1", (12_000, 12_000))), "megapixels"),
        (encoded(Image.new("1", (20_000, 20_000))), "megapixels"),
    ],
    ids=["empty", "postscript", "truncated", "large", "huge"],
)
def test_bad_file_is_refused(data, message):
    with pytest.raises(UndecodableError, match=message):
        decode(data)


def test_hung_decoder_costs_one_request():
    pool, before = DecoderPool(1, deadline=3), set(psutil.Process().children())
    assert pool.decode(ImagePart.of(CAT)).size == (60, 40)
    [decoder] = set(psutil.Process().children()) - before
    os.kill(decoder.pid, signal.SIGSTOP)
    with pytest.raises(VlplatError, match=r"The image at here .* over 3 s"):
        pool.decode(ImagePart.of(photo("coffee"), param="here"))
    assert has_ended(decoder)
    assert pool.decode(ImagePart.of(CAT)).size == (60, 40)
    pool.close()
    assert set(psutil.Process().children()) == before
