"""From a request's files to the pictures that the model is shown, each with its share of the budget."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from vlplat.media import budget
from vlplat.media.decoder_pool import Question
from vlplat.media.source import Survey
from vlplat.models.video_form import Place, VideoForm
from vlplat.protocol import limits
from vlplat.protocol.chat import Message
from vlplat.protocol.media import ImagePart, MediaPart, VideoPart

_LEGIBLE_TOKENS = 64  # below this, fewer frames are better than smaller ones


@dataclass(frozen=True)
class Shot:
    """An image, a page, or a step of a video."""

    part: MediaPart
    questions: tuple[Question, ...]
    page: int | None = None
    seconds: tuple[float, ...] = ()
    place: Place | None = None
    limit: int = 0
    alone: bool = False
    pixels: int = 0  # of a still, as its file's header has it

    @property
    def content(self) -> str:
        """Equal for the same pictures of the same files."""
        return " ".join(f"{file.digest}@{at}" for file, at in self.questions)

    @property
    def key(self) -> Hashable:
        """Equal where they are also processed alike."""
        return self.content, self.limit, self.alone, self.place, self.part.sizing


@dataclass(frozen=True)
class ShotPlanner:
    form: VideoForm
    least_tokens: int  # of an image
    context: int
    default_tokens: int  # an image's limit, where there is no budget

    def plan(
        self, messages: Sequence[Message], surveys: Mapping[str, Survey], image_budget: int | None
    ) -> tuple[list[Message], list[Shot]]:
        """`surveys` is by each file's `param`. The messages come back with a part for each picture's place.

        A page or a frame has no size of its own, so with no budget those share half of the context.
        """
        media = [part for message in messages for part in message.parts if not isinstance(part, str)]
        stills = {p.param: _pages(p, surveys[p.param]) for p in media if isinstance(p, ImagePart)}
        pictures = [shot for own in stills.values() for shot in own]
        shared = image_budget or self.context // 2
        others = sum(bool(image_budget or shot.page) for shot in pictures)
        step_cost = self.form.step_tokens or max(self.least_tokens, _LEGIBLE_TOKENS)
        affordable = max(1, (shared // step_cost - others) // max(1, len(media) - len(stills)))

        shots: list[Shot] = []
        laid_out = []
        for message in messages:
            parts: list[str | MediaPart] = []
            for part in message.parts:
                if isinstance(part, str):
                    parts.append(part)
                    continue
                if isinstance(part, ImagePart):
                    own = [replace(shot, alone=len(pictures) == 1) for shot in stills[part.param]]
                    texts = _page_texts(own)
                else:
                    own, texts = self._steps(part, surveys, affordable)
                for shot, text in zip(own, texts, strict=False):
                    is_joined = shot.place is not None and shot.place.index > 0 and self.form.joined
                    parts += [*filter(None, [text]), *[part] * (not is_joined)]
                parts += filter(None, texts[-1:])
                shots += own
                _check_count(shots)
            laid_out.append(replace(message, parts=tuple(parts)))
        sharers = sum(bool(shot.page or shot.place) for shot in shots)
        return laid_out, [self._limited(shot, sharers, image_budget) for shot in shots]

    def least_total(self, shots: Sequence[Shot]) -> int:
        return sum((shot.place and self.form.step_tokens) or self.least_tokens for shot in shots)

    def _steps(
        self, part: VideoPart, surveys: Mapping[str, Survey], affordable: int
    ) -> tuple[list[Shot], list[str]]:
        together = self.form.frames_together
        frames: list[tuple[float, Question]]
        if part.stills:
            duration = len(part.stills) / (fps := part.fps or budget.DEFAULT_FPS)
            frames = [(index / fps, (still, 0)) for index, still in enumerate(part.stills)]
        else:
            start, span = budget.chosen_span(part, surveys[part.param])
            times = (start + at for at in self.form.frame_times(part, span, affordable * together))
            duration, frames = span.duration, [(at, (part, at)) for at in times]
        groups = [frames[start : start + together] for start in range(0, len(frames), together)]
        shots = [
            Shot(
                part,
                tuple(question for _, question in group),
                seconds=tuple(at for at, _ in group),
                place=Place(index, index == len(groups) - 1, together * duration / len(frames)),
            )
            for index, group in enumerate(groups)
        ]
        if self.form.joined:
            return shots, [""] * (len(shots) + 1)
        return shots, self.form.texts([shot.seconds for shot in shots], duration)

    def _limited(self, shot: Shot, sharers: int, image_budget: int | None) -> Shot:
        """A budget replaces the default, and `ImageBudget` then shares it out."""
        limit = image_budget or self.default_tokens
        if shot.part.sizing.low_detail:
            limit = min(limit, budget.LOW_DETAIL_TOKENS)
        if image_budget is None and (shot.page or shot.place):
            limit = min(limit, max(1, self.context // 2 // sharers))
        if shot.place:
            limit = min(limit, self.form.step_tokens or (limit if image_budget else budget.FRAME_TOKENS))
        return replace(shot, limit=limit)


def _pages(part: ImagePart, survey: Survey) -> list[Shot]:
    indices = budget.chosen_pages(part, survey)
    return [
        Shot(part, ((part, index),), index + 1 if survey.is_document else None, pixels=survey.pixels)
        for index in indices
    ]


def _page_texts(shots: Sequence[Shot]) -> list[str]:
    """A lone page is shown as an image is."""
    return [*(f"Page {shot.page}: " * (len(shots) > 1) for shot in shots), ""]


def _check_count(shots: Sequence[Shot]) -> None:
    if sum(len(shot.questions) for shot in shots) > limits.PICTURES:
        raise limits.over_limit(
            f"The request has more than {limits.PICTURES:,} images, pages and frames. Send fewer."
        )
