"""Decoding in small, killable processes, so that a codec's crash or hang costs one request and no model."""

import pickle
import queue
import subprocess
import sys
import threading

from PIL import Image

from vlplat import system
from vlplat.media.decode import UndecodableError, decode
from vlplat.protocol.chat import ImagePart
from vlplat.protocol.errors import VlplatError


class DecoderPool:
    """Thread-safe. A process starts when first needed, and again after it dies."""

    def __init__(self, size: int, deadline: float = 60.0) -> None:
        self._deadline = deadline
        self._idle: queue.LifoQueue[subprocess.Popen[bytes] | None] = queue.LifoQueue()
        for _ in range(size):
            self._idle.put(None)

    def decode(self, image: ImagePart) -> Image.Image:
        process = self._idle.get()
        try:
            if process is None or process.poll() is not None:
                _end(process)
                command = system.python_module(__name__)
                process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            result = self._ask(process, image.data)
        finally:
            self._idle.put(process)
        if isinstance(result, str):
            raise VlplatError(f"The image at {image.param} {result}", 400, "invalid_image", image.param)
        return result

    def close(self) -> None:
        while not self._idle.empty():
            _end(self._idle.get())

    def _ask(self, process: subprocess.Popen[bytes], data: bytes) -> Image.Image | str:
        assert process.stdin and process.stdout
        timer = threading.Timer(self._deadline, process.kill)
        timer.start()
        try:
            pickle.dump(data, process.stdin)
            process.stdin.flush()
            result: Image.Image | str = pickle.load(process.stdout)
            return result
        except (OSError, EOFError, pickle.UnpicklingError):
            _end(process)
            return f"crashed its decoder, or took it over {self._deadline:g} s. Save it again as JPEG or PNG."
        finally:
            timer.cancel()


def _end(process: subprocess.Popen[bytes] | None) -> None:
    if process is not None and process.stdout and not process.stdout.closed:
        process.kill()
        process.communicate()


def _serve() -> None:
    system.follow_parent()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        data = pickle.load(sys.stdin.buffer)
        try:
            result: Image.Image | str = decode(data)
        except UndecodableError as error:
            result = str(error)
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        del data, result  # an idle decoder holds no picture


if __name__ == "__main__":
    _serve()
