"""Choosing one request's next token."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from vlplat.protocol.chat import Sampling

_GREEDY_BELOW = 1e-5  # Qwen2.5-VL spells "greedy" as a temperature of 1e-6
_SHORTLIST = 512


def with_defaults(sampling: Sampling, generation_config: Mapping[str, Any]) -> Sampling:
    """Fill the unset options as `generate` would, except that a top_k which nobody stated stays off."""
    stated = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    defaults: dict[str, Any] = {name: generation_config.get(name) for name in stated}
    if not generation_config.get("do_sample"):
        defaults["temperature"] = 0.0
    return replace(sampling, **{name: v for name, v in defaults.items() if getattr(sampling, name) is None})


class Sampler:
    """Gumbel-max, with noise that depends on the seed and the position alone: never on the batch."""

    def __init__(self, sampling: Sampling, prompt_ids: Iterable[int]) -> None:
        self._sampling = sampling
        self._penalises_repeats = sampling.repetition_penalty not in (None, 1)
        self._seen = set(prompt_ids) if self._penalises_repeats else set()
        self._generated: Counter[int] = Counter()
        self._position = 0
        self._biased_ids = np.fromiter(sampling.logit_bias, np.int64)
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float32)

    def choose(self, logits: np.ndarray[Any, Any], allowed: np.ndarray[Any, Any] | None = None) -> int:
        scores = self._penalised(logits)
        if self._sampling.logit_bias:
            scores[self._biased_ids] += self._biases
        if allowed is not None:
            scores[~allowed] = -np.inf
        temperature = 1.0 if self._sampling.temperature is None else self._sampling.temperature
        if temperature < _GREEDY_BELOW:
            token = int(scores.argmax())
        else:
            scores = (scores - scores.max()) / temperature
            candidates = self._candidates(torch.from_numpy(scores))
            generator = np.random.default_rng([self._sampling.seed % 2**64, self._position])
            uniform = generator.random(len(scores))[candidates].clip(1e-300)
            best = int((scores[candidates] - np.log(-np.log(uniform))).argmax())
            token = int(candidates[best])
        self.record(token)
        return token

    def record(self, token: int) -> None:
        self._position += 1
        self._generated[token] += 1
        if self._penalises_repeats:
            self._seen.add(token)

    def _penalised(self, logits: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        scores, options = logits.copy(), self._sampling
        if self._penalises_repeats:
            ids = np.fromiter(self._seen, np.int64)
            ids = ids[ids < len(scores)]  # some models' placeholders lie past their output vocabulary
            penalty = options.repetition_penalty
            scores[ids] = np.where(scores[ids] < 0, scores[ids] * penalty, scores[ids] / penalty)
        if options.presence_penalty or options.frequency_penalty:
            counts = np.fromiter(self._generated.values(), np.float32)
            cost = (options.presence_penalty or 0) + (options.frequency_penalty or 0) * counts
            scores[np.fromiter(self._generated, np.int64)] -= cost
        return scores

    def _candidates(self, scores: torch.Tensor) -> np.ndarray[Any, Any]:
        """The ids that top_k, then top_p, then min_p leave. The best score is 0."""
        top_k, top_p, min_p = self._sampling.top_k, self._sampling.top_p, self._sampling.min_p
        ids = torch.arange(len(scores))
        if top_k is not None and 0 < top_k < len(scores):
            scores, ids = scores.topk(top_k)
        if top_p is not None and top_p < 1:
            # Sorting a whole vocabulary takes longer than a decoding step, and is seldom needed.
            chances, order = (whole := scores.softmax(-1)).topk(min(_SHORTLIST, len(scores)))
            if chances.sum() < top_p:
                chances, order = whole.sort(descending=True)
            order = order[: 1 + int((chances.cumsum(-1) < top_p).sum())]
            scores, ids = scores[order], ids[order]
        if min_p:
            ids = ids[scores >= math.log(min_p)]
        return ids.numpy()
