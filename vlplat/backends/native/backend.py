"""Loading the native engine, and the thread that drives it."""

import queue
import threading
from collections.abc import Callable
from functools import partial

import torch

from vlplat import system
from vlplat.backends import hardware
from vlplat.backends.base import Backend, Job, Setup, Subject
from vlplat.backends.native.blocks import BLOCK_SIZE, BlockPool
from vlplat.backends.native.decoder import Decoder
from vlplat.backends.native.encoder import Encoder
from vlplat.backends.native.engine import Engine
from vlplat.backends.native.kernels import Kernels
from vlplat.backends.native.runner import Runner
from vlplat.placement.kv_cache import choose_context, plan_kv_cache

ENCODER_CACHE_BYTES = 512 * 2**20
# A step's tokens: enough to keep the device's multipliers busy, few enough that streams keep moving.
HOST_TOKEN_BUDGET = 256
DEVICE_TOKEN_BUDGET = 2048


class NativeBackend(Backend):
    @classmethod
    def refusal(cls, subject: Subject) -> str | None:
        if subject.scheme and not subject.scheme.is_supported:
            return f"it does not read {subject.scheme} weights"
        return subject.family.native_refusal(subject.checkpoint)

    def __init__(self, setup: Setup) -> None:
        context = choose_context(setup.prompter.context, setup.options.context, setup.prompter.context_factor)
        model = setup.family.blueprint(setup.checkpoint).load(setup.files, setup.device, setup.dtype)
        kernels = Kernels(setup.device, setup.dtype)
        decoder = Decoder(model, kernels)
        setup.files.close()
        kernels.tune_encoder(model.ends.vision)
        system.release_freed_memory()

        free, on_host = hardware.free_memory(setup.device), setup.device.type != "cuda"
        feature_bytes = min(ENCODER_CACHE_BYTES, free // 16)
        plan = plan_kv_cache(
            setup.options, context, decoder.token_bytes, BLOCK_SIZE, free - feature_bytes, on_host
        )
        self.context, self.kernels, self.notices = (
            plan.context,
            str(kernels),
            [*model.notices, *kernels.notices, *plan.notices],
        )
        self._engine = Engine(
            Runner(decoder, plan.blocks, BLOCK_SIZE),
            Encoder(model.ends, setup.device, setup.dtype, feature_bytes),
            BlockPool(plan.blocks),
            HOST_TOKEN_BUDGET if on_host else DEVICE_TOKEN_BUDGET,
            setup.emit,
        )
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._inbox.put(partial(self._engine.add, job))

    def abort(self, job_id: str) -> None:
        self._inbox.put(partial(self._engine.drop, job_id))

    def stats(self) -> dict[str, int]:
        return self._engine.stats()

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    @torch.inference_mode()
    def _serve(self) -> None:
        hardware.use_all_cores()
        while True:
            while not self._engine.busy or not self._inbox.empty():
                if (command := self._inbox.get()) is None:
                    return
                command()
            self._engine.step()
