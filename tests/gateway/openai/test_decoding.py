"""The fields that pipelines written for vLLM send, on a real server."""

import json
import random
import re

import pytest
from transformers import AutoTokenizer

from tests.support.documents import fade, video
from tests.support.local import LocalModel, says
from tests.support.photos import user
from vlplat.backends.sampling.banned_tokens import BannedTokens
from vlplat.client.media.files import data_url
from vlplat.gateway.openai.request import ChatBody
from vlplat.protocol.chat import Sampling

ASKING = user("Go on.")
FUNCTION = {
    "name": "f",
    "parameters": {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False},
}


@pytest.fixture(scope="module")
def post(site):
    return lambda *messages, **fields: site.chat(
        "tiny", *messages or [ASKING], **{"temperature": 0, "max_tokens": 12} | fields
    )


@pytest.fixture(scope="module")
def ask(post):
    def ask(*messages, **fields):
        response = post(*messages, **fields)
        assert response.is_success, response.text
        [choice] = (reply := response.json())["choices"]
        return reply | reply["usage"] | choice | choice["message"]

    return ask


@pytest.fixture(scope="module")
def id_of(tiny):
    return AutoTokenizer.from_pretrained(tiny("qwen3_vl")).convert_tokens_to_ids


def test_min_tokens_holds_off_stop_tokens_and_strings(ask, id_of):
    for ending in (
        {"logit_bias": {id_of("<|im_end|>"): 100}},
        {"logit_bias": {70: 100}, "stop_token_ids": [70]},
    ):
        answer = ask(min_tokens=5, max_tokens=-1, **ending)
        assert (answer["completion_tokens"], answer["finish_reason"]) == (6, "stop")
    assert ask(min_tokens=5, logit_bias={id_of("a"): 100}, stop="aa")["content"] == "aaaa"
    assert ask(min_tokens=5, guided_choice=["a"])["content"] == "a"


def test_stop_token_ends_the_answer_even_under_ignore_eos(ask, id_of):
    answer = ask(guided_regex="ab+", stop_token_ids=[id_of("b")])
    assert (answer["content"], answer["finish_reason"]) == ("a", "stop")
    assert ask(logit_bias={70: 100}, stop_token_ids=[70], ignore_eos=True)["completion_tokens"] == 1


def test_special_tokens_are_shown_on_request(ask, id_of):
    fields = {"logit_bias": {id_of("<|im_start|>"): 100}, "max_tokens": 2}
    assert ask(**fields)["content"] == ""
    assert ask(**fields, skip_special_tokens=False)["content"] == "<|im_start|>" * 2


def test_bad_word_is_never_completed(ask, post, id_of):
    bias = {id_of("q"): 100, id_of("z"): 50}
    assert ask(logit_bias=bias, max_tokens=6, bad_words=["qqq"])["content"] == "qqzqqz"
    assert ask(logit_bias=bias, max_tokens=3, bad_words=["q"])["content"] == "zzz"
    assert post(guided_choice=["q"], bad_words=["q"]).json()["error"]["param"] == "bad_words"


def test_choices_share_the_work_on_bad_words():
    encoded = []

    def encode(text):
        encoded.append(text)
        return list(text.encode())

    first, second = (BannedTokens(0, (), ["ab"], encode) for _ in range(2))
    first.record(ord("a"))
    assert encoded == ["ab", " ab"]
    assert not first.restrict(None, 128)[ord("b")] and second.restrict(None, 128) is None


def test_choices_are_bounded_together(post):
    error = post(guided_choice=["a" * 4096] * 245).json()["error"]
    assert error["param"] == "guided_choice" and "1,000,000 characters" in error["message"]


def test_answer_is_held_to_each_kind_of_format(ask):
    rng, schema = random.Random(0), {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}
    for seed in range(6):
        choices = ["".join(rng.choices(' a.|/\\"\n(^$-]#é', k=rng.randrange(1, 6))) for _ in range(2)]
        for name, value, holds in [
            ("choice", choices, choices.__contains__),
            ("regex", r"^ ?\d{2}/[a-c]$", re.compile(r" ?\d{2}/[a-c]").fullmatch),
            (
                "json",
                [schema, json.dumps(schema)][seed % 2],
                lambda text: set(json.loads(text)) <= {True, False},
            ),
        ]:
            fields = {f"guided_{name}": value} if seed < 3 else {"structured_outputs": {name: value}}
            assert holds(ask(temperature=1, seed=seed, max_tokens=40, **fields)["content"]), fields


