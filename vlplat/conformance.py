"""What every backend and family must do, checked from outside on a running model. `check` is public."""

import base64
import io
import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import quote

import httpx
from PIL import Image

from vlplat.protocol import settings
from vlplat.protocol.api import sse, trust
from vlplat.protocol.chat import Json

__all__ = ["check"]

_CHAT = "/v1/chat/completions"
_TOKENS = 16
_CANCEL_SECONDS = 30.0
_CHOICE = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
_CHOICE_ALONE = _CHOICE | {"additionalProperties": False}


def check(model: str, endpoint: str | None = None, api_key: str | None = None) -> None:
    """Raises an AssertionError that lists each check that failed.

    The model must have no other requests, and a key must be an admin's. The defaults are those of `Client`.
    """
    url = settings.parse_endpoint(endpoint) if endpoint else trust.own_endpoint()
    verify = trust.client_context(url)
    headers = {"Authorization": f"Bearer {key}"} if (key := api_key or settings.api_key()) else {}
    with httpx.Client(
        base_url=url.geturl(), headers=headers, timeout=600, trust_env=False, verify=verify
    ) as http:
        served, failures = _ServedModel(http, model), []
        for run_check in _CHECKS:
            try:
                run_check(served)
            except AssertionError as failure:
                failures.append(f"{run_check.__name__.strip('_').replace('_', ' ')}: {failure}")
    _expect(not failures, "\n  ".join([f"{model} does not conform.", *failures]))


def _expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


class _ServedModel:
    def __init__(self, http: httpx.Client, model: str) -> None:
        self._http, self._model, self._path = http, model, f"/v1/models/{quote(model, safe='')}"
        info = _body(http.get(self._path))
        self.supports, self.context = info["supports"], info["context_length"]
        _expect(self.context, f"{model} is not ready.")
        file = io.BytesIO()
        Image.linear_gradient("L").resize((224, 56)).save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        self._image = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}

    @cached_property
    def baseline(self) -> Json:
        """Asked twice, since a cache may change a first answer's rounding."""
        self.answer()
        return self.answer()

    def request(self, text: str = "Describe this picture.", **fields: object) -> Json:
        messages = [{"role": "user", "content": [self._image, {"type": "text", "text": text}]}]
        usual = {"temperature": 0, "max_tokens": _TOKENS, "enable_thinking": False}
        return {"model": self._model, "messages": messages} | usual | fields

    def post(self, route: str = _CHAT, **fields: Any) -> httpx.Response:
        return self._http.post(route, json=self.request(**fields))

    def answer(self, **fields: Any) -> Json:
        """Its one choice, with the usage."""
        body = _body(self.post(**fields))
        choice = body["choices"][0]
        return {**choice, "text": choice["message"]["content"], "usage": body["usage"]}

    @contextmanager
    def streaming(self, **fields: Any) -> Iterator[Iterator[Json]]:
        request = self.request(stream=True, stream_options={"include_usage": True}, **fields)
        with self._http.stream("POST", _CHAT, json=request) as sent:
            _expect(sent.is_success, f"a stream got the status {sent.status_code}")
            yield (json.loads(data) for data in sse.iter_data(sent.iter_bytes()) if data != sse.DONE)

    def streamed(self, **fields: Any) -> Json:
        with self.streaming(**fields) as stream:
            *chunks, last = stream
        _expect(last.get("usage"), f"a stream ended with {last}")
        choices = [chunk["choices"][0] for chunk in chunks]
        text = "".join(choice["delta"].get("content") or "" for choice in choices)
        return {"text": text, "finish_reason": choices[-1]["finish_reason"], "usage": last["usage"]}

    def total(self, stat: str) -> int:
        replicas = _body(self._http.get(f"{self._path}/replicas"))
        return sum(replica["stats"].get(stat, 0) for replica in replicas)


