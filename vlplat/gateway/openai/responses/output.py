"""An answer as output items, with the events that announce, fill and close each."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal

from vlplat.gateway.openai.chat import token_logprobs
from vlplat.gateway.openai.responses.items import REASONING_ID_PREFIX
from vlplat.gateway.openai.responses.tools import CUSTOM_INPUT, FreeformTool, Toolset
from vlplat.gateway.outputs import CallOrder, is_whole_json
from vlplat.protocol.api import responses as shapes
from vlplat.protocol.api.openai import TokenLogprob
from vlplat.protocol.chat import Delta, Json, Token

Emit = Callable[[str, Json], None]  # an event's type and its fields, which it must encode at once


class ItemWriter(ABC):
    """One item. It is announced empty, so that a client's deltas add up to what it ends with."""

    id_prefix: str

    def __init__(self, suffix: str, index: int, emit: Emit) -> None:
        self.id = f"{self.id_prefix}{suffix}_{index}"
        self.status: shapes.ItemStatus = "in_progress"
        self._index, self._emit = index, emit
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def is_open(self) -> bool:
        return self.status == "in_progress"

    @property
    def is_whole(self) -> bool:
        """Whether it can be closed when another item begins."""
        return True

    @abstractmethod
    def item(self, is_empty: bool = False) -> shapes.OutputItem: ...

    def open(self) -> None:
        self._emit("response.output_item.added", {"output_index": self._index, "item": self.item(True)})

    def write(self, text: str) -> None:
        self._pieces.append(text)

    def close(self, status: shapes.ItemStatus) -> None:
        self.status = status
        self._emit("response.output_item.done", {"output_index": self._index, "item": self.item()})

    def _event(self, kind: str, **fields: object) -> None:
        self._emit(f"response.{kind}", {"item_id": self.id, "output_index": self._index, **fields})


class ReasoningWriter(ItemWriter):
    id_prefix = REASONING_ID_PREFIX

    def __init__(self, suffix: str, index: int, emit: Emit, has_summary: bool) -> None:
        """Some clients show a summary alone, so one that asks for it gets the thought there too."""
        super().__init__(suffix, index, emit)
        self._has_summary = has_summary

    def item(self, is_empty: bool = False) -> shapes.OutputReasoning:
        return {
            "id": self.id,
            "type": "reasoning",
            "status": self.status,
            "content": [] if is_empty else [self._part("reasoning_text")],
            "summary": [self._part("summary_text")] if self._has_summary and not is_empty else [],
        }

    def open(self) -> None:
        super().open()
        self._event("content_part.added", content_index=0, part=self._part("reasoning_text"))
        if self._has_summary:
            self._event("reasoning_summary_part.added", summary_index=0, part=self._part("summary_text"))

    def write(self, text: str) -> None:
        super().write(text)
        self._event("reasoning_text.delta", content_index=0, delta=text)
        if self._has_summary:
            self._event("reasoning_summary_text.delta", summary_index=0, delta=text)

    def close(self, status: shapes.ItemStatus) -> None:
        self._event("reasoning_text.done", content_index=0, text=self.text)
        self._event("content_part.done", content_index=0, part=self._part("reasoning_text"))
        if self._has_summary:
            self._event("reasoning_summary_text.done", summary_index=0, text=self.text)
            self._event("reasoning_summary_part.done", summary_index=0, part=self._part("summary_text"))
        super().close(status)

    def _part(self, kind: Literal["reasoning_text", "summary_text"]) -> shapes.ReasoningText:
        return {"type": kind, "text": self.text}


class MessageWriter(ItemWriter):
    id_prefix = "msg_"

    def __init__(self, suffix: str, index: int, emit: Emit, tokens: list[Token]) -> None:
        """It takes what gathers in `tokens`, for their logprobs."""
        super().__init__(suffix, index, emit)
        self._tokens = tokens
        self._logprobs: list[TokenLogprob] = []

    def item(self, is_empty: bool = False) -> shapes.OutputMessage:
        content = [] if is_empty else [self._part()]
        return {
            "id": self.id,
            "type": "message",
            "status": self.status,
            "role": "assistant",
            "content": content,
        }

    def open(self) -> None:
        super().open()
        self._event("content_part.added", content_index=0, part=self._part())

    def write(self, text: str) -> None:
        super().write(text)
        logprobs = token_logprobs(self._tokens)
        self._tokens.clear()
        self._logprobs += logprobs
        self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def close(self, status: shapes.ItemStatus) -> None:
        if self._tokens:  # which had no text
            self.write("")
        self._event("output_text.done", content_index=0, text=self.text, logprobs=self._logprobs)
        self._event("content_part.done", content_index=0, part=self._part())
        super().close(status)

    def _part(self) -> shapes.OutputText:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": self._logprobs}


