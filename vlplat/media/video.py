"""A video's frames, by their time."""

import bisect
import io
import math
from collections.abc import Iterator
from typing import Any

import av
from packaging.version import Version
from PIL import Image

from vlplat.media.source import Picture, Source, Survey, UndecodableError, acceptable
from vlplat.protocol import formats, limits

_KEPT_PIXELS = 1920 * 1088
# Cameras write tags that are not UTF-8. PyAV 19 reads those by itself, and no longer has the option.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if Version(av.__version__).major < 19 else {}


class VideoFile(Source):
    """It counts packets and never seeks: a browser's recording has neither an index nor a duration.

    Frames that are asked for in order are decoded once at most.
    """

    def __init__(self, data: bytes) -> None:
        self._data, self._format = data, formats.video_container(data)
        if self._format is None:
            raise UndecodableError(f"is not a video in a known format. Send {formats.VIDEOS}.")
        self._keys: list[tuple[int, int]] = []  # a key frame's timestamp, and its packet's number
        stamps, end = [], -math.inf
        for number, packet in enumerate(self._packets()):
            if (stamp := packet.dts if packet.pts is None else packet.pts) is None:
                continue
            if packet.is_keyframe or not self._keys:
                self._keys.append((stamp, number))
            if not packet.is_discard:  # trimmed away by an editor
                stamps.append(stamp)
                end = max(end, stamp + (packet.duration or 0))
        if not stamps:
            raise UndecodableError("has no frames. Send the whole file.")
        self._stamps = sorted(stamps)
        if end == self._stamps[-1]:  # no duration is stated, so the last frame lasts as the others do
            end += (end - self._stamps[0]) / max(1, len(stamps) - 1)
        self.survey = Survey(len(stamps), duration=(end - self._stamps[0]) * self._tick)
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._last: av.VideoFrame | None = None

    def picture(self, at: float, enough: int) -> Picture:
        moment = self._stamps[0] + (at + 0.001) / self._tick  # some containers round to milliseconds
        frame = self._frame(self._stamps[bisect.bisect_right(self._stamps, moment) - 1])
        shown = round(frame.width * self._pixel_aspect) or 1, frame.height
        scale = min(1.0, math.sqrt(_KEPT_PIXELS / math.prod(shown)))
        width, height = (max(1, round(side * scale)) for side in shown)
        image: Image.Image = frame.to_image(width=width, height=height, interpolation="BICUBIC")  # type: ignore[no-untyped-call]
        if turns := round(frame.rotation / 90) % 4:
            image = image.rotate(90 * turns, expand=True)
        return acceptable(image, shown[::-1] if turns % 2 else shown)

    def _frame(self, stamp: int) -> av.VideoFrame:
        key_stamp, key_number = self._keys[max(0, bisect.bisect_right(self._keys, (stamp, math.inf)) - 1)]
        if self._last is None or self._last.pts is None or not key_stamp <= self._last.pts <= stamp:
            self._frames, self._last = self._decode_from(key_number), None
        while self._last is None or (self._last.pts or 0) < stamp:
            if (frame := next(self._frames, None)) is None:
                break
            self._last = frame
        if self._last is None:
            raise UndecodableError("has frames that cannot be decoded. Save it again as H.264 in MP4.")
        return self._last

    def _decode_from(self, first: int) -> Iterator[av.VideoFrame]:
        for number, packet in enumerate(self._packets()):
            if number >= first:
                yield from packet.decode()

    def _packets(self) -> "Iterator[av.Packet[av.VideoStream]]":
        options = {"max_pixels": str(2 * limits.FRAME_PIXELS), "protocol_whitelist": "none"}
        file = io.BytesIO(self._data)
        with av.open(file, "r", self._format, options=options, **_LENIENT_TAGS) as container:
            pictures = (s for s in container.streams.video if not s.disposition & s.disposition.attached_pic)
            if (stream := next(pictures, None)) is None or not stream.time_base:
                raise UndecodableError("has no picture track. Send a video, not sound.")
            if stream.codec_context is None:
                raise UndecodableError("is in a codec that cannot be read. Save it again as H.264 in MP4.")
            if stream.codec_context.width * stream.codec_context.height > limits.FRAME_PIXELS:
                raise UndecodableError(
                    f"has frames of more than {limits.FRAME_PIXELS // 10**6} megapixels. Send a smaller one."
                )
            stream.codec_context.options = {"max_pixels": options["max_pixels"]}
            self._tick, self._pixel_aspect = float(stream.time_base), float(stream.sample_aspect_ratio or 1)
            yield from container.demux(stream)
