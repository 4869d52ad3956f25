"""Who runs in the next step, and for how many tokens. Nothing here touches a tensor."""

from collections.abc import Callable
from dataclasses import dataclass, field

from vlplat.backends.native.blocks import BlockPool
from vlplat.backends.native.sequence import ImageSpan, Sequence


@dataclass(frozen=True)
class Chunk:
    """Tokens `start` to `end` of a sequence. Decoding is a chunk of one."""

    sequence: Sequence
    start: int
    end: int

    @property
    def gives_token(self) -> bool:
        return self.end == len(self.sequence.tokens)


@dataclass
class Step:
    chunks: list[Chunk] = field(default_factory=list)
    encode: tuple[Sequence, ImageSpan] | None = None  # the image to encode next
    preempted: list[Sequence] = field(default_factory=list)


class Scheduler:
    """First come, first served, except that a sequence which waits for the encoder lets others pass."""

    def __init__(
        self,
        pool: BlockPool,
        token_budget: int,
        max_running: int,
        has_features: Callable[[Sequence, ImageSpan], bool],
    ) -> None:
        self.pool = pool
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._token_budget, self._max_running = token_budget, min(max_running, token_budget)
        self._has_features = has_features
        self._favours_fewest = False
        # Looking for room walks a whole prompt, and is in vain until blocks are freed or a prompt fills some.
        self._lacks_room: Sequence | None = None

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.pool.release(sequence)
        self._lacks_room = None

    def encoding_began(self) -> None:
        """The oldest takes turns with the one of fewest images, so a document holds up no photograph."""
        self._favours_fewest = not self._favours_fewest

    def schedule(self) -> Step:
        step = Step()
        self._make_room(step)
        budget = self._token_budget
        # Shortest first, so that a long prompt never takes a running stream's turn.
        for sequence in sorted(self.running, key=lambda s: len(s.tokens) - s.computed):
            budget -= self._add_chunk(step, sequence, budget)
        if not step.preempted:
            self._admit(step, budget)
        if step.preempted or any(chunk.end - chunk.start > 1 for chunk in step.chunks):
            self._lacks_room = None
        return step

    def _make_room(self, step: Step) -> None:
        """The newest gives way. The pool holds a full context, so the oldest always gets through."""
        for sequence in list(self.running):
            while sequence not in step.preempted and not self.pool.grow(sequence):
                newest = self.running.pop()
                self.pool.release(newest)
                self.waiting.insert(0, newest)
                step.preempted.append(newest)
                self.preemptions += 1

    def _admit(self, step: Step, budget: int) -> None:
        for sequence in list(self.waiting):
            if budget == 0 or len(self.running) == self._max_running or sequence is self._lacks_room:
                return
            prefix = self.pool.cached_prefix(sequence)
            # A block is spared for each running sequence, or the newcomer would be preempted at once.
            if not self.pool.has_room(sequence, prefix, spare=len(self.running)):
                self._lacks_room = sequence
                return
            cached = len(prefix) * self.pool.block_size
            needed = (image for image in sequence.images if image.end > cached)
            if lacking := next((image for image in needed if not self._has_features(sequence, image)), None):
                if step.encode is None or (
                    self._favours_fewest and len(sequence.images) < len(step.encode[0].images)
                ):
                    step.encode = sequence, lacking
                continue
            self.waiting.remove(sequence)
            self.running.append(sequence)
            self.pool.admit(sequence, prefix)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = cached
            budget -= self._add_chunk(step, sequence, budget)

    @staticmethod
    def _add_chunk(step: Step, sequence: Sequence, budget: int) -> int:
        count = min(budget, len(sequence.tokens) - sequence.computed)
        if count:
            step.chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
        return count
