"""Rendering a Jinja chat template, and finding out by trial what it can show."""

import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from vlplat.models.prompt.tool_syntax import ToolSyntax
from vlplat.models.prompt.traits import PromptTraits
from vlplat.protocol.chat import Json
from vlplat.protocol.errors import VlplatError, launch_error

_QUESTION, _ANSWER, _OTHER = "vlplat-question", "vlplat-answer", "vlplat-other"
_CUT = "vlplat-cut"
_THINKING = ("enable_thinking", "thinking")
# What we give a template, and the arguments of transformers' renderer.
_RESERVED = {"messages", "tools", "documents", "add_generation_prompt", "chat_template", "conversations"}
_RESERVED |= {"continue_final_message", "return_assistant_tokens_mask"}
_RESERVED |= {"raise_exception", "strftime_now", "namespace", "dict", "range"}


@dataclass(frozen=True)
class Turn:
    role: str
    parts: Sequence[str | None]  # texts, with None for each image
    fields: Json = field(
        default_factory=dict
    )  # tool_calls and reasoning_content; a result's tool_call_id and name


@dataclass(frozen=True)
class Abilities:
    """Templates leave out what they do not expect, and say nothing."""

    first_system: bool
    later_system: bool
    repeated_roles: bool
    pictured_roles: frozenset[str]
    tool_syntax: ToolSyntax | None


def flatten(parts: Sequence[str | None], image_text: Callable[[int], str]) -> str:
    """`image_text` writes a message's nth image, counted from 1."""
    numbers = iter(range(1, len(parts) + 1))
    return "".join(image_text(next(numbers)) if part is None else part for part in parts)


def unread(variable: str) -> VlplatError:
    message = f"This model's chat template has no use for {variable[:80]!r}. Leave it out."
    return VlplatError(message, 400, "unsupported_parameter", "chat_template_kwargs")


