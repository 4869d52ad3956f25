"""The logprobs of a prompt's own tokens, from the hidden states of a step."""

import math
from collections.abc import Callable

import torch

from vlplat.backends import heartbeat
from vlplat.backends.native.step import StepInput
from vlplat.backends.native.upload import upload
from vlplat.backends.sampling.sampler import SampledToken


def score_rows(
    step: StepInput, logits_of: Callable[[torch.Tensor], torch.Tensor], rows_at_once: int
) -> torch.Tensor:
    """For each scored row: its token's logprob, then the best logprobs and their ids, exact below 2**24."""
    rows, ids = (torch.tensor(own).split(rows_at_once) for own in (step.scored_rows, step.scored_ids))
    parts = []
    for own_rows, own_ids in zip(rows, ids, strict=True):
        parts.append(_score(logits_of(own_rows), own_ids, step.top_logprobs))
        heartbeat.beat()
    return torch.cat(parts)


def read_scores(step: StepInput, scores: torch.Tensor) -> list[SampledToken | None]:
    """It waits for the device. A row that overflowed gives None."""
    tokens: list[SampledToken | None] = []
    for id_, (logprob, *top) in zip(step.scored_ids, scores.tolist(), strict=True):
        best = zip(map(int, top[step.top_logprobs :]), top[: step.top_logprobs], strict=True)
        tokens.append(None if math.isnan(logprob) else SampledToken(id_, logprob, tuple(best)))
    return tokens


def _score(logits: torch.Tensor, ids: torch.Tensor, top: int) -> torch.Tensor:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    best, best_ids = logprobs.topk(top)
    return torch.cat([logprobs.gather(1, upload(ids, logits.device)[:, None]), best, best_ids.float()], 1)
