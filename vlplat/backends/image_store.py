"""Decoding and preprocessing pictures, once for each content and limit."""

import asyncio
import math
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from cachetools import LRUCache
from PIL import Image

from vlplat.backends.shots import Shot
from vlplat.media.budget import enough_pixels, resized
from vlplat.media.decoder_pool import DecoderPool
from vlplat.media.source import Picture
from vlplat.models.prompter import ImageLayout, Prompter, PromptImage, Tensors
from vlplat.placement.limits import PIXEL_CACHE_BYTES
from vlplat.protocol.media import BoxFrame, Seen, Size

_LAYOUT_TOKENS = 500_000  # about 20 MB


@dataclass(frozen=True)
class _Known:
    layout: ImageLayout
    original_size: Size
    decoded_size: Size
    frame: BoxFrame
    thumbnail: bytes

    @property
    def weight(self) -> int:
        """In tokens, of some 40 bytes each."""
        return min(len(self.layout.token_ids) + len(self.thumbnail) // 40 + 48, _LAYOUT_TOKENS)


class ImageStore:
    """Thread-safe. Pixels wait here for the encoder; any that do not fit are made again when it asks."""

    def __init__(self, prompter: Prompter, decoders: DecoderPool) -> None:
        self._prompter, self._decoders = prompter, decoders
        self._lock = threading.Lock()
        self._known: LRUCache[Hashable, _Known] = LRUCache(_LAYOUT_TOKENS, lambda known: known.weight)
        self._pixels: LRUCache[str, Tensors] = LRUCache(PIXEL_CACHE_BYTES, _bytes_of)

    async def prepare(self, shot: Shot, frame_sizes: dict[str, Size]) -> tuple[PromptImage, Seen]:
        """`frame_sizes` gains each video's first, which its other frames are given too."""
        size = frame_sizes.get(shot.part.param) if shot.place and shot.place.index else None
        known = await self._know(shot, size)
        frame_sizes[shot.part.param] = size or known.decoded_size
        layout, thumbnail = known.layout, known.thumbnail
        sizes = known.original_size, layout.size
        seen = Seen(shot.part.param, shot.page, shot.seconds, *sizes, layout.tokens, known.frame, thumbnail)
        return PromptImage(layout, partial(self._take_pixels, layout.key, shot, size)), seen

    async def _know(self, shot: Shot, size: Size | None) -> _Known:
        key = shot.key, size
        with self._lock:
            if known := self._known.get(key):
                return known
        known, pixels = await asyncio.wrap_future(self._decode(shot, size))
        with self._lock:
            self._known[key] = known
            if _bytes_of(pixels) <= PIXEL_CACHE_BYTES:
                self._pixels[known.layout.key] = pixels
        return known

    def _take_pixels(self, key: str, shot: Shot, size: Size | None) -> Tensors:
        with self._lock:
            pixels = self._pixels.pop(key, None)
        return self._decode(shot, size).result()[1] if pixels is None else pixels

    def _decode(self, shot: Shot, size: Size | None) -> Future[tuple[_Known, Tensors]]:
        process = partial(self._process, shot, size)
        return self._decoders.submit(shot.questions, process, enough_pixels(shot.limit))

    def _process(self, shot: Shot, size: Size | None, pictures: Sequence[Picture]) -> tuple[_Known, Tensors]:
        first, sizing, prompter = pictures[0], shot.part.sizing, self._prompter
        wanted = resized(
            first.image.size if size is None else size, sizing, prompter.family.side_step(prompter.checkpoint)
        )
        images = [picture.image for picture in pictures]
        images = [i if i.size == wanted else i.resize(wanted, Image.Resampling.BICUBIC) for i in images]
        key = f"{shot.content} {wanted}"

        def within(limit: int) -> tuple[ImageLayout, Tensors]:
            if shot.place:
                return prompter.video_form.prepare(prompter, key, images, limit, shot.place)
            return prompter.prepare_image(key, images[0], limit, shot.alone)

        layout, pixels = within(shot.limit)
        while sizing.max_pixels and (area := math.prod(layout.size)) > sizing.max_pixels:
            smaller = within(max(1, layout.tokens * sizing.max_pixels // area))
            if smaller[0].tokens >= layout.tokens:
                break
            layout, pixels = smaller
        left, top, width, height = prompter.family.seen_region(prompter.checkpoint, wanted)
        across, down = first.extent
        units = prompter.family.box_units(prompter.checkpoint, layout.size)
        frame = BoxFrame(left * across, top * down, width * across, height * down, units)
        thumbnail = first.thumbnail() if shot.page else b""
        return _Known(layout, first.original_size, first.image.size, frame, thumbnail), pixels


def _bytes_of(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
