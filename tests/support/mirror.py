"""A backend with no torch, whose answer is the request as a replica gets it."""

import json
import shutil
from dataclasses import replace

from vlplat.protocol import features
from vlplat.protocol.chat import CallPiece, Delta, Finished, Token, TokenCount
from vlplat.protocol.media import BoxFrame, Seen

try:
    import weightless
except ImportError:  # in the tests' own process
    from tests.support import weightless


def install(folder):
    """Gives a folder for PYTHONPATH, which is a checkpoint too."""
    shutil.copy(__file__, weightless.install(folder))
    with (folder / "weightless-1.dist-info" / "entry_points.txt").open("a") as file:
        file.write("mirror = mirror:Mirror\n")
    return folder


class Mirror(weightless.Weightless):
    supports = frozenset({*features.OF_REQUESTS, *features.OF_DECODING, *features.OF_LAUNCHES} - {"tp"})
    resumes = False

    def measure(self, config):
        return super().measure(config).model_copy(update={"batches": True})

    async def count(self, request):
        return TokenCount(1, _seen(request))

    async def generate(self, request):
        if request.sampling.seed > 2**20:  # the gateway drew it
            request = replace(request, sampling=replace(request.sampling, seed=None))
        text = json.dumps(f"{replace(request, id='')!r} [0, 0, 500, 500]")  # a file is in it by its hash
        calls = (CallPiece(0, request.tools.allowed[0].name, "{}"),) if request.tools.allowed else ()
        token = Token(0, b"a", -1.0)
        yield Delta(text, (token,), (token,), calls=calls)
        yield Finished("stop", 1, 0, 0, 1, seen=_seen(request))


def _seen(request):
    frame = BoxFrame(0, 0, 8, 8, (1000, 1000))
    return tuple(Seen(part.param, None, (), (8, 8), (8, 8), 1, frame) for part in request.media)
