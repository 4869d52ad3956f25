"""transformers' own `generate`, one request at a time. It is the oracle for the native engine."""

import logging
import queue
import threading
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from vlplat.backends import hardware
from vlplat.backends.base import Backend, Job, Setup
from vlplat.models.pretrained import blocks_of, load_config, load_model, model_context, to_device
from vlplat.placement.kv_cache import choose_context
from vlplat.protocol.chat import Failed
from vlplat.protocol.errors import as_error, launch_error

logger = logging.getLogger(__name__)


class _AbortedError(Exception):
    pass


class TransformersBackend(Backend):
    kernels = "torch"

    def __init__(self, setup: Setup) -> None:
        if setup.options.kv_cache is not None:
            raise launch_error("The transformers backend has no KV pool to size. Leave out --kv-cache.")
        self._setup = setup
        config = load_config(setup.checkpoint)
        self.context = choose_context(model_context(config), setup.options.context)
        self.notices = []
        self._model = load_model(setup.checkpoint, config, setup.device, setup.dtype)
        # `Answer` samples and stops, so `generate` must hand over raw logits and do neither.
        own = self._model.generation_config
        kept = ("bos_token_id", "decoder_start_token_id", "pad_token_id")
        self._model.generation_config = GenerationConfig(**{name: getattr(own, name) for name in kept})
        for block in blocks_of(self._model):
            block.register_forward_pre_hook(self._stop_if_aborted)

        self._jobs: dict[str, Job] = {}  # queued or running; an abort takes its job out
        self._order: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._running = ""
        self._thread = threading.Thread(target=self._serve, name="generate", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._jobs[job.id] = job
        self._order.put(job.id)

    def abort(self, job_id: str) -> None:
        self._jobs.pop(job_id, None)

    def stats(self) -> dict[str, int]:
        return {"requests": len({*list(self._jobs), self._running} - {""})}

    def close(self) -> None:
        self._jobs.clear()
        self._order.put(None)
        self._thread.join()

    def _serve(self) -> None:
        hardware.use_all_cores()
        while (job_id := self._order.get()) is not None:
            self._running = job_id
            try:
                if job := self._jobs.get(job_id):
                    self._generate(job)
            except _AbortedError:
                logger.debug("%s was aborted", job_id)
            except Exception as error:
                logger.exception("%s failed", job_id)
                self._setup.emit([(job_id, Failed(as_error(error, "Generating")))])
            self._jobs.pop(job_id, None)
            self._running, job = "", None

    @torch.inference_mode()
    def _generate(self, job: Job) -> None:
        def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            token, events = job.answer.step(logits[0].float().cpu())
            self._setup.emit([(job.id, event) for event in events])
            forced = torch.full_like(logits, -torch.inf)
            forced[0, token] = 0
            return forced

        def finished(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.tensor([job.answer.finished], device=ids.device)

        inputs = self._setup.prompter.model_inputs(job.prompt)
        self._model.generate(
            **to_device(inputs, self._setup.device, self._setup.dtype),
            max_new_tokens=job.answer.max_tokens,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([finished]),
        )
        if not job.answer.finished:
            raise RuntimeError("generate returned before the answer was complete")

    def _stop_if_aborted(self, *_: Any) -> None:
        if self._running not in self._jobs:
            raise _AbortedError