class FunctionCallWriter(ItemWriter):
    id_prefix = "fc_"

    def __init__(self, suffix: str, index: int, emit: Emit, namespace: str | None, name: str) -> None:
        super().__init__(suffix, index, emit)
        self._call_id, self._namespace, self._name = f"call_{suffix[-20:]}_{index}", namespace, name

    @property
    def is_whole(self) -> bool:
        return is_whole_json(self.text)

    def item(self, is_empty: bool = False) -> shapes.OutputCall:
        return {**self._call("function_call"), "arguments": self.text}

    def write(self, text: str) -> None:
        super().write(text)
        self._event("function_call_arguments.delta", delta=text)

    def close(self, status: shapes.ItemStatus) -> None:
        self._event("function_call_arguments.done", name=self._name, arguments=self.text)
        super().close(status)

    def _call(self, kind: Literal["function_call", "custom_tool_call"]) -> shapes.OutputCall:
        call = shapes.OutputCall(
            id=self.id, type=kind, status=self.status, call_id=self._call_id, name=self._name
        )
        if self._namespace:
            call["namespace"] = self._namespace
        return call


class CustomCallWriter(FunctionCallWriter):
    """The model writes the input inside JSON, so it is sent once it is whole."""

    id_prefix = "ctc_"

    def item(self, is_empty: bool = False) -> shapes.OutputCall:
        return {**self._call("custom_tool_call"), "input": self._input()}

    def write(self, text: str) -> None:
        ItemWriter.write(self, text)

    def close(self, status: shapes.ItemStatus) -> None:
        self._event("custom_tool_call_input.delta", delta=self._input())
        self._event("custom_tool_call_input.done", input=self._input())
        ItemWriter.close(self, status)

    def _input(self) -> str:
        try:
            return str(json.loads(self.text)[CUSTOM_INPUT])
        except (ValueError, LookupError, TypeError):  # it was cut short, and its status says so
            return self.text


class OutputItems:
    """Clients follow one item at a time, so each is closed before the next is opened."""

    def __init__(
        self, suffix: str, tools: Toolset, has_summary: bool, has_logprobs: bool, emit: Emit
    ) -> None:
        self._suffix, self._tools, self._emit = suffix, tools, emit
        self._has_summary, self._has_logprobs = has_summary, has_logprobs
        self._writers: list[ItemWriter] = []
        self._tokens: list[Token] = []
        self._order = CallOrder()

    def items(self) -> list[shapes.OutputItem]:
        return [writer.item() for writer in self._writers]

    def add(self, delta: Delta) -> None:
        if self._has_logprobs:
            self._tokens += delta.tokens
        self._write(self._order.add(delta))

    def finish(self, status: shapes.ItemStatus) -> None:
        for delta in self._order.rest():
            if not delta.calls:
                self._close(status)
            self._write(delta)
        is_cut_in_thought = status == "incomplete" and self._writers
        if not is_cut_in_thought and all(isinstance(own, ReasoningWriter) for own in self._writers):
            self._begin(MessageWriter(*self._place(), self._tokens))  # agents wait for a message or a call
        self._close(status)

    def abandon(self) -> None:
        """No event closes the open item, as a client would take that for a call to run."""
        for writer in self._open():
            writer.status = "incomplete"

    def _write(self, delta: Delta) -> None:
        if delta.reasoning:
            if not self._is_writing(ReasoningWriter):
                self._begin(ReasoningWriter(*self._place(), self._has_summary))
            self._writers[-1].write(delta.reasoning)
        if delta.text:
            if not self._is_writing(MessageWriter):
                self._begin(MessageWriter(*self._place(), self._tokens))
            self._writers[-1].write(delta.text)
        for piece in delta.calls:
            if piece.name is not None:
                namespace, tool = self._tools.by_name.get(piece.name, (None, None))
                kind = CustomCallWriter if isinstance(tool, FreeformTool) else FunctionCallWriter
                self._begin(kind(*self._place(), namespace, tool.name if tool else piece.name))
            if piece.arguments:
                self._writers[-1].write(piece.arguments)

    def _is_writing(self, kind: type) -> bool:
        return any(isinstance(last, kind) and last.is_open for last in self._writers[-1:])

    def _place(self) -> tuple[str, int, Emit]:
        return self._suffix, len(self._writers), self._emit

    def _begin(self, writer: ItemWriter) -> None:
        for earlier in self._open():
            if earlier.is_whole:
                earlier.close("completed")
        self._writers.append(writer)
        writer.open()

    def _close(self, status: shapes.ItemStatus) -> None:
        for writer in self._open():
            writer.close(status)

    def _open(self) -> list[ItemWriter]:
        return [writer for writer in self._writers if writer.is_open]
