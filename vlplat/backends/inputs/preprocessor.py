"""From a file to the pixels that the encoder takes, in this process."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from PIL import Image

from vlplat.backends.devices import hardware
from vlplat.backends.inputs.media_items import MediaItem
from vlplat.media.budget import enough_pixels, resized
from vlplat.media.decoder_pool import DecodeRequest, DecoderPool
from vlplat.media.reader import DecodedImage
from vlplat.models.prompt.builder import ImageLayout, PromptBuilder, Tensors
from vlplat.models.prompt.video import Place
from vlplat.placement.limits import PREPROCESSED_IMAGES
from vlplat.protocol.media import BoxFrame, Size, Sizing


@dataclass(frozen=True)
class ImageOptions:
    """All that decides a picture's pixels."""

    content: str
    limit: int
    sizing: Sizing
    alone: bool
    place: Place | None
    size: Size | None  # of its video's first frame

    @classmethod
    def of(cls, item: MediaItem, size: Size | None) -> Self:
        return cls(item.content, item.limit, item.part.sizing, item.alone, item.place, size)


@dataclass(frozen=True)
class ImageInfo:
    """What is remembered of a picture once its pixels have gone."""

    layout: ImageLayout
    original_size: Size
    decoded_size: Size
    frame: BoxFrame


Preprocessed = tuple[ImageInfo, Tensors]


class Preprocessor:
    def __init__(
        self,
        prompt_builder: PromptBuilder,
        decoders: DecoderPool,
        dtype: torch.dtype,
        at_once: int = PREPROCESSED_IMAGES,
    ) -> None:
        """`dtype` is the encoder's, which would round the pixels to it anyway."""
        # Threads of its own, since the allocator keeps for each thread the most that it has ever used.
        self._threads = ThreadPoolExecutor(at_once, "preprocess", hardware.use_one_core)
        self._prompt_builder, self._decoders, self._dtype = prompt_builder, decoders, dtype

    def submit(self, requests: Sequence[DecodeRequest], options: ImageOptions) -> Future[Preprocessed]:
        return self._decoders.submit(requests, partial(self._in_turn, options), enough_pixels(options.limit))

    def _in_turn(self, options: ImageOptions, decoded: Sequence[DecodedImage]) -> Preprocessed:
        return self._threads.submit(self._process, options, decoded).result()

    def _process(self, options: ImageOptions, decoded: Sequence[DecodedImage]) -> Preprocessed:
        first, sizing, prompt_builder = decoded[0], options.sizing, self._prompt_builder
        family, checkpoint = prompt_builder.family, prompt_builder.checkpoint
        wanted = resized(options.size or first.image.size, sizing, family.side_step(checkpoint))
        images = [own.image for own in decoded]
        images = [i if i.size == wanted else i.resize(wanted, Image.Resampling.BICUBIC) for i in images]
        key = f"{options.content} {wanted}"

        def within(limit: int) -> tuple[ImageLayout, Tensors]:
            if options.place:
                return prompt_builder.prepare_frames(key, images, limit, options.place)
            return prompt_builder.prepare_image(key, images[0], limit, options.alone)

        layout, pixels = within(options.limit)
        while sizing.max_pixels and (area := math.prod(layout.size)) > sizing.max_pixels:
            smaller = within(max(1, layout.tokens * sizing.max_pixels // area))
            if smaller[0].tokens >= layout.tokens:
                break
            layout, pixels = smaller
        left, top, width, height = family.seen_region(checkpoint, wanted)
        across, down = first.extent
        units = family.box_units(checkpoint, layout.size)
        frame = BoxFrame(
            left * across, top * down, width * across, height * down, units, family.boxes_y_first
        )
        narrowed = {
            name: own.to(self._dtype) if own.is_floating_point() and own.dim() > 1 else own
            for name, own in pixels.items()
        }
        return ImageInfo(layout, first.original_size, first.image.size, frame), narrowed