def test_continued_message_is_the_prompt_with_its_text(ask, site):
    begun = {"role": "assistant", "content": "It is"}
    answer = ask(ASKING, begun, continue_final_message=True, add_generation_prompt=False)
    prompt = "<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\nIt is"
    body = {"model": "tiny", "prompt": prompt, "temperature": 0, "max_tokens": 12}
    raw = site.http.post("/v1/completions", json=body).json()
    assert (answer["content"], answer["prompt_tokens"]) == (
        raw["choices"][0]["text"],
        raw["usage"]["prompt_tokens"],
    )
    thinking = {"role": "assistant", "content": "Well"}
    assert ask(ASKING, thinking, continue_final_message=True, guided_choice=[" so"])["content"] == " so"


def test_older_functions_get_the_older_reply(ask, post):
    fields = {
        "functions": [FUNCTION | {"type": "function"}],
        "function_call": {"name": "f"},
        "max_tokens": 99,
    }
    answer = ask(**fields)
    assert (answer["finish_reason"], answer["function_call"]["name"]) == ("function_call", "f")
    assert json.loads(answer["function_call"]["arguments"]) == {"a": 1}
    chunks = [json.loads(data) for data in re.findall(r"data: (\{.*)", post(**fields, stream=True).text)]
    pieces = [chunk["choices"][0]["delta"].get("function_call", {}) for chunk in chunks]
    assert "".join(piece.get("arguments", "") for piece in pieces) == answer["function_call"]["arguments"]


def test_videos_frames_follow_media_io_kwargs(ask, tmp_path):
    (file := tmp_path / "a.mp4").write_bytes(video(fade(16)))

    def frames(**fields):
        shown = ask(
            {"role": "user", "content": [{"type": "video_url", "video_url": {"url": data_url(file)}}]},
            max_tokens=1,
            **fields,
        )
        return len({second for image in shown["images"] for second in image["seconds"]})

    assert frames(media_io_kwargs={"video": {"num_frames": 6}}) == 6
    assert frames(media_io_kwargs={"video": {"num_frames": 2, "fps": 30}}) == 2
    assert frames(media_io_kwargs={"video": {"num_frames": -1}}, mm_processor_kwargs={"num_frames": 8}) == 8


def test_what_changes_nothing_is_accepted(ask):
    idle = {"priority": 0, "use_beam_search": False, "prompt_cache_options": {"mode": "x"}, "min_tokens": 0}
    assert ask(**idle, bad_words=[], functions=[], structured_outputs={})["content"] == ask()["content"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "(?=a)b"}, "guided_regex"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json"),
        ({"guided_json": {"name": "string"}}, "guided_json"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_regex": "a", "functions": [FUNCTION]}, "guided_regex"),
        ({"stop_token_ids": [10**8]}, "stop_token_ids"),
        ({"min_tokens": 13}, "min_tokens"),
        ({"priority": 1}, "priority"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"mm_processor_kwargs": {"max_soft_tokens": 70}}, "mm_processor_kwargs.max_soft_tokens"),
    ],
)
def test_refusal_names_the_field_and_does_not_advise_dropping_it(post, fields, param):
    response = post(**fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert "leave" not in error["message"].lower().split()


def test_equivalent_that_an_error_names_exists(post, site):
    known = {*ChatBody.model_fields, "--chat-template", *site.http.get("/openapi.json").json()["paths"]}
    for name in ChatBody.equivalents:
        message = post(**{name: 7}).json()["detail"]
        assert (
            re.fullmatch(rf"{name} is not supported\. Use (?:.* )?(\S+) in its place\.", message)[1] in known
        )


def test_resumed_answer_keeps_its_bans_and_its_stops(tiny, id_of):
    sampling = Sampling(3, 1.0, logit_bias={id_of("q"): 30, id_of("z"): 29, 70: 40})
    fields = {"bad_words": ("qqq", "zz"), "min_tokens": 20, "stop_token_ids": (70,), "max_tokens": 40}
    with LocalModel(tiny("qwen3_vl")) as model:
        whole = model.ask(says("Hi"), sampling=sampling, **fields)
        assert (len(whole.ids), re.search("qqq|zz", whole.text)) == (20, None)
        for cut in range(1, 20, 2):
            rest = model.ask(says("Hi"), sampling=sampling, generated=tuple(whole.tokens[:cut]), **fields)
            assert rest.ids == whole.ids[cut:]
