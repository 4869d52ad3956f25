"""Text completions from a real server, through the `openai` package."""

import json
import random

import httpx
import openai
import psutil
import pytest
import torch

from tests.support.local import Oracle
from vlplat.gateway.openai.completions import CompletionBody

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # how `openai` marks the whole route

TEXT = "The cat sat on the mat, and the café was shut."


@pytest.fixture(scope="module")
def create(site):
    with openai.OpenAI(base_url=f"{site.url}/v1", api_key="unused", max_retries=0) as client:
        yield lambda prompt, **fields: client.completions.create(
            prompt=prompt, **{"model": "tiny", "temperature": 0} | fields
        )


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny("qwen3_vl"))


def test_text_and_token_ids_are_continued_as_generate_does(create, oracle):
    inputs = oracle.processor.tokenizer(TEXT, return_tensors="pt")
    expected = oracle.continue_from(inputs, 16)
    for prompt in (TEXT, inputs["input_ids"][0].tolist()):
        reply = create(prompt, logprobs=0)
        openai.types.Completion.model_validate(reply.to_dict())
        [choice] = reply.choices
        assert (choice.text, choice.finish_reason) == (oracle.processor.decode(expected.ids), "length")
        assert choice.logprobs.token_logprobs == pytest.approx(expected.logprobs, abs=2e-3)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected.prompt_tokens, 16)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs_are_transformers_also_for_a_prompt_that_is_cached(create, oracle, max_tokens):
    rng = random.Random(0)
    start = [rng.randrange(40, 120) for _ in range(70)]
    prompts = [start, [*start, 50, 60], [77]]
    create(prompts)
    reply = create(prompts, echo=True, logprobs=1, max_tokens=max_tokens, seed=1234)
    for ids, choice in zip(prompts, reply.choices, strict=True):
        with torch.no_grad():
            rows = oracle.model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        got = choice.logprobs
        assert len(got.tokens) == len(ids) + max_tokens
        assert (got.token_logprobs[0], got.top_logprobs[0]) == (None, None)
        expected = rows[range(len(rows)), ids[1:]].tolist()
        assert got.token_logprobs[1 : len(ids)] == pytest.approx(expected, abs=2e-3)
        best = [max(top.values()) for top in got.top_logprobs[1 : len(ids)]]
        assert best == pytest.approx(rows.amax(-1).tolist(), abs=2e-3)
        assert choice.text.startswith(oracle.processor.decode(ids))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (143, 3 * max_tokens)


def test_token_that_ends_the_answer_has_its_logprob_as_harnesses_cut_the_last_off(create, oracle):
    tokenizer = oracle.processor.tokenizer
    ending = {tokenizer.convert_tokens_to_ids("<|im_end|>"): 100}
    [choice] = create(TEXT, echo=True, logprobs=1, max_tokens=1, logit_bias=ending).choices
    assert (choice.text, choice.finish_reason) == (TEXT, "stop")
    assert choice.logprobs.tokens[len(tokenizer.encode(TEXT)) :] == ["<|im_end|>"]
    for token, offset in zip(choice.logprobs.tokens[:-1], choice.logprobs.text_offset, strict=False):
        assert token.startswith("bytes:") or TEXT.startswith(token, offset)


def test_stream_of_several_prompts_has_what_each_gets_alone(create):
    fields = {"n": 2, "temperature": 1, "seed": 3, "echo": True, "logprobs": 2}
    alone = [choice for prompt in (TEXT, "Hi") for choice in create(prompt, **fields).choices]
    *chunks, last = create([TEXT, "Hi"], stream=True, stream_options={"include_usage": True}, **fields)
    assert alone[0].text != alone[1].text
    for index, expected in enumerate(alone):
        own = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        assert "".join(choice.text for choice in own) == expected.text
        assert [token for choice in own for token in choice.logprobs.tokens] == expected.logprobs.tokens
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + [expected.finish_reason]
    listed = sum(len(choice.logprobs.tokens) for choice in alone)
    assert 2 * last.usage.prompt_tokens + last.usage.completion_tokens == listed


@pytest.mark.slow
def test_ranks_score_as_one_and_a_stream_that_loses_them_echoes_once(site, tiny, create):
    site.launch(tiny("qwen3_vl"), "ranks", devices="cpu", tp=2, dtype="float32")
    fields = {"echo": True, "logprobs": 1, "max_tokens": 600, "extra_body": {"min_tokens": 600}}
    try:
        [expected], got = create(TEXT, model="ranks", **fields).choices, []
        for chunk in create(TEXT, model="ranks", stream=True, **fields):
            if not got:
                psutil.Process(site.replica("ranks")["pid"]).kill()
            got += chunk.choices
        assert f"{chunk.id} lost its replica" in "".join(log.read_text() for log in site.home.rglob("*.log"))
    finally:
        site.http.delete("/v1/models/ranks")
    assert "".join(choice.text for choice in got) == expected.text
    assert [token for choice in got for token in choice.logprobs.tokens] == expected.logprobs.tokens
    alone = create(TEXT, echo=True, logprobs=1, max_tokens=0).choices[0].logprobs.token_logprobs
    assert expected.logprobs.token_logprobs[1 : len(alone)] == pytest.approx(alone[1:], abs=2e-2)


def test_text_is_not_parsed_and_keeps_its_first_space(create):
    forced = " <think>a</think> b"
    assert create("Hi", max_tokens=40, extra_body={"guided_choice": [forced]}).choices[0].text == forced


@pytest.mark.parametrize(
    "prompt",
    ["", [], [[]], [1, "a"], [-1], [10**8], [True], "<|image_pad|>", ["a"] * 129, [50] * 300_000, {}],
    ids=range(11),
)
def test_bad_prompt_is_refused_by_name(prompt, site):
    response = httpx.post(f"{site.url}/v1/completions", json={"model": "tiny", "prompt": prompt})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")


def test_prompt_logprobs_are_bounded_over_all_choices(create):
    with pytest.raises(openai.BadRequestError, match="lower logprobs"):
        create([50] * 750, n=128, echo=True, logprobs=20, max_tokens=0)
    assert len(create([50] * 750, echo=True, logprobs=2, max_tokens=0).choices[0].logprobs.tokens) == 750


def test_malformed_field_never_gets_a_500(site):
    rng = random.Random(0)
    names = sorted(CompletionBody.model_json_schema()["properties"].keys() - {"model"})
    values = [-1, 0, 3, 10**30, 0.5, "", "(", "\ud800", True, [], [[]], ["\ud800"], [10**8], {}, {"a": []}]
    with httpx.Client(base_url=site.url) as client:
        for name in names:
            for value in rng.sample(values, 4):
                body = {"model": "tiny", "prompt": "Hi", "stop": list("aeiou"), "max_tokens": 3, name: value}
                if body["max_tokens"] in (-1, 10**30):
                    continue
                response = client.post("/v1/completions", content=json.dumps(body))
                assert response.status_code in (200, 400), (name, value, response.text)
                assert response.is_success or response.json()["error"]["param"].startswith(name), (
                    response.text
                )
