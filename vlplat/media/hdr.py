"""High dynamic range, as an ordinary screen shows it. The curves are those of ITU-R BT.2100."""

from typing import Any

import numpy as np
from PIL import Image

PQ, HLG = TRANSFERS = 16, 18  # as H.273 numbers them
_WHITE_NITS = 203  # of paper, by BT.2408
_KNEE = 0.75  # of white. Above it, highlights are compressed.
_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = {  # by H.273's number for the primaries: BT.2020, and Display P3
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
_ROWS = 256  # at once, which bounds the memory


def tone_map(pixels: Any, peak: int, transfer: int, primaries: int) -> Image.Image:
    """`pixels` are RGB, from 0 to `peak`."""
    coded, levels = np.asarray(pixels), np.arange(peak + 1, dtype=np.float32) / peak
    linear = _pq_nits(levels) if transfer == PQ else _hlg_scene_light(levels)
    # Primaries that are not stated are BT.2020's, as the standard has them.
    matrix = np.eye(3) if primaries == 1 else np.array(_TO_BT709.get(primaries, _TO_BT709[9]))
    shown = np.empty(coded.shape, np.uint8)
    for top in range(0, len(coded), _ROWS):
        nits = linear[coded[top : top + _ROWS]]
        if transfer == HLG:  # for a screen of 1,000 nits
            nits = 1000 * nits * (nits @ _LUMA)[..., None] ** 0.2
        light = (nits @ matrix.T.astype(np.float32)).clip(0) / _WHITE_NITS
        brightest = light.max(-1, keepdims=True).clip(_KNEE)  # one factor for all three keeps the hue
        light *= (1 - (1 - _KNEE) * np.exp((_KNEE - brightest) / (1 - _KNEE))) / brightest
        shown[top : top + _ROWS] = (255 * light.clip(0, 1) ** (1 / 2.4)).round()
    return Image.fromarray(shown)


def _pq_nits(signal: Any) -> Any:
    power = signal ** (32 / 2523)
    return 10_000 * ((power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)


def _hlg_scene_light(signal: Any) -> Any:
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright)
