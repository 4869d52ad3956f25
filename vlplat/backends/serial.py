"""What the backends that answer one request at a time have in common."""

import logging
from abc import abstractmethod

import torch

from vlplat.backends import heartbeat
from vlplat.backends.config import ModelConfig
from vlplat.backends.devices import hardware
from vlplat.backends.inputs.processor import Job
from vlplat.backends.torch_backend import TorchBackend
from vlplat.fairness import FairQueue
from vlplat.protocol.chat import Failed

logger = logging.getLogger(__name__)


class AbortedError(Exception):
    pass


class SerialBackend(TorchBackend):
    kernels = "torch"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._jobs: dict[str, Job] = {}  # queued or running; an abort takes its job out
        self._running, self._queue = "", FairQueue[str]()

    @abstractmethod
    def _generate(self, job: Job) -> None:
        """Returns when the answer is finished, or raises."""

    def submit(self, request_id: str, job: Job) -> None:
        job.answer.clock.enter("waiting")
        self._jobs[request_id] = job
        self._queue.put(job.request.key_id, request_id)
        self.inbox.put(self._run_next)

    def abort(self, request_id: str) -> None:
        self._jobs.pop(request_id, None)

    def stats(self) -> dict[str, int]:
        return {"requests": len({*list(self._jobs), self._running} - {""})}

    def close(self) -> None:
        for request_id in list(self._jobs):
            self.abort(request_id)
        super().close()

    def _next_token(self, job: Job, logits: torch.Tensor) -> int:
        hardware.use_all_cores()  # the share changes as other replicas start and finish work
        token, events = job.answer.step(logits)
        self.send([(job.id, event) for event in events])
        return token

    def _stop_if_aborted(self, *_: object) -> None:
        heartbeat.beat()
        if self._running not in self._jobs:
            raise AbortedError

    def serve(self) -> None:
        for command in iter(self.inbox.get, None):
            command()

    def _run_next(self) -> None:
        key_id, request_id = self._queue.take()
        hardware.use_all_cores()
        self._running = request_id
        try:
            if job := self._jobs.get(request_id):
                job.answer.clock.enter("prefill")
                self._generate(job)
        except AbortedError:
            logger.debug("%s was aborted", request_id)
        except Exception as error:
            logger.exception("%s failed", request_id)
            hardware.stop_if_gpu_lost()
            self.send([(request_id, Failed(hardware.describe_failure(error, "Generating")))])
        self._jobs.pop(request_id, None)
        self._queue.finish(key_id)
        self._running = ""
