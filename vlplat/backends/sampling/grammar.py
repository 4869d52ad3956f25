"""Holding an answer to a JSON schema, a regular expression or its tools' signatures, with llguidance."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from vlplat.backends.sampling.schemas import cause_of, type_alone, unenforceable, value_rule
from vlplat.models.prompt.output_format import OutputFormat
from vlplat.models.prompt.tool_syntax import literal
from vlplat.protocol.chat import Tool
from vlplat.protocol.errors import VlplatError

if TYPE_CHECKING:
    from vlplat.models.tokenizer.vocabulary import Vocabulary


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
                f"The answer cannot be held to its schema: {cause_of(self._matcher.get_error())}. Simplify "
                "the schema.",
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

    def constrain(self, form: OutputFormat) -> Constraint:
        param = "response_format" if form.schema is not None else "tools"
        param = param if form.pattern is None else "structured_outputs"
        if self._tokenizer is None:
            message = (
                f"{param} needs a stop token, and this checkpoint states none. Give it an eos_token_id in "
                "generation_config.json."
            )
            raise VlplatError(message, 400, "unsupported_parameter", param)
        matcher = self._compile(_grammar(form, [_call(form, tool) for tool in form.tools.allowed]))
        if matcher.is_error() and form.tools.allowed:
            calls = [self._call_that_compiles(form, tool) for tool in form.tools.allowed]
            matcher = self._compile(_grammar(form, calls))
        if matcher.is_error() and form.tools.allowed:  # together, they are over one of llguidance's limits
            matcher = self._compile(_grammar(form, [_loose_call(form, tool) for tool in form.tools.allowed]))
        if matcher.is_error() and form.pattern is not None:
            cause = cause_of(matcher.get_error())
            message = f"The regular expression cannot be enforced: {cause}. Write it in another way."
            raise VlplatError(message, 400, "invalid_schema", param)
        if matcher.is_error():
            faulty = (
                tool.param
                for tool in form.tools.allowed
                if self._alone(form, _loose_call(form, tool)).is_error()
            )
            raise unenforceable(next(faulty, param), cause_of(matcher.get_error()))
        return Constraint(matcher)

    def _call_that_compiles(self, form: OutputFormat, tool: Tool) -> str:
        matcher = self._alone(form, call := _call(form, tool))
        if matcher.is_error() and tool.strict:
            raise unenforceable(tool.param, cause_of(matcher.get_error()))
        return _loose_call(form, tool) if matcher.is_error() else call

    def _alone(self, form: OutputFormat, call: str) -> LLMatcher:
        return self._compile(f"start: {call}{_common_rules(form)}")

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


def _grammar(form: OutputFormat, calls: Iterable[str]) -> str:
    tools, call_start, bodies, rules = form.tools, literal(form.syntax.opening), [], []
    if tools.allowed:
        more = f"(SPACE? {call_start} call)*" if tools.several else ""
        is_free = form.schema is None and not tools.required
        bodies += ["TEXT", "text_then_call calls"] if is_free else [f"SPACE? {call_start} calls"]
        rules += [f"calls: call {more} SPACE?", f"call: {_either(calls)}"]
    if form.schema is not None and not tools.required:
        bodies.append(f"SPACE? {value_rule(form.schema, True)}")
    if form.pattern is not None:
        bodies.append(f"/{regex_to_lark(form.pattern, '')}/")
    body, gap = _either(bodies), "" if form.pattern is None else "SPACE? "
    thinking = _either([f"thought {gap}{body}", *["thought_then_call calls"] * bool(tools.allowed)])
    may_begin = form.may_reason or "TEXT" in bodies
    start = thinking if form.reasons else _either([f"begun {thinking}", body]) if may_begin else body
    return "\n".join([f"start: {start}", *rules]) + _common_rules(form)


def _common_rules(form: OutputFormat) -> str:
    return f"""
TEXT: /(?s:.*)/
SPACE: /[ \\n]{{1,2}}/
begun[lazy]: /[ \\n]{{0,2}}/ {literal(form.markers.start)}
thought[lazy]: TEXT {literal(form.markers.end)}
thought_then_call[lazy]: /((?s:.*)\\n)?/ {literal(form.syntax.opening)}
text_then_call[lazy]: TEXT {literal(form.syntax.opening)}
{form.syntax.rules}
"""


def _call(form: OutputFormat, tool: Tool) -> str:
    return form.syntax.grammar(tool, lambda schema: value_rule(schema, tool.strict))


def _loose_call(form: OutputFormat, tool: Tool) -> str:
    if tool.strict:
        return _call(form, tool)
    return form.syntax.grammar(tool, lambda schema: value_rule(type_alone(schema), False))


def _either(rules: Iterable[str]) -> str:
    return "(" + " | ".join(rules) + ")"