def _body(response: httpx.Response) -> Any:
    _expect(response.is_success, f"status {response.status_code}: {response.text[:300]}")
    return response.json()


def _expect_refusal(response: httpx.Response, code: str, name: str = "") -> None:
    error = response.json()["error"] if response.status_code == 400 else {}
    is_named = error.get("code") == code and name in error["message"]
    _expect(is_named, f"expected a 400 with {code} {name}, not {response.status_code} {response.text[:300]}")


def _summary(answer: Json) -> tuple[object, ...]:
    usage = answer["usage"]
    return answer["text"], answer["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"]


def _streamed_and_plain_answers_agree(served: _ServedModel) -> None:
    plain, streamed = _summary(served.baseline), _summary(served.streamed())
    _expect(plain == streamed, f"{plain} became {streamed}")


def _usage_counts_the_prompt_and_the_answer(served: _ServedModel) -> None:
    usage, counted = served.baseline["usage"], _body(served.post("/v1/chat/count"))
    prompt, image_tokens = usage["prompt_tokens"], usage["prompt_tokens_details"]["image_tokens"]
    _expect(0 < image_tokens < prompt, f"{image_tokens} of the prompt's {prompt} tokens are the image's")
    agree = (prompt, image_tokens) == (counted["prompt_tokens"], counted["image_tokens"])
    _expect(agree, f"{usage} or {counted}")
    least = _TOKENS if served.baseline["finish_reason"] == "length" else 1
    is_right = least <= usage["completion_tokens"] <= _TOKENS
    _expect(is_right, f"max_tokens of {_TOKENS} gave {_summary(served.baseline)}")


