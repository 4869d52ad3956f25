"""Decoding in small, killable processes, so that a codec's crash or hang costs one request and no model."""

import pickle
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

from vlplat import system
from vlplat.fairness import FairThreadPool
from vlplat.media.reader import TextOfPage, UndecodableError
from vlplat.protocol import formats, limits
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.media import MediaFile, VideoPart

Result = TypeVar("Result")
# With a page's index or a frame's second. None asks for the file's MediaInfo.
DecodeRequest = tuple[MediaFile, float | TextOfPage | None]

QUICK_SECONDS = 1.5
_POLL_SECONDS = 0.1
_SMALL_BYTES = 2**19


class _Decoder:
    """It keeps its last file open, so that a document's pages cost one transfer and one parse."""

    def __init__(self) -> None:
        self.open_file: tuple[str, bool] | None = None
        command = system.python_module("vlplat.media.decode")
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, env=system.python_environment(), stdin=pipe, stdout=pipe)
        self._thread = ThreadPoolExecutor(1, "decoder")
        assert self._process.stdout
        self.started = self._thread.submit(self._process.stdout.read, 1)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def submit(self, requests: Sequence[DecodeRequest], enough: int) -> Future[list[Any]]:
        return self._thread.submit(lambda: [self._exchange(*request, enough) for request in requests])

    def end(self) -> None:
        self._process.kill()
        self._thread.shutdown()
        with suppress(OSError):  # what was left unsent
            self._process.communicate()

    def _exchange(self, file: MediaFile, at: float | TextOfPage | None, enough: int) -> Any:
        assert self._process.stdin and self._process.stdout
        key, held, self.open_file = _key(file), self.open_file, None
        try:
            pickle.dump((None if key == held else file.data, key[1], at, enough), self._process.stdin)
            self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._process.kill()
            code = self._process.wait()
            if not self.started.result():
                how = f"{system.describe_exit(code)} as it started"
                message = f"The process that decodes files {how}. `vlplat logs` shows its last words."
                raise VlplatError(message, 500, "internal_error") from None
            raise _refusal(file, "crashed its decoder. Save it again, in a common format.") from None
        if isinstance(reply, UndecodableError):
            raise _refusal(file, str(reply))
        if isinstance(reply, VlplatError):
            raise reply
        self.open_file = key
        return reply


@dataclass
class _Task(Generic[Result]):
    requests: Sequence[DecodeRequest]
    then: Callable[[list[Any]], Result]
    enough: int
    seconds: float
    outcome: Future[Result] = field(default_factory=Future)
    running: tuple[_Decoder, Future[list[Any]]] | None = None

    @property
    def file(self) -> MediaFile:
        return self.requests[0][0]


class DecoderPool:
    """Thread-safe. Small files, large ones and slow work have a thread pool each, and delay no others."""

    def __init__(
        self,
        size: int,
        deadline: float = 60.0,
        start_thread: Callable[[], None] | None = None,
        on_wait: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_wait` is called while a decoder works, which the deadline bounds."""
        self._size, self._deadline, self._on_wait = size, deadline, on_wait
        self._small = FairThreadPool(size, "image", start_thread)
        self._large = FairThreadPool(size, "large-image", start_thread)
        self._slow = FairThreadPool(size, "slow-image", start_thread)
        self._lock = threading.Lock()
        self._idle: list[_Decoder] = []
        self._slow_tasks = 0
        self._slow_files: LRUCache[str, None] = LRUCache(1024)
        self._closed = False

    def submit(
        self,
        requests: Sequence[DecodeRequest],
        then: Callable[[list[Any]], Result],
        enough: int = limits.PIXELS,
        seconds: float | None = None,
    ) -> Future[Result]:
        """`then` is given the results in the same thread, which bounds how many pictures are in memory.

        A picture may come shrunk, to no fewer pixels than are `enough`.
        `seconds` replace the pool's deadline. Cancelling the future ends the work.
        """
        task = _Task(requests, then, enough, seconds or self._deadline)
        executor = self._small if len(task.file.data) < _SMALL_BYTES else self._large
        executor.submit(self._try_quickly, task)
        return task.outcome

    def close(self) -> None:
        self._closed = True
        for executor in (self._small, self._large, self._slow):
            executor.shutdown()
        while self._idle:
            self._idle.pop().end()

    def _try_quickly(self, task: _Task[Any]) -> None:
        with self._lock:
            known = task.file.digest in self._slow_files
        if not known and self._run(task, min(QUICK_SECONDS, task.seconds)):
            return
        with self._lock:
            self._slow_files[task.file.digest] = None
            self._slow_tasks += 1
            must_wait = self._slow_tasks > self._size
        if must_wait:
            self._stop(task)
        self._slow.submit(self._finish_slowly, task)

    def _finish_slowly(self, task: _Task[Any]) -> None:
        if not self._run(task, task.seconds):
            self._stop(task)
            problem = f"took its decoder over {task.seconds:g} s. Save it again, smaller or simpler."
            with suppress(InvalidStateError):  # cancelled meanwhile
                task.outcome.set_exception(_refusal(task.file, problem))
        with self._lock:
            self._slow_tasks -= 1

    def _run(self, task: _Task[Any], seconds: float) -> bool:
        """False where the decoder is still at it after so long."""
        deadline, latest = time.monotonic() + seconds, time.monotonic() + self._deadline
        with suppress(InvalidStateError):  # cancelled meanwhile
            try:
                while not (task.outcome.cancelled() or self._closed):
                    if task.running is None:
                        decoder = self._acquire(task.file)
                        task.running = decoder, decoder.submit(task.requests, task.enough)
                    decoder, results = task.running
                    if wait([results], _POLL_SECONDS).done:
                        task.running = None
                        self._release(decoder)
                        task.outcome.set_result(task.then(results.result()))
                        return True
                    self._on_wait()
                    if not decoder.started.done():  # a busy machine's slow start is not the file's doing
                        deadline = min(time.monotonic() + seconds, latest)
                    if time.monotonic() > deadline:
                        return False
                self._stop(task)
                task.outcome.cancel()
            except Exception as error:  # noqa: BLE001 (the future's reader raises it)
                task.outcome.set_exception(error)
        return True

    def _stop(self, task: _Task[Any]) -> None:
        if task.running:
            task.running[0].end()
            task.running = None

    def _acquire(self, file: MediaFile) -> _Decoder:
        while True:
            with self._lock:
                if not self._idle:
                    break
                # Else the one that has been idle longest, whose file is the least likely to be wanted.
                having_it = (decoder for decoder in self._idle if decoder.open_file == _key(file))
                self._idle.remove(decoder := next(having_it, self._idle[0]))
            if decoder.is_alive:
                return decoder
            decoder.end()
        return _Decoder()

    def _release(self, decoder: _Decoder) -> None:
        with self._lock:
            self._idle.append(decoder)
            # Small files and large ones each keep theirs, or a mix would start a process for most files.
            spare = self._idle.pop(0) if len(self._idle) > 2 * self._size else None
        if spare:
            spare.end()


def _key(file: MediaFile) -> tuple[str, bool]:
    return file.digest, isinstance(file, VideoPart)


def _refusal(file: MediaFile, problem: str) -> VlplatError:
    noun = "video" if isinstance(file, VideoPart) else "PDF" if formats.is_pdf(file.data) else "image"
    return VlplatError(f"The {noun} at {file.param} {problem}", 400, "invalid_image", file.param)
