"""Holding an answer to a JSON schema or to its tools' signatures, with llguidance."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from vlplat.models.text.answer_form import END_THINK, THINK, AnswerForm
from vlplat.models.text.tool_syntax import OPEN, XmlCalls, literal
from vlplat.protocol.chat import Json, Tool
from vlplat.protocol.errors import VlplatError

if TYPE_CHECKING:
    from vlplat.models.text.vocabulary import Vocabulary

# With free white space, a model that wants to stop writes line breaks until the context is full.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9]")  # look-around and back-references
_IDLE = [("propertyNames", {"type": "string"}), ("uniqueItems", False)]
_COMMON = f"""
TEXT: /(?s:.*)/
SPACE: /[ \\n]{{1,2}}/
begun[lazy]: /[ \\n]{{0,2}}/ {literal(THINK)}
thought[lazy]: TEXT {literal(END_THINK)}
text_then_call[lazy]: TEXT {literal(OPEN)}
parameter_text[lazy]: TEXT {literal(XmlCalls.VALUE_END)}
"""


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def allowed(self, size: int) -> np.ndarray[Any, np.dtype[np.bool_]]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise VlplatError(
                f"The answer cannot be held to its schema: {_cause(self._matcher.get_error())}. Simplify the "
                "schema.",
                400,
                "invalid_schema",
            )


class Grammars:
    """Thread-safe."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary, self._size = vocabulary, size

    @cached_property
    def _tokenizer(self) -> LLTokenizer | None:
        """It takes a second to make, which most launches are spared."""
        if not (stops := sorted(id_ for id_ in self._vocabulary.stop_ids if id_ < self._size)):
            return None
        return LLTokenizer(TokenizerWrapper(_Tokens(self._vocabulary, self._size, stops)), eos_token=stops)

    def constrain(self, form: AnswerForm) -> Constraint:
        param = "response_format" if form.schema is not None else "tools"
        if self._tokenizer is None:
            message = f"{param} needs a stop token, and this checkpoint states none. Leave it out."
            raise VlplatError(message, 400, "unsupported_parameter", param)
        matcher = self._compile(_grammar(form))
        if not matcher.is_error():
            return Constraint(matcher)
        for tool in form.tools.allowed:  # to name the one at fault
            own = self._compile(f"start: {_call(form, tool)}{_COMMON}")
            if own.is_error():
                matcher, param = own, tool.param
                break
        raise _unenforceable(param, matcher.get_error())

    def _compile(self, rules: str) -> LLMatcher:
        assert self._tokenizer
        # Forcing would pick among a fixed text's spellings with a tokenizer; the model does that better.
        grammar = '%llguidance {"no_forcing": true}\n' + rules
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


class _Tokens:
    """A vocabulary as llguidance takes it. No grammar allows a token that has no text."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, stops: list[int]) -> None:
        self.eos_token_id = stops[0]
        texts = (b"" if vocabulary.is_hidden(id_) else vocabulary.token_bytes(id_) for id_ in range(size))
        self.tokens = [b"" if id_ in stops or text[:1] == b"\xff" else text for id_, text in enumerate(texts)]
        self.special_token_ids = [id_ for id_, text in enumerate(self.tokens) if not text]
        for id_ in self.special_token_ids:
            self.tokens[id_] = f"<{id_}>".encode()
        self._single = {text[0]: id_ for id_, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._single[byte] for byte in text if byte in self._single]


def checked_schema(schema: Json, strict: bool, param: str) -> Json:
    """For an engine with grammars of its own, which may pass over in silence what it cannot enforce."""
    if error := LLMatcher.validate_grammar(f"start: {_value(schema, strict)}"):
        raise _unenforceable(param, error)
    checked: Json = _enforceable(schema, strict)
    return checked


def _grammar(form: AnswerForm) -> str:
    tools, bodies, rules = form.tools, [], []
    if tools.allowed:
        more = f"(SPACE? {literal(OPEN)} call)*" if tools.several else ""
        is_free = form.schema is None and not tools.required
        bodies += ["TEXT", "text_then_call calls"] if is_free else [f"SPACE? {literal(OPEN)} calls"]
        rules += [f"calls: call {more} SPACE?", f"call: {_either(_call(form, t) for t in tools.allowed)}"]
    if form.schema is not None and not tools.required:
        bodies.append(f"SPACE? {_value(form.schema, True)}")
    opening = "thought" if form.reasons else "(begun thought)?" if form.may_reason or "TEXT" in bodies else ""
    return "\n".join([f"start: {opening} {_either(bodies)}", *rules]) + _COMMON


def _call(form: AnswerForm, tool: Tool) -> str:
    return form.syntax.grammar(tool, lambda schema: _value(schema, tool.strict))


def _either(rules: Iterable[str]) -> str:
    return "(" + " | ".join(rules) + ")"


def _value(schema: Json, strict: bool) -> str:
    options = _JSON_STYLE | {"lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps(_enforceable(schema, strict) | {'x-guidance': options})}"


def _enforceable(schema: Any, strict: bool) -> Any:
    """Without what llguidance would refuse, and either says nothing or need not be enforced."""
    if isinstance(schema, list):
        return [_enforceable(item, strict) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for name, value in schema.items():
        if name in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
            kept[name] = {key: _enforceable(own, strict) for key, own in value.items()}
        elif (name, value) in _IDLE or (name == "pattern" and not strict and _NOT_REGULAR.search(str(value))):
            continue
        else:
            kept[name] = value if name in ("const", "enum") else _enforceable(value, strict)
    return kept


def _unenforceable(param: str, error: str) -> VlplatError:
    message = f"The schema in {param} cannot be enforced: {_cause(error)}. Mend or remove that part."
    return VlplatError(message, 400, "invalid_schema", param)


def _cause(error: str) -> str:
    """Its later lines quote the grammar."""
    first, _, rest = error.partition("\n")
    if reason := re.search(r"(?m)^error: (.*)", rest):  # of a pattern
        first += f" {reason[1]}"
    first = re.sub("Enable 'coerce_one_of'.*", "Write anyOf", first)  # no request can set that
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", first)[:300].rstrip(". ")
