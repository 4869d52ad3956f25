"""Preprocessing in processes of its own. In threads, its Python would take the GIL from the engine."""

import itertools
import logging
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait

import torch

from vlplat import system
from vlplat.backends import heartbeat
from vlplat.backends.config import ModelConfig
from vlplat.backends.devices import hardware
from vlplat.backends.inputs.messages import receive_message, send_message
from vlplat.backends.inputs.preprocessor import ImageOptions, Preprocessed
from vlplat.fairness import current_key
from vlplat.media.decoder_pool import DecodeRequest
from vlplat.protocol.errors import VlplatError

logger = logging.getLogger(__name__)

SILENT_SECONDS = 75.0  # past a decoder's deadline, at which a worker reports the file
_START_SECONDS = 300.0
_POLL_SECONDS = 0.5
_VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


@dataclass
class _ImageTask:
    requests: Sequence[DecodeRequest]
    options: ImageOptions
    outcome: Future[Preprocessed] = field(default_factory=Future)
    key_id: str = field(default_factory=current_key.get)
    is_retried: bool = False

    def settle(self, result: Preprocessed | Exception) -> None:
        with suppress(InvalidStateError):  # cancelled meanwhile
            if isinstance(result, Exception):
                self.outcome.set_exception(result)
            else:
                self.outcome.set_result(result)


class _ImageWorker:
    """It takes several tasks at once, and has its own decoders, with their lanes and their deadlines."""

    def __init__(self, settings: object, on_lost: Callable[[_ImageTask, str], None]) -> None:
        """`on_lost` is given each task that it had when it ended, and how it did."""
        self.is_ready, self.ending = False, ""
        self.tasks: dict[int, _ImageTask] = {}
        self.last_file = ""  # its digest. The worker keeps it, so that a document is sent once.
        self._on_lost = on_lost
        self._ids, self._lock, self._heard_at = itertools.count(), threading.Lock(), time.monotonic()
        self._channel, theirs = socket.socketpair()
        # For one that stops in mid-message. `settimeout` would have a buffer read in many calls.
        patience = struct.pack("ll", int(SILENT_SECONDS), 0)
        self._channel.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, patience)
        with theirs:
            self._process = subprocess.Popen(
                system.python_module("vlplat.backends.inputs.image_worker_main", str(theirs.fileno())),
                env=system.python_environment() | _VARIABLES,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._sender = ThreadPoolExecutor(1, "image-sender")
        self._reader = threading.Thread(target=self._read, name="image-reader", daemon=True)
        self._send(settings)
        self._reader.start()

    def submit(self, task: _ImageTask) -> bool:
        """False if it has just ended."""
        with self._lock:
            if self.ending:
                return False
            files = []
            for file, at in task.requests:
                data = None if file.digest == self.last_file else file.data
                files.append((type(file), data, file.digest, file.param, at))
                self.last_file = file.digest
            if not self.tasks:
                self._heard_at = time.monotonic()
            self.tasks[number := next(self._ids)] = task
            self._send((number, (files, task.options, task.key_id)))
        task.outcome.add_done_callback(lambda _: self._forget(number))
        return True

    def end(self) -> None:
        self._process.kill()
        self._reader.join()

    def _forget(self, number: int) -> None:
        with self._lock:
            if self.tasks.pop(number).outcome.cancelled() and not self.ending:
                self._send((number, None))

    def _send(self, message: object) -> None:
        def send() -> None:
            with suppress(OSError):  # it has ended, which the reader reports
                send_message(self._channel, message)

        self._sender.submit(send)

    def _read(self) -> None:
        hardware.use_one_core()
        how = ""
        with suppress(OSError, EOFError):  # it has ended
            how = f"gave no answer for {self._read_until_silent():g} s"
        self._process.kill()
        code = self._process.wait()
        with self._lock:
            self.ending, tasks = how or system.describe_exit(code), list(self.tasks.values())
        self._sender.shutdown()
        self._channel.close()
        for task in tasks:
            self._on_lost(task, self.ending)

    def _read_until_silent(self) -> float:
        """Returns for how long it has been."""
        while True:
            seconds = SILENT_SECONDS if self.is_ready else _START_SECONDS
            if wait([self._channel], _POLL_SECONDS):
                try:
                    number, result = receive_message(self._channel)
                except BlockingIOError:
                    return SILENT_SECONDS
                self.is_ready, self._heard_at = True, time.monotonic()
                if task := self.tasks.get(number):
                    task.settle(result)
            elif self.tasks or not self.is_ready:
                if time.monotonic() - self._heard_at > seconds:
                    return seconds
                heartbeat.beat()


class ImageWorkers:
    """Thread-safe. It stands in for a `Preprocessor`. A worker that ends is replaced at the next image."""

    def __init__(self, count: int, config: ModelConfig, dtype: torch.dtype) -> None:
        self._settings = config.path, config.options, config.parts, dtype
        self._lock, self._is_closed = threading.Lock(), False
        self._retries = ThreadPoolExecutor(1, "image-retry")
        self._workers = [_ImageWorker(self._settings, self._recover) for _ in range(count)]

    def wait_until_started(self) -> str | None:
        """Where none of them starts, says how one ended."""
        while not all(worker.is_ready or worker.ending for worker in self._workers):
            time.sleep(0.05)
        return None if any(worker.is_ready for worker in self._workers) else self._workers[0].ending

    def submit(self, requests: Sequence[DecodeRequest], options: ImageOptions) -> Future[Preprocessed]:
        """Cancelling the future ends the work."""
        self._assign(task := _ImageTask(requests, options))
        return task.outcome

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for worker in self._workers:
            worker.end()
        self._retries.shutdown()

    def _assign(self, task: _ImageTask) -> None:
        digest = task.requests[0][0].digest
        with self._lock:
            while not self._is_closed:
                for index, worker in enumerate(self._workers):
                    if worker.ending:
                        logger.warning(
                            "A process that preprocesses images %s; starting another", worker.ending
                        )
                        self._workers[index] = _ImageWorker(self._settings, self._recover)
                best = min(self._workers, key=lambda w: (not w.is_ready, len(w.tasks), w.last_file != digest))
                if best.submit(task):
                    return
        task.outcome.cancel()

    def _recover(self, task: _ImageTask, how: str) -> None:
        """Any of a lost worker's images may be the cause. Each is tried again in turn, so only that fails."""
        if task.is_retried or self._is_closed:
            param = task.requests[0][0].param
            message = (
                f"The process that preprocesses images {how}, for the second time, with the file at {param}. "
                "`vlplat logs` shows its last words."
            )
            task.settle(VlplatError(message, 500, "internal_error", param))
        else:
            task.is_retried = True
            self._retries.submit(self._retry, task)

    def _retry(self, task: _ImageTask) -> None:
        try:
            self._assign(task)
        except OSError as error:  # no process could be started
            task.settle(error)
        with suppress(CancelledError):
            task.outcome.exception()  # waits for it
