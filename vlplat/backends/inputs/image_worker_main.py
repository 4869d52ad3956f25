"""A process that preprocesses a replica's images. See `image_workers`."""

import gc
import logging
import os
import socket
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from vlplat import logs, system
from vlplat.backends.config import ModelConfig
from vlplat.backends.devices import hardware
from vlplat.backends.inputs.messages import receive_message, send_message
from vlplat.backends.inputs.preprocessor import Preprocessed, Preprocessor
from vlplat.fairness import current_key
from vlplat.media.decoder_pool import DecoderPool
from vlplat.protocol.errors import VlplatError, as_error

logger = logging.getLogger("vlplat.backends.inputs.image_worker")

_NICENESS = 5  # the threads that drive the GPUs go first


def _serve(channel: socket.socket) -> None:
    path, options, parts, dtype = receive_message(channel)
    config = ModelConfig(path, options, parts=parts)
    prompt_builder = config.family.checked_prompt_builder(config.checkpoint, options.chat_template)
    preprocessor = Preprocessor(prompt_builder, DecoderPool(1, start_thread=hardware.use_one_core), dtype)
    gc.freeze()
    tasks, sending = dict[int, Future[Preprocessed]](), threading.Lock()

    def reply(task: int, outcome: Future[Preprocessed]) -> None:
        del tasks[task]
        if outcome.cancelled():
            return
        if (error := outcome.exception()) and not isinstance(error, VlplatError):
            logger.error("Preprocessing an image failed", exc_info=error)
        result = as_error(error, "Preprocessing an image") if error else outcome.result()
        with sending:
            send_message(channel, (task, result))

    send_message(channel, (None, None))  # it is ready
    held = b""
    while True:
        task, asked = receive_message(channel)
        if asked is None:
            if unwanted := tasks.get(task):
                unwanted.cancel()
            continue
        (files, image_options, key_id), requests = asked, []
        for kind, data, digest, param, at in files:
            held = held if data is None else data
            requests.append((kind(held, digest, param), at))
        current_key.set(key_id)
        tasks[task] = preprocessor.submit(requests, image_options)
        tasks[task].add_done_callback(partial(reply, task))


if __name__ == "__main__":
    system.follow_parent()
    logs.start_logging()
    if sys.platform != "win32":
        os.nice(_NICENESS)
    with suppress(EOFError, ConnectionError):  # the replica has ended
        _serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
