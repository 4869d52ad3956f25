"""Decoding and preprocessing images, once for each content and limit."""

import threading
from functools import partial

from cachetools import LRUCache

from vlplat.media.decoder_pool import DecoderPool
from vlplat.models.prompter import ImageLayout, Prompter, PromptImage, Tensors
from vlplat.placement.limits import PIXEL_CACHE_BYTES
from vlplat.protocol.chat import ImagePart

_LAYOUT_TOKENS = 500_000  # about 20 MB


class ImageStore:
    """Thread-safe. Pixels wait here for the encoder; any that do not fit are made again when it asks."""

    def __init__(self, prompter: Prompter, decoders: DecoderPool) -> None:
        self._prompter, self._decoders = prompter, decoders
        self._lock = threading.Lock()
        self._layouts: LRUCache[tuple[str, int, bool], ImageLayout] = LRUCache(
            _LAYOUT_TOKENS, lambda layout: min(len(layout.token_ids) + 16, _LAYOUT_TOKENS)
        )
        self._pixels: LRUCache[str, Tensors] = LRUCache(PIXEL_CACHE_BYTES, _bytes_of)

    def prepare(self, image: ImagePart, limit: int, alone: bool) -> PromptImage:
        with self._lock:
            layout = self._layouts.get((image.digest, limit, alone))
        if layout is None:
            layout, pixels = self._process(image, limit, alone)
            with self._lock:
                self._layouts[image.digest, limit, alone] = layout
                if _bytes_of(pixels) <= PIXEL_CACHE_BYTES:
                    self._pixels[layout.key] = pixels
        return PromptImage(layout, partial(self._take_pixels, layout.key, image, limit, alone))

    def _take_pixels(self, key: str, image: ImagePart, limit: int, alone: bool) -> Tensors:
        with self._lock:
            pixels = self._pixels.pop(key, None)
        return self._process(image, limit, alone)[1] if pixels is None else pixels

    def _process(self, image: ImagePart, limit: int, alone: bool) -> tuple[ImageLayout, Tensors]:
        return self._prompter.prepare_image(image.digest, self._decoders.decode(image), limit, alone)


def _bytes_of(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
