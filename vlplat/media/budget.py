"""How many tokens an image, a page or a frame may take, and which of them are shown."""

import math

from vlplat.media.reader import MAX_ASPECT, MIN_SIDE, MediaInfo
from vlplat.protocol import limits
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.media import ImagePart, Size, Sizing, VideoPart

DEFAULT_IMAGE_TOKENS = 4096
LOW_DETAIL_TOKENS = 256
FRAME_TOKENS = 768  # at most, with no budget
DEFAULT_FPS = 2.0
_FEWEST_FRAMES, _MOST_FRAMES = 4, 128  # that are sampled unasked


def enough_pixels(limit: int) -> int:
    """More than a family takes for so many tokens. Pictures are kept whole up to four times this."""
    return max(limit, DEFAULT_IMAGE_TOKENS) * 2048


def resized(size: Size, sizing: Sizing, step: int) -> Size:
    """As Qwen's own tools do it. Shrinking to `max_pixels` is left to the family, which knows its sizes."""
    width, height = sizing.exact or size
    on_grid = max(1, round(width / step)) * max(1, round(height / step)) * step**2
    if sizing.min_pixels and on_grid < sizing.min_pixels:
        scale = math.sqrt(sizing.min_pixels / (width * height))
        width, height = (math.ceil(side * scale / step) * step for side in (width, height))
    least = max(MIN_SIDE, math.ceil(max(width, height) / MAX_ASPECT))
    return max(width, least), max(height, least)


def chosen_pages(part: ImagePart, info: MediaInfo) -> list[int]:
    """Their indices, in the order that was asked for."""
    ranges = [(first, last or max(first, info.count)) for first, last in part.pages or [(1, None)]]
    if (highest := max(last for _, last in ranges)) > info.count:
        raise VlplatError(
            f"The file at {part.param} has {info.count:,} page{'s' * (info.count != 1)}, so there is no "
            f"page {highest:,}. Change its pages.",
            param=part.param,
        )
    if (count := sum(last - first + 1 for first, last in ranges)) > limits.PAGES:
        raise limits.over_limit(
            f"The file at {part.param} would give {count:,} pages, and the limit is {limits.PAGES}. "
            'Choose some, with "pages": "1-20" in a file part.',
            part.param,
        )
    return [number - 1 for first, last in ranges for number in range(first, last + 1)]


def chosen_span(part: VideoPart, info: MediaInfo) -> tuple[float, MediaInfo]:
    """The second at which the part that was asked for begins, and that part as a video of its own."""
    if not info.duration or (not part.start and part.end is None):
        return 0.0, info
    rate = info.count / info.duration
    if (first := math.floor(part.start * rate + 1e-6)) >= info.count:
        raise VlplatError(
            f"The video at {part.param} ends at {info.duration:.2f} s. Lower its video_start.",
            param=part.param,
        )
    end = info.count if part.end is None else min(info.count, math.ceil(part.end * rate - 1e-6))
    count = max(1, end - first)
    return first / rate, MediaInfo(count, duration=count / rate)


def frame_count(part: VideoPart, info: MediaInfo, affordable: int, together: int) -> int:
    """Unless the request says how many, no more than are `affordable`."""
    if part.frames or part.fps:
        by_rate = math.ceil(info.duration * part.fps - 1e-6) if part.fps else info.count
        count = min(part.frames or info.count, by_rate, info.count)
        if count > limits.FRAMES:
            raise limits.over_limit(
                f"The video at {part.param} would give {count:,} frames, and the limit is {limits.FRAMES}. "
                "Lower its fps.",
                part.param,
            )
    else:
        usual = max(_FEWEST_FRAMES, round(info.duration * DEFAULT_FPS))
        count = min(usual, _MOST_FRAMES, affordable, info.count) // together * together
    return max(1, count)
