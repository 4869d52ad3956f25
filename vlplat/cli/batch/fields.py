"""What a column or a JSON key can be called."""

import re
from typing import Literal

Field = Literal["id", "question", "image"]

QUESTION_NAMES = "text, prompt or question"
IMAGE_NAMES = "image, image_path, image_url or file"

_PATTERNS: dict[Field, str] = {
    "id": r"(question)?id",
    "question": r"text|prompt|question",
    "image": r"images?(file|path|url|name)?\d*|file(name|path)?\d*",
}


def plain(name: str) -> str:
    """`Question ID`, `question_id` and `questionId` are one name."""
    return re.sub(r"[\W_]", "", name).casefold()


def field_of(name: str) -> Field | None:
    return next((field for field, pattern in _PATTERNS.items() if re.fullmatch(pattern, plain(name))), None)
