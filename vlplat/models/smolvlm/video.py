"""SmolVLM2's video input: frames of one tile each, among the words that it was trained with."""

from collections.abc import Sequence
from datetime import timedelta

from num2words import num2words
from transformers.models.smolvlm import video_processing_smolvlm as words

from vlplat.models.video_form import VideoForm


class IntroducedFrames(VideoForm):
    def __init__(self, tile_tokens: int) -> None:
        self.step_tokens = tile_tokens

    def texts(self, steps: Sequence[Sequence[float]], duration: float) -> list[str]:
        length = timedelta(seconds=int(duration))
        opening = words.DEFAULT_VIDEO_INTRO.format(frame_count=num2words(len(steps)), video_duration=length)
        stamps = ("{:02}:{:02}".format(*divmod(int(seconds), 60)) for (seconds,) in steps)
        first, *rest = (words.FRAME_TIMESTAMP_MESSAGE.format(timestamp=stamp) for stamp in stamps)
        return [opening + first, *rest, words.DEFAULT_MEDIA_OUTTRO]
