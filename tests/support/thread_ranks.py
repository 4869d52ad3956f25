"""Ranks as threads of the test's process, over real gloo groups on loopback.

The real engine runs a model alone, and its steps are recorded. The ranks then run the same steps.
"""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import patch

import torch
from torch import distributed

from tests.support.local import LocalModel, request, says
from tests.support.photos import photo
from vlplat.backends.devices.collectives import RankGroup
from vlplat.backends.native.executor import Executor
from vlplat.backends.native.layers.decoder import Decoder
from vlplat.backends.native.selection import choose_kernels
from vlplat.models.loader.device_spec import DeviceSpecs
from vlplat.placement.memory import PoolSizes

STORY = "Tell me a story, and which colours stand out in it. " * 3


def in_threads(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(torch.inference_mode()(work), items))


def gloo_groups(count):
    store, gloo = distributed.HashStore(), distributed.ProcessGroupGloo

    def join(rank):
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=60)
        return RankGroup(gloo(store, rank, count, options))

    return in_threads(join, range(count))


def load_decoder(backend, device_specs, group):
    model = backend.read_model(device_specs, group.shard)
    quantize = backend.config.options.quantize
    kernels = {own: choose_kernels(own, quantize, group) for own in device_specs.distinct}
    return Decoder(model, device_specs, kernels)


def logprobs(steps):
    return torch.cat([logits for logits in steps if len(logits)]).float().log_softmax(-1)


class Recording:
    """Prompts in chunks beside answers, an image, a step with no logits, and a hit in the prefix cache."""

    def __init__(self, folder, launch=LocalModel, **options):
        self.steps, execute = [], Executor.execute

        def recorded(executor, *given):
            before = copy.deepcopy(given)
            self.steps.append((before, (logits := execute(executor, *given)).clone()))
            return logits

        cat = says(photo("chelsea", (112, 84)), STORY)
        with (
            patch.object(Executor, "execute", recorded),
            patch("vlplat.placement.limits.HOST_STEP_TOKENS", 48),
            launch(folder, **options) as self.model,
        ):
            chats = [request(own, max_tokens=3) for own in (says("Hello."), says(STORY * 2), cat)]
            jobs, all_sent = list(map(self.model.prepare, chats)), threading.Event()
            self.model.backend.inbox.put(all_sent.wait)  # so that they share steps, whatever the timing
            for job in jobs:
                self.model.backend.submit(job.id, job)
            all_sent.set()
            self.model.collect(*chats)
            again = self.model.ask(cat, says("I see.", role="assistant"), says(STORY), max_tokens=2)
        assert again.end.cached_tokens > 0
        self.logprobs = logprobs([logits for _, logits in self.steps])
        steps = [given[0] for given, _ in self.steps]
        assert any(step.image_rows for step in steps)
        assert any({c.end - c.start == 1 for c in step.chunks} == {True, False} for step in steps)
        assert not all(step.logit_rows for step in steps)

    def decoders(self, groups):
        return [load_decoder(self.model.backend, DeviceSpecs.of(self.model.plan), own) for own in groups]

    def replay(self, decoder):
        """Every token's logprob, for each row of logits of each step."""
        plan = self.model.plan
        pools = PoolSizes(plan.kv_cache_tokens, plan.window_cache_tokens, plan.state_slots)
        executor = Executor(decoder, pools, plan.max_running_requests, plan.max_step_tokens)
        return logprobs([executor.execute(*given).clone() for given, _ in self.steps])

    def assert_ranks_agree(self, count, tolerance=2e-3):
        """With the model alone, and exactly with each other. Gives their decoders."""
        first, *others = in_threads(self.replay, decoders := self.decoders(gloo_groups(count)))
        assert all(torch.equal(first, other) for other in others)
        torch.testing.assert_close(first, self.logprobs, atol=tolerance, rtol=0)
        return decoders
