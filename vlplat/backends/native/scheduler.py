"""Who runs in the next step, and for how many tokens. Nothing here touches a tensor."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from vlplat.backends.native.cache_manager import CacheManager, Prefix
from vlplat.backends.native.sequence import ImageSpan, Sequence
from vlplat.fairness import Turns, in_turn

SHORTER = 4  # work that is so many times smaller goes first
MOST_OVERTAKINGS = 64  # of the head of the queue, which so cannot wait for ever
STEP_SECONDS = 1.0  # a slow device takes fewer tokens in a step, since a newcomer waits for its end
_FEWEST_STEP_TOKENS = 32


class ScheduledChunk(NamedTuple):
    """Tokens `start` to `end` of a sequence. Decoding is a chunk of one."""

    sequence: Sequence
    start: int
    end: int


@dataclass
class SchedulerOutput:
    chunks: list[ScheduledChunk] = field(default_factory=list)
    # The first image that each lacks, in the order that the encoder should take them.
    encode: list[tuple[Sequence, ImageSpan]] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)
    started: list[Sequence] = field(default_factory=list)

    @property
    def encode_smallest(self) -> tuple[Sequence, ImageSpan]:
        """Of the request with the least to encode."""
        return min(self.encode, key=lambda lacking: _to_encode(*lacking))


class Scheduler:
    """Keys take turns, and each key's requests come in order.

    But a much shorter prompt goes first, and none waits for another's images.
    """

    def __init__(
        self,
        cache: CacheManager,
        token_budget: int,
        max_running: int,
        has_features: Callable[[Sequence, ImageSpan], bool],
    ) -> None:
        self.cache = cache
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.token_budget, self._max_running = token_budget, min(max_running, token_budget)
        self._most_tokens = token_budget
        self._has_features = has_features
        self._favours_fewest = False
        self._turns, self._is_in_order, self._has_several_keys = Turns(), True, False
        # Looking for room walks a whole prompt, and is in vain until blocks are freed or a prompt fills some.
        self._lack_room: set[Sequence] = set()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._is_in_order = False

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)
            self.cache.release(sequence)
        self._is_in_order = False
        self._lack_room.clear()

    def encoding_began(self) -> None:
        """The oldest takes turns with the one of fewest images, so a document holds up no photograph."""
        self._favours_fewest = not self._favours_fewest

    def schedule(self) -> SchedulerOutput:
        step = SchedulerOutput()
        self._make_room(step)
        self._order_waiting()
        # Where a slow device has had its budget lowered, streams still leave half of that to prompts.
        budget = min(self._most_tokens, max(self.token_budget, len(self.running) + self.token_budget // 2))
        may_admit = self.waiting and not step.preempted and len(self.running) < self._max_running
        is_overtaking = self._admit(step, budget) if may_admit else False
        if self._has_several_keys:
            self._encode_ahead(step)
        self._share_out(step, max(budget, len(self.running)), is_overtaking)
        # A window frees blocks as it moves.
        if (
            step.preempted
            or self.cache.window_blocks.size
            or any(chunk.end - chunk.start > 1 for chunk in step.chunks)
        ):
            self._lack_room.clear()
        return step

    def fit_budget(self, step: SchedulerOutput, seconds: float) -> None:
        """From steps that were full. It stays a multiple of what the kernels take at once."""
        if seconds <= STEP_SECONDS / 2 and self.token_budget == self._most_tokens:
            return
        if (tokens := sum(chunk.end - chunk.start for chunk in step.chunks)) >= self.token_budget:
            affordable = int(tokens * STEP_SECONDS / max(seconds, 1e-3))
            rounded = max(1, affordable // _FEWEST_STEP_TOKENS) * _FEWEST_STEP_TOKENS
            self.token_budget = min(self._most_tokens, rounded)

    def _make_room(self, step: SchedulerOutput) -> None:
        """The busiest key's newest gives way. The pool holds a full context, so the oldest gets through."""
        for sequence in list(self.running):
            while sequence not in step.preempted and not self.cache.grow(sequence, self._most_tokens):
                newest = max(reversed(self.running), key=lambda own: self._turns.running[own.key_id])
                self._stop(newest)
                self.waiting.insert(0, newest)
                step.preempted.append(newest)
                self.preemptions += 1

    def _order_waiting(self) -> None:
        if not self._is_in_order:
            self._is_in_order, self._has_several_keys = True, len({s.key_id for s in self.waiting}) > 1
            if self._has_several_keys:
                self.waiting = in_turn(self.waiting, self._turns.rank)

    def _encode_ahead(self, step: SchedulerOutput) -> None:
        """For the next in turn, or each free place would go to another key while its images are encoded."""
        if self.waiting and all(sequence is not self.waiting[0] for sequence, _ in step.encode):
            head = self.waiting[0]
            if head.images:
                self._has_images(step, head, len(head.tokens) - self._expected_tokens(head))

    def _admit(self, step: SchedulerOutput, budget: int) -> bool:
        """In turn while the step has tokens to spare, and then short prompts alone. Says whether any was."""
        spare, spare_for_short = budget - sum(sequence.remaining for sequence in self.running), budget
        longest = max((sequence.remaining for sequence in self.running), default=0)
        head: Sequence | None = None  # the first that is left waiting
        for sequence in list(self.waiting):
            is_head_due = head and head.overtaken >= MOST_OVERTAKINGS
            if len(self.running) >= self._max_running or spare_for_short <= 0 or is_head_due:
                break
            is_due = spare > 0 and head is None
            if head and self._turns.running[sequence.key_id] > self._turns.running[head.key_id]:
                continue  # however short, it would take the room that another key is waiting for
            may_start = is_due or SHORTER * self._expected_tokens(sequence) <= longest
            if not may_start or (prefix := self._prefix_if_room(sequence)) is None:
                head, longest = head or sequence, max(longest, self._expected_tokens(sequence))
            elif self._has_images(step, sequence, len(prefix.blocks) * self.cache.block_size):
                self._start(sequence, prefix)
                step.started.append(sequence)
                spare, longest = spare - sequence.remaining, max(longest, sequence.remaining)
                spare_for_short -= 0 if is_due else sequence.remaining
                if head:
                    head.overtaken += 1
        if self._favours_fewest:
            step.encode.sort(key=lambda lacking: len(lacking[0].images))
        return spare_for_short < budget

    def _share_out(self, step: SchedulerOutput, budget: int, is_overtaking: bool) -> None:
        """Shortest first, so that streams keep moving. The oldest prompt is sure of a share all the same."""
        prompts = []
        for sequence in self.running:
            start, end = sequence.computed, len(sequence.tokens)
            if end - start > 1:
                prompts.append(sequence)
            elif end > start:  # or it only waits for its last token
                step.chunks.append(ScheduledChunk(sequence, start, end))
        counts = dict.fromkeys(prompts, 0)
        budget -= len(step.chunks)
        if prompts:
            counts[prompts[0]] = min(prompts[0].remaining, -(-budget // SHORTER))
            budget -= counts[prompts[0]]
        for rank, sequence in enumerate(sorted(prompts, key=lambda sequence: sequence.remaining)):
            lacking = sequence.remaining - counts[sequence]
            if rank and is_overtaking and lacking > budget:  # filling the step would delay a first token
                break
            counts[sequence] += min(budget, lacking)
            budget -= min(budget, lacking)
        step.chunks += [
            ScheduledChunk(s, s.computed, s.chunk_end(s.computed, counts[s]))
            for s in sorted(prompts, key=lambda sequence: sequence.remaining)
            if counts[s]
        ]

    def _expected_tokens(self, sequence: Sequence) -> int:
        if sequence.expected_tokens is None:
            self._cached_prefix(sequence)
        return sequence.expected_tokens or 0

    def _cached_prefix(self, sequence: Sequence) -> Prefix:
        prefix = self.cache.cached_prefix(sequence)
        sequence.expected_tokens = len(sequence.tokens) - len(prefix.blocks) * self.cache.block_size
        return prefix

    def _prefix_if_room(self, sequence: Sequence) -> Prefix | None:
        if sequence in self._lack_room:
            return None
        prefix = self._cached_prefix(sequence)
        # A block is spared for each running sequence, or the newcomer would be preempted at once.
        if self.cache.has_room(sequence, prefix, self._most_tokens, spare=len(self.running)):
            return prefix
        self._lack_room.add(sequence)
        return None

    def _has_images(self, step: SchedulerOutput, sequence: Sequence, cached: int) -> bool:
        """If not, the first that it lacks is offered to the encoder."""
        needed = (image for image in sequence.images if image.end > cached)
        if (lacking := next((i for i in needed if not self._has_features(sequence, i)), None)) is None:
            return True
        step.encode.append((sequence, lacking))
        return False

    def _start(self, sequence: Sequence, prefix: Prefix) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._turns.start(sequence.key_id)
        self._is_in_order = False
        self.cache.admit(sequence, prefix, self._most_tokens)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence)
        self._turns.finish(sequence.key_id)
        self._is_in_order = False


def _to_encode(sequence: Sequence, first: ImageSpan) -> int:
    """Tokens, from that image to the end of the last."""
    return sequence.images[-1].end - first.start
