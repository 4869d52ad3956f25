"""A finished choice, put together from its deltas, with its boxes measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import Field

from vlplat.gateway.validation import Body
from vlplat.media.boxes import find_regions, in_original
from vlplat.protocol.api.openai import Marks
from vlplat.protocol.chat import CallPiece, Delta, Echo, Finished, Token


class BoxOptions(Body):
    image: int | None = Field(None, ge=0, description="Its index in the reply's images. Default: the last.")
    scale: float | None = Field(
        None, ge=0.001, description="What the model writes for the far edges. Default: its family's."
    )


@dataclass(frozen=True)
class ChoiceOutput:
    index: int
    text: str
    reasoning: str
    calls: list[CallPiece]  # each with all of its arguments
    tokens: list[Token]
    regions: Marks  # empty unless boxes were asked for
    end: Finished
    echo: Echo | None = None


def join_deltas(index: int, deltas: Sequence[Delta], end: Finished, boxes: BoxOptions | None) -> ChoiceOutput:
    text, reasoning = "".join(delta.text for delta in deltas), "".join(delta.reasoning for delta in deltas)
    joined: dict[int, CallPiece] = {}
    for piece in (piece for delta in deltas for piece in delta.calls):
        begun = joined.get(piece.index)
        joined[piece.index] = replace(begun, arguments=begun.arguments + piece.arguments) if begun else piece
    calls = list(joined.values())
    tokens = [token for delta in deltas for token in delta.tokens]
    marks, echo = _marks(text, end, boxes) if boxes else {}, deltas[0].echo if deltas else None
    return ChoiceOutput(index, text, reasoning, calls, tokens, marks, end, echo)


def _marks(text: str, end: Finished, options: BoxOptions) -> Marks:
    image = len(end.seen) - 1 if options.image is None else options.image
    units = (options.scale, options.scale) if options.scale else end.seen[image].frame.units
    assert units is not None  # the replica refuses a request that would lack them
    regions = [in_original(region, end.seen[image], units) for region in find_regions(text)]
    boxes, points = ([region for region in regions if len(region.numbers) == count] for count in (4, 2))
    return {
        "boxes": [{"label": box.label, "box": list(box.numbers), "image": image} for box in boxes],
        "points": [{"label": point.label, "point": list(point.numbers), "image": image} for point in points],
    }