class ChatTemplate:
    def __init__(
        self,
        source: str,
        variables: Mapping[str, Any],
        image_text: Callable[[int], str],
        file: Path | None = None,
        traits: type[PromptTraits] | PromptTraits = PromptTraits,
    ) -> None:
        """`file` is the checkpoint's that holds it, for errors to name."""
        self._where = f" in {file}" if file else ""
        if file and "{{" not in source:
            raise launch_error(
                f"The chat template in {file} has no {{{{ … }}}} to write a message with. Fetch it "
                "again, or give another with --chat-template."
            )
        self.source, self._variables, self._image_text = source, variables, image_text
        self.markers, self._syntaxes = traits.reasoning_markers, traits.tool_syntaxes
        self._takes_parts = True
        if not self._shows_plain_text():
            self._takes_parts = False
            self._takes_parts = not self._shows_plain_text()
        self.abilities = self._try_abilities()

    def reads(self, variable: str) -> bool:
        """Whether a request may set it."""
        code = " ".join(re.findall(r"(?s)\{[{%].*?[%}]\}", self.source))
        is_ours = variable in _RESERVED or variable in self._variables
        return not is_ours and variable in re.findall(r"""(?<![\w.'"])[A-Za-z_]\w*""", code)

    @property
    def has_thinking_switch(self) -> bool:
        return any(map(self.reads, _THINKING))

    def variables(self, given: Json) -> tuple[Json, bool | None]:
        """Those for the template, and whether reasoning is asked for. Clients name that in two ways."""
        switches = [given[name] for name in _THINKING if name in given]
        if any(not isinstance(switch, bool) or switch != switches[0] for switch in switches):
            raise VlplatError("Give enable_thinking as true or false.", param="chat_template_kwargs")
        own = {name: value for name, value in given.items() if name not in _THINKING}
        if (idle := next((name for name in own if not self.reads(name)), None)) is not None:
            raise unread(idle)
        if switches and self.has_thinking_switch:
            own |= dict.fromkeys(_THINKING, switches[0])
        return own, switches[0] if switches else None

    def render(self, turns: Sequence[Turn], tools: Sequence[Json], variables: Json) -> str:
        try:
            return self._render(turns, tools=list(tools) or None, **variables)
        except TemplateError as error:
            raise VlplatError(
                f"The model's chat template refuses these messages: {error}", param="messages"
            ) from error

    def render_unfinished(self, turns: Sequence[Turn], tools: Sequence[Json], variables: Json) -> str:
        """Up to the end of the last turn's text, which the model goes on from."""
        *before, last = turns
        if last.role == "assistant" and isinstance(ending := last.parts[-1], str):
            marked = [*before, Turn(last.role, [*last.parts[:-1], ending + _CUT], last.fields)]
            text = self.render(marked, tools, variables | {"add_generation_prompt": False})
            if _CUT in text:
                return text.rpartition(_CUT)[0]
        raise VlplatError(
            "The model's chat template does not end on the last message's text, so it cannot be continued. "
            "End with an assistant message of text alone.",
            param="continue_final_message",
        )

    def after_answer(self) -> str:
        """What the template writes when the assistant has spoken, which is what a model learns to end on."""
        turns = Turn("user", [_QUESTION]), Turn("assistant", [_ANSWER])
        return self._attempt(*turns, add_generation_prompt=False).partition(_ANSWER)[2]

    def _shows_plain_text(self) -> bool:
        """A template for strings fails on a list of parts, or prints its `repr`, or leaves it out."""
        try:
            text = self._render([Turn("user", [_QUESTION])])
        except TemplateSyntaxError as error:
            raise launch_error(
                f"The chat template{self._where} is not valid Jinja: {error.message} (line {error.lineno}). "
                "Mend it, or give another with --chat-template."
            ) from error
        except TemplateError:
            return False
        return _QUESTION in text and f"'text': '{_QUESTION}'" not in text

    def _try_abilities(self) -> Abilities:
        user, assistant = Turn("user", [_QUESTION]), Turn("assistant", [_ANSWER])
        system = Turn("system", [_OTHER])
        call = {"type": "function", "function": {"name": "vlplat-call", "arguments": {"key": _OTHER}}}
        calling = Turn("assistant", [""], {"tool_calls": [call]})
        tool = {"type": "function", "function": {"name": "vlplat-tool", "description": "", "parameters": {}}}
        used = self._attempt(user, calling, Turn("tool", [_ANSWER]), tools=[tool])
        syntaxes = (own for own in self._syntaxes if f"{own.opening}{own.before_name}vlplat-call" in used)

        def shows_image(before: Sequence[Turn], role: str) -> bool:
            plain = self._attempt(*before, Turn(role, [_OTHER]), user)
            return len(self._attempt(*before, Turn(role, [_OTHER, None]), user)) > len(plain) > 0

        places = {"system": [], "assistant": [user], "tool": [user, calling]}
        return Abilities(
            first_system=_OTHER in self._attempt(system, user),
            later_system=_OTHER in self._attempt(user, assistant, system, user),
            repeated_roles=_OTHER in self._attempt(user, Turn("user", [_OTHER])),
            pictured_roles=frozenset({"user", *(role for role in places if shows_image(places[role], role))}),
            tool_syntax=next(syntaxes, None) if "vlplat-tool" in used and _ANSWER in used else None,
        )

    def _attempt(self, *turns: Turn, **options: Any) -> str:
        with suppress(TemplateError):  # a request that meets the same fault is told
            return self._render(turns, **options)
        return ""

    def _render(self, turns: Sequence[Turn], add_generation_prompt: bool = True, **options: Any) -> str:
        conversation = [{"role": turn.role, "content": self._content(turn), **turn.fields} for turn in turns]
        try:
            [text], _ = render_jinja_template(
                [conversation],
                chat_template=self.source,
                add_generation_prompt=add_generation_prompt,
                **self._variables,
                **options,
            )
        except (TypeError, AttributeError, LookupError, ValueError, ArithmeticError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            if all(frame.filename != "<template>" for frame in frames):
                raise  # not the template's own expressions, and so no fault of the messages
            raise TemplateError(str(error)) from error
        return str(text)

    def _content(self, turn: Turn) -> str | list[dict[str, str]]:
        if not self._takes_parts or ("tool_calls" in turn.fields and list(turn.parts) == [""]):
            return flatten(turn.parts, self._image_text)
        return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in turn.parts]
