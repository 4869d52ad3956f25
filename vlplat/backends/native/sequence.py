"""A request as the scheduler sees it: integers, and a key for each image."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ImageSpan:
    key: str
    start: int
    end: int


@dataclass(eq=False)
class Sequence:
    id: str
    tokens: list[int]  # the prompt, then the answer so far
    images: tuple[ImageSpan, ...] = ()  # in order
    base_stretch: Callable[[int], float] = lambda _: 1.0  # of RoPE, for the token at an index
    computed: int = 0  # how many tokens have their keys and values in `blocks`
    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    cached_tokens: int | None = None  # what the prefix cache gave on first admission
    expected_tokens: int | None = None  # that it would have to compute, as first seen in the queue
    overtaken: int = 0  # times, at the head of the queue

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    def images_within(self, start: int, end: int) -> range:
        """The indices of the images that have any of these tokens."""
        first = bisect_right(self.images, start, key=lambda image: image.end)
        return range(first, bisect_left(self.images, end, first, key=lambda image: image.start))
