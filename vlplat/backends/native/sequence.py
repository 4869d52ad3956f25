"""A request as the scheduler sees it: integers, and a key for each image."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

PENDING = -1  # stands for a token that is still being chosen
_SNAPSHOT_GAP = 256  # tokens
SPARE_SNAPSHOTS = 6  # in one prompt, or a long video's would evict every other request's


def block_table(blocks: Iterable[int] = ()) -> "array[int]":
    """Every step copies it, which for a list would take a conversion of each number."""
    return array("q", blocks)


@dataclass(frozen=True)
class ImageSpan:
    key: str
    start: int
    end: int


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    id: str
    tokens: list[int]  # the prompt, then the answer so far
    images: tuple[ImageSpan, ...] = ()  # in order
    base_stretch: Callable[[int], float] = lambda _: 1.0  # of RoPE, for the token at an index
    prompt_tokens: int = 0
    key_id: str = ""
    snapshots: tuple[int, ...] = ()  # where a recurrent state is to be kept, in order
    whole_spans: tuple[tuple[int, int], ...] = ()  # of tokens that see each other, and so run together
    computed: int = 0  # how many tokens the cache holds
    blocks: "array[int]" = field(default_factory=block_table)
    window_blocks: "array[int]" = field(default_factory=block_table)
    state: int | None = None  # after the computed tokens
    next_state: int | None = None  # that the next step writes
    draft: list[int] = field(default_factory=list)  # that may follow the tokens; kept for one step
    draft_states: list[int] = field(default_factory=list)  # after each of its tokens
    answer_snapshot: bytes = b""
    block_hashes: list[bytes] = field(default_factory=list)
    cached_tokens: int | None = None  # what the prefix cache gave on first admission
    expected_tokens: int | None = None  # that it would have to compute, as first seen in the queue
    reusable: int | None = None  # the most that the prefix cache may give, while logits of the rest are owed
    overtaken: int = 0  # times, at the head of the queue

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    def chunk_end(self, start: int, count: int) -> int:
        """After about `count` tokens: sooner at a snapshot, and later inside a span that must stay whole."""
        end = min(start + count, len(self.tokens))
        if (at := bisect_right(self.snapshots, start)) < len(self.snapshots):
            end = min(end, self.snapshots[at])
        if at := bisect_left(self.whole_spans, (end,)):
            end = max(end, self.whole_spans[at - 1][1])
        return end

    def images_within(self, start: int, end: int) -> range:
        """The indices of the images that have any of these tokens."""
        first = bisect_right(self.images, start, key=lambda image: image.end)
        return range(first, bisect_left(self.images, end, first, key=lambda image: image.start))


def snapshot_places(image_ends: list[int], message_ends: list[int], block_size: int) -> tuple[int, ...]:
    """Where later requests are likely to part from this one. Each costs a step, so close ones are thinned."""
    places, last = {*image_ends[-1:], *message_ends[:1], *message_ends[-1:]}, 0
    gap = max(_SNAPSHOT_GAP, max(places, default=0) // SPARE_SNAPSHOTS)
    for end in sorted([*image_ends, *message_ends]):
        if end in places or end - last >= gap:
            places.add(last := end)
    return tuple(sorted({place // block_size * block_size for place in places} - {0}))