def _a_stop_string_ends_the_answer_and_is_not_sent(served: _ServedModel) -> None:
    whole = served.baseline["text"]
    from_middle = sorted(range(len(whole)), key=lambda at: abs(at - len(whole) // 2))
    pieces = (whole[at : at + size] for size in (3, 1) for at in from_middle)
    stop = next((piece for piece in pieces if piece.strip() and "\ufffd" not in piece), None)
    _expect(stop, f"the answer {whole!r} has no text to stop at")
    for answer in (served.answer(stop=[stop]), served.streamed(stop=[stop])):
        got, wanted = (answer["text"], answer["finish_reason"]), (whole[: whole.index(str(stop))], "stop")
        _expect(got == wanted, f"stopping {whole!r} at {stop!r} gave {got}")


def _a_client_that_leaves_cancels_its_request(served: _ServedModel) -> None:
    is_endless, baseline = "ignore_eos" in served.supports, served.baseline
    completed, deadline = served.total("completed"), time.monotonic() + _CANCEL_SECONDS
    with served.streaming(max_tokens=None, ignore_eos=is_endless) as chunks:
        for chunk in chunks:
            if chunk["choices"] and chunk["choices"][0]["delta"].get("content"):
                break
    while served.total("open") + served.total("requests"):
        _expect(time.monotonic() < deadline, f"it still ran after {_CANCEL_SECONDS:g} s")
        time.sleep(0.05)
    _expect(not is_endless or served.total("completed") == completed, "it ran to its end")
    _expect(_summary(served.answer()) == _summary(baseline), "the next answer differs")


def _a_prompt_that_overflows_is_refused_before_a_stream_begins(served: _ServedModel) -> None:
    for stream in (False, True):
        _expect_refusal(served.post(text="1 + " * served.context, stream=stream), "context_length_exceeded")


def _an_answer_that_overflows_is_not_refused(served: _ServedModel) -> None:
    with served.streaming(max_tokens=served.context) as chunks:
        for chunk in chunks:
            _expect("error" not in chunk, str(chunk))
            if not chunk["choices"] or chunk["choices"][0]["delta"].get("content"):
                break


def _shows_logprobs(answer: Json) -> bool:
    tokens = answer["logprobs"]["content"]
    return bool(tokens) and all(token["logprob"] <= 0 and len(token["top_logprobs"]) == 2 for token in tokens)


def _is_choice(text: str | None) -> bool:
    return "".join((text or "").split()) in ('{"colour":"red"}', '{"colour":"blue"}')


def _calls_the_tool(answer: Json) -> bool:
    functions = [call["function"] for call in answer["message"].get("tool_calls") or ()]
    return [(own["name"], _is_choice(own["arguments"])) for own in functions] == [("paint", True)]


def _ends_its_thought(answer: Json) -> bool:
    usage = answer["usage"]
    has_more = usage["completion_tokens_details"]["reasoning_tokens"] < usage["completion_tokens"]
    return bool(has_more or answer["finish_reason"] == "stop")


_AS_IT_LIKES = {"enable_thinking": None}
_TOOL = {"type": "function", "function": {"name": "paint", "parameters": _CHOICE_ALONE}}
_SCHEMA = {"type": "json_schema", "json_schema": {"name": "choice", "schema": _CHOICE_ALONE}}
# For each feature, fields that ask for it, and whether an answer shows it.
_FEATURES: dict[str, tuple[Json, Callable[[Json], bool] | None]] = {
    "logprobs": ({"logprobs": True, "top_logprobs": 2}, _shows_logprobs),
    "logit_bias": (
        {"logit_bias": {"70": 100}, "max_tokens": 4},
        lambda answer: bool(re.fullmatch(r"(?s)(.*)\1{3}", answer["text"].replace(" ", ""))),
    ),
    "response_format": ({"response_format": _SCHEMA, "max_tokens": 256}, lambda own: _is_choice(own["text"])),
    "tools": (
        {"tools": [_TOOL], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 256},
        _calls_the_tool,
    ),
    "ignore_eos": ({"ignore_eos": True}, lambda answer: answer["usage"]["completion_tokens"] == _TOKENS),
    "chat_template_kwargs": ({"chat_template_kwargs": {"read_by_no_template": 1}}, None),
    "reasoning_effort": (
        {"reasoning_effort": "minimal", "max_tokens": 192, **_AS_IT_LIKES},
        _ends_its_thought,
    ),
    "thinking_budget": ({"thinking_budget": 4, "max_tokens": 32, **_AS_IT_LIKES}, _ends_its_thought),
    "min_tokens": (
        {"min_tokens": _TOKENS, "stop": list("etaoin ")},
        lambda answer: answer["usage"]["completion_tokens"] == _TOKENS,
    ),
    "stop_token_ids": (
        {"logit_bias": {"70": 100}, "stop_token_ids": [70]},
        lambda answer: (answer["text"], answer["finish_reason"]) == ("", "stop"),
    ),
    "structured_outputs": (
        {"structured_outputs": {"choice": ["red", "blue"]}},
        lambda answer: answer["text"] in ("red", "blue"),
    ),
}


def _a_feature_works_or_is_refused_by_name(served: _ServedModel) -> None:
    for name, (fields, shows) in _FEATURES.items():
        if name == "stop_token_ids" and "logit_bias" not in served.supports:  # by which it shows
            continue
        # A model that does not think refuses an effort on any backend.
        is_refused = name == "reasoning_effort" and served.post(_CHAT, **fields | {"max_tokens": 1}).is_error
        if shows and name in served.supports and not is_refused:
            _expect(shows(answer := served.answer(**fields)), f"{name} gave {answer}")
        else:
            _expect_refusal(served.post(**fields), "unsupported_parameter", name if shows else "")


_CHECKS = (
    _streamed_and_plain_answers_agree,
    _usage_counts_the_prompt_and_the_answer,
    _a_stop_string_ends_the_answer_and_is_not_sent,
    _a_client_that_leaves_cancels_its_request,
    _a_prompt_that_overflows_is_refused_before_a_stream_begins,
    _an_answer_that_overflows_is_not_refused,
    _a_feature_works_or_is_refused_by_name,
)
