"""A request inside the engine: its sequence, and the positions and image features that are its own."""

import random
from functools import partial

import numpy as np
import torch

from vlplat.backends.inputs.processor import Job
from vlplat.backends.native.pooling import PooledRow
from vlplat.backends.native.sequence import PENDING, ImageSpan, Sequence, snapshot_places
from vlplat.backends.native.step import StepChunk, StepInput
from vlplat.backends.sampling.sampler import SampledToken
from vlplat.models.specs import DecoderSpec
from vlplat.placement.limits import BLOCK_SIZE
from vlplat.protocol.chat import Event


class Request:
    def __init__(self, job: Job, spec: DecoderSpec) -> None:
        self.job = job
        prompt = job.prompt
        self.images = {image.layout.key: image for image in prompt.images}
        spans = tuple(
            ImageSpan(image.layout.key, start, start + len(image.layout.token_ids))
            for image, start in zip(prompt.images, prompt.image_starts, strict=True)
        )
        self.sequence = Sequence(
            job.id,
            [*prompt.token_ids, *job.answer.resumed_ids],
            spans,
            partial(spec.base_stretch, len(prompt.token_ids)),
            len(prompt.token_ids),
            job.request.key_id,
        )
        # Held from encoding until prefill ends, so that eviction from the encoder cache cannot undo them.
        self.features: dict[str, torch.Tensor] = {}
        self._placeholders = [
            span.start
            + np.flatnonzero(
                np.array(image.layout.token_ids) == (image.layout.placeholder_id or prompt.placeholder_id)
            )
            for span, image in zip(spans, prompt.images, strict=True)
        ]
        if spec.is_recurrent:
            message_ends = np.flatnonzero(np.isin(prompt.token_ids, list(job.answer.stop_ids))) + 1
            ends = message_ends.tolist() or [len(prompt.token_ids) - 1]
            self.sequence.snapshots = snapshot_places([span.end for span in spans], ends, BLOCK_SIZE)
        if spec.sees_whole_images:
            rows = np.concatenate([[], *self._placeholders]).astype(int)
            runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
            self.sequence.whole_spans = tuple((int(run[0]), int(run[-1]) + 1) for run in runs if len(run))
        self._limit_reuse()
        self._event_due, self._phase = 0.0, random.random()
        self._positions = self._prompt_positions()
        self._next_position = int(self._positions[-1, 0]) + 1

    def add_to(self, step: StepInput, start: int, end: int) -> list[torch.Tensor]:
        """Packs these tokens into the step. Gives the features of the images among them."""
        sequence, offset, features = self.sequence, len(step.token_ids) - start, []
        known = len(self._positions)
        is_decoding = start >= known and end - start == 1
        step.chunks.append(
            StepChunk(
                start,
                end,
                sequence.blocks,
                sequence.prompt_tokens,
                sequence.window_blocks,
                -1 if sequence.state is None else sequence.state,
                sequence.next_state or 0,
                ()
                if is_decoding
                else [own for own in sequence.whole_spans if start < own[1] and own[0] < end],
            )
        )
        step.token_ids += sequence.tokens[start:end]
        if end == len(sequence.tokens):
            step.logit_rows.append(offset + end - 1)
        # The answer counts on from the prompt's last token, which is always text.
        if is_decoding:
            step.positions.append([self._next_position + start - known] * 3)
            return []
        step.positions += self._positions[start:end].tolist()
        step.positions += [[self._next_position + at - known] * 3 for at in range(max(start, known), end)]
        for index in sequence.images_within(start, end):
            placeholders = self._placeholders[index]
            first, last = placeholders.searchsorted([start, end])
            features.append(self.features[sequence.images[index].key][first:last])
            for row in (placeholders[first:last] + offset).tolist():
                step.image_rows.append(row)
                step.token_ids[row] = 0  # a placeholder's id may lie past the embedding table
        return features

    def add_draft_to(self, step: StepInput) -> None:
        """After `add_to`, of the sequence's last token."""
        chunk, draft, position = step.chunks[-1], self.sequence.draft, step.positions[-1][0]
        chunk.end += len(draft)
        chunk.has_draft, chunk.draft_states = True, tuple(self.sequence.draft_states)
        step.logit_rows += range(len(step.token_ids), len(step.token_ids) + len(draft))
        step.positions += [[position + 1 + index] * 3 for index in range(len(draft))]
        step.token_ids += draft

    def add_scored_rows(self, step: StepInput, end: int) -> int:
        """After `add_to`. Gives how many there are: after a preemption, some were scored before."""
        if (unscored := self.job.answer.first_unscored) is None:
            return 0
        ids = self.job.prompt.token_ids[unscored : end + 1]
        first_row = len(step.token_ids) - end + unscored - 1
        step.scored_rows += range(first_row, first_row + len(ids))
        step.scored_ids += ids
        step.top_logprobs = max(step.top_logprobs, self.job.request.top_logprobs or 0)
        return len(ids)

    def take_scores(self, scores: list[SampledToken | None]) -> None:
        self.job.answer.take_scores(scores)
        self._limit_reuse()

    def _limit_reuse(self) -> None:
        unscored = self.job.answer.first_unscored
        self.sequence.reusable = None if unscored is None else unscored - 1

    def expect_token(self) -> None:
        """Once the last has been computed. An answer's own last token never is."""
        if self.job.answer.tokens_left > 1:
            self.sequence.tokens.append(PENDING)

    def take(self, choice: SampledToken | None, now: float, interval: float, may_defer: bool) -> list[Event]:
        """Deferred events come each `interval`, in a phase of their own, or one step would get them all."""
        sequence, answer = self.sequence, self.job.answer
        self.features.clear()
        if not self._event_due:
            answer.cached_tokens = min(sequence.cached_tokens or 0, sequence.prompt_tokens)
        if isinstance(choice, PooledRow):
            return choice.finish(self.job)
        token, events = answer.take(choice, may_defer and now < self._event_due)
        if not answer.finished:
            sequence.tokens[-1] = token
        if events:
            self._event_due = now + (self._phase * interval - now) % interval
        return events

    def _prompt_positions(self) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
        """An image with a grid takes one step in time, and the text after it resumes past its farthest place.

        The steps of a video that share a place in the prompt share an origin too.
        """
        positions = np.repeat(np.arange(len(self.sequence.tokens))[:, None], 3, axis=1)
        origin = shift = done = 0
        for image, placeholders in zip(self.job.prompt.images, self._placeholders, strict=True):
            if (layout := image.layout).grid:
                positions[done : placeholders[0]] += shift
                origin = origin if layout.continues else positions[placeholders[0], 0] + shift
                grid = np.indices((1, *layout.grid)).reshape(3, -1).T
                positions[placeholders] = origin + grid + [layout.time, 0, 0]
                done = placeholders[-1] + 1
                shift = origin + max(*layout.grid, layout.time + 1) - done
        positions[done:] += shift
        return positions
