"""Rendering a Jinja chat template, whether it takes a message's content as parts or as one string."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from vlplat.protocol.errors import VlplatError, launch_error

Turn = tuple[str, Sequence[str | None]]  # a role, and its texts with None for each image

_QUESTION, _ANSWER = "vlplat-question", "vlplat-answer"
_TEMPLATE_FAULTS = (TemplateError, TypeError, AttributeError, LookupError, ValueError)


def flatten(parts: Sequence[str | None], image_text: Callable[[int], str]) -> str:
    """`image_text` writes a message's nth image, counted from 1."""
    numbers = iter(range(1, len(parts) + 1))
    return "".join(image_text(next(numbers)) if part is None else part for part in parts)


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any], image_text: Callable[[int], str]) -> None:
        self._source, self._variables, self._image_text = source, variables, image_text
        self._takes_parts = True
        if not self._shows_plain_text():
            self._takes_parts = False
            self._takes_parts = not self._shows_plain_text()

    def render(self, turns: Sequence[Turn]) -> str:
        try:
            return self._render(turns, True)
        except _TEMPLATE_FAULTS as error:
            raise VlplatError(
                f"The model's chat template refuses these messages: {error}", param="messages"
            ) from error

    def after_answer(self) -> str:
        """What the template writes when the assistant has spoken, which is what a model learns to end on."""
        with suppress(*_TEMPLATE_FAULTS):  # a request that meets the same fault is told
            text = self._render([("user", [_QUESTION]), ("assistant", [_ANSWER])], False)
            return text.partition(_ANSWER)[2]
        return ""

    def _shows_plain_text(self) -> bool:
        """A template for strings fails on a list of parts, or prints its `repr`, or leaves it out."""
        try:
            text = self._render([("user", [_QUESTION])], True)
        except TemplateSyntaxError as error:
            raise launch_error(
                f"The chat template is not valid Jinja: {error.message} (line {error.lineno}). Mend it, or "
                "give another with --chat-template."
            ) from error
        except _TEMPLATE_FAULTS:
            return False
        return _QUESTION in text and f"'text': '{_QUESTION}'" not in text

    def _render(self, turns: Sequence[Turn], add_generation_prompt: bool) -> str:
        conversation = [{"role": role, "content": self._content(parts)} for role, parts in turns]
        [text], _ = render_jinja_template(
            [conversation],
            chat_template=self._source,
            add_generation_prompt=add_generation_prompt,
            **self._variables,
        )
        return str(text)

    def _content(self, parts: Sequence[str | None]) -> str | list[dict[str, str]]:
        if not self._takes_parts:
            return flatten(parts, self._image_text)
        return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
