"""InternVL's video input: numbered frames of one tile each."""

from collections.abc import Sequence

from vlplat.models.video_form import VideoForm


class NumberedFrames(VideoForm):
    def __init__(self, tile_tokens: int) -> None:
        self.step_tokens = tile_tokens

    def texts(self, steps: Sequence[Sequence[float]], duration: float) -> list[str]:
        return [*(f"Frame{number}: " for number in range(1, len(steps) + 1)), ""]
