"""What OpenAI's client may assume of a response and of its stream."""

import json
from typing import get_args

from openai.types.responses import Response, ResponseStreamEvent

_EVENTS = {
    get_args(kind.model_fields["type"].annotation)[0]: kind
    for kind in get_args(get_args(ResponseStreamEvent)[0])
}
_PART = ["content_part.added", "content_part.done"]
_SUMMARY = [f"reasoning_summary_{name}" for name in ("part.added", "text.done", "part.done")]
_ORDER = {  # between an item's first and last events, without its deltas
    "message": [[_PART[0], "output_text.done", _PART[1]]],
    "reasoning": [
        [_PART[0], "reasoning_text.done", _PART[1]],
        [_PART[0], _SUMMARY[0], "reasoning_text.done", _PART[1], *_SUMMARY[1:]],
    ],
    "function_call": [["function_call_arguments.done"]],
    "custom_tool_call": [["custom_tool_call_input.done"]],
}


def checked_response(text):
    """The client itself builds its objects without validating them."""
    Response.model_validate_json(text, strict=True)
    return json.loads(text)


def checked_events(text):
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        if not block.startswith(":"):
            name, data = (line.partition(": ")[2] for line in block.split("\n"))
            _EVENTS[name].model_validate_json(data, strict=True)
            events.append(json.loads(data))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    first, last = events[0]["response"], events[-1]["response"]
    assert (first["id"], first["output"], events[-1]["type"]) == (
        last["id"],
        [],
        f"response.{last['status']}",
    )
    assert len({item["id"] for item in last["output"]}) == len(last["output"])
    if last["status"] != "failed":
        assert {event["output_index"] for event in events[2:-1]} == set(range(len(last["output"])))
        for index, item in enumerate(last["output"]):
            _check_item(item, [event for event in events if event.get("output_index") == index])
    return events


def text_in(item):
    if "content" in item:
        return "".join(part["text"] for part in item["content"])
    return item.get("arguments", item.get("input"))


def _check_item(item, events):
    added, *middle, done = events
    assert (added["type"], done["type"]) == ("response.output_item.added", "response.output_item.done")
    assert (added["item"]["id"], added["item"]["status"], text_in(added["item"])) == (
        item["id"],
        "in_progress",
        "",
    )
    assert done["item"] == item
    assert {event["item_id"] for event in middle} == {item["id"]}
    assert [own["type"].removeprefix("response.") for own in middle if "delta" not in own] in _ORDER[
        item["type"]
    ]
    for kind in {event["type"] for event in middle if "delta" in event} or [None]:
        assert "".join(event["delta"] for event in middle if event["type"] == kind) == text_in(item)
