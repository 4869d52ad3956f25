"""A backend with no torch, whose answer is the request as a replica gets it."""

import json
import shutil
from dataclasses import replace

from vlplat.protocol import features
from vlplat.protocol.chat import CallPiece, Delta, Finished, Token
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
    def __init__(self, folder, options):
        super().__init__(folder, options)
        supports = [*features.OF_REQUESTS, *(features.OF_LAUNCHES.keys() - {"tp"})]
        self.footprint = self.footprint.model_copy(update={"batches": True, "supports": supports})

    def load(self, name, plan, emit):
        return Model(plan, emit, resumes=False)


class Model(weightless.Model):
    async def _answer(self, request):
        if request.sampling.seed > 2**20:  # the gateway drew it
            request = replace(request, sampling=replace(request.sampling, seed=None))
        text = json.dumps(f"{replace(request, id='')!r} [0, 0, 500, 500]")  # a file is in it by its hash
        calls = (CallPiece(0, request.tools.allowed[0].name, "{}"),) if request.tools.allowed else ()
        token, frame = Token(0, b"a", -1.0), BoxFrame(0, 0, 8, 8, (1000, 1000))
        seen = tuple(Seen(part.param, None, (), (8, 8), (8, 8), 1, frame) for part in request.media)
        delta, end = Delta(text, (token,), (token,), calls=calls), Finished("stop", 1, 0, 0, 1, seen=seen)
        self._emit([(request.id, delta), (request.id, end)])
