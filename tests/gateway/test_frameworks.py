"""The examples of docs/clients.md, as written, run by the real frameworks."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import pooling, thinking
from tests.support.server import Site

ROOT = Path(__file__).parents[2]
ENVIRONMENT = ROOT / ".frameworks"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.frameworks,
    pytest.mark.skipif(not ENVIRONMENT.exists(), reason="`make test-frameworks` installs the frameworks"),
]

KEY, MODELS = "sesame", ("qwen-vl", "thinker")
# No telemetry, tracing or price lists.
QUIET = {
    **dict.fromkeys(("DO_NOT_TRACK", "OPENAI_AGENTS_DISABLE_TRACING", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"), "1"),
    **dict.fromkeys(("LITELLM_OFFLINE_MODE", "LITELLM_LOCAL_MODEL_COST_MAP", "OTEL_SDK_DISABLED"), "true"),
    **dict.fromkeys(("LANGSMITH_TRACING", "HF_UPDATE_DOWNLOAD_COUNTS"), "false"),
    "LITELLM_MODE": "PRODUCTION",  # or it reads the .env of any folder above it
}


def blocks(heading):
    sections = re.split(r"(?m)^##? ", (ROOT / "docs" / "clients.md").read_text("utf-8"))
    [section] = [text for text in sections if text.startswith(f"{heading}\n")]
    return re.findall(r"(?ms)^```\w+\n(.*?)^```", section)


[OPENING] = blocks("Use it from a framework")


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny):
    plugin = tmp_path_factory.mktemp("plugin")
    (info := plugin / "coached-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: coached\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vlplat.backends]\ncoached = coached:Coached\n")
    shutil.copy(ROOT / "tests/support/frameworks/coached.py", plugin)
    paths = os.pathsep.join(filter(None, [str(plugin), os.environ.get("PYTHONPATH")]))
    with Site(tmp_path_factory.mktemp("home"), PYTHONPATH=paths, VLPLAT_API_KEY=KEY) as site, site.serving():
        options = {"devices": "cpu", "dtype": "float32", "backend": "coached"}
        site.launch(tiny("qwen3_vl"), "qwen-vl", **options)
        site.launch(tiny("qwen3_vl"), "thinker", chat_template=thinking.template(), **options)
        yield site


@pytest.fixture
def folder():
    """Below node_modules, so that node finds the packages."""
    with tempfile.TemporaryDirectory(dir=ENVIRONMENT) as name:
        shutil.copy(ROOT / "docs" / "cat.jpg", name)
        yield Path(name)


@pytest.fixture
def run(server, folder):
    """`run(command, code)` gives the output. Python's requests to any other host fail the test."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        environment = QUIET | {
            **dict.fromkeys(("http_proxy", "https_proxy"), address),
            "no_proxy": "127.0.0.1",
            "PATH": f"{ENVIRONMENT / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "OPENAI_API_KEY": KEY,
        }

        def run(command, code):
            code = code.replace("http://127.0.0.1:9997", server.url).replace('"none"', f'"{KEY}"')
            result = subprocess.run(
                [*command, code], env=environment, cwd=folder, capture_output=True, text=True, timeout=240
            )
            assert result.returncode == 0, result.stdout + result.stderr[-5000:]
            print(result.stderr)  # for a failure's report
            return result.stdout

        yield run
        proxy.setblocking(False)
        with suppress(BlockingIOError), proxy.accept()[0] as caller:
            pytest.fail(f"A framework called out: {caller.recv(200)}")


PYTHON, NODE = ("python", "-c"), ("node", "--input-type=module", "--eval")


TYPE = """
from pydantic import BaseModel
class Animal(BaseModel):
    kind: Literal["cat", "dog"]
    asleep: bool
"""
FOLLOW_UPS = {
    "openai-agents": """
from agents import Agent, Runner
history = Runner.run_sync(Agent(name="Vet", model=model), QUESTION).to_input_list()
history.append({"role": "user", "content": "Which?"})
result = Runner.run_sync(Agent(name="Vet", model=model, output_type=Animal), history)
print(type(result.final_output).__name__)
""",
    "pydantic-ai": """
from pydantic_ai import Agent
history = Agent(model).run_sync(QUESTION).all_messages()
print(type(Agent(model, output_type=Animal).run_sync("Which?", message_history=history).output).__name__)
""",
    "LangChain": """
history = [QUESTION, model.invoke(QUESTION), "Which?"]
print(type(model.with_structured_output(Animal).invoke(history)).__name__)
""",
}


def expected(apis):
    return "".join(f"api={api} images=1 result=4 kg;" for _ in MODELS for api in apis.split())


@pytest.mark.parametrize(
    ("heading", "apis"),
    [
        ("Anthropic's SDK", "msg"),
        ("openai-agents", "resp chatcmpl"),
        ("pydantic-ai", "resp chatcmpl msg"),
        ("LiteLLM", "chatcmpl resp msg"),
        ("LangChain", "chatcmpl resp msg"),
        ("LlamaIndex", "chatcmpl resp"),
    ],
)
def test_python_framework_sends_an_image_calls_a_tool_and_streams(run, heading, apis):
    *choices, use = blocks(heading)
    programs = [OPENING.replace("qwen-vl", model) + choice + use for model in MODELS for choice in choices]
    assert run(PYTHON, "".join(programs)) == expected(apis)


def test_ai_sdk_sends_an_image_calls_a_tool_and_streams(run):
    *choices, use = blocks("Vercel's AI SDK")
    programs = [choice.replace("qwen-vl", model) + use for model in MODELS for choice in choices]
    assert "".join(run(NODE, program) for program in programs) == expected("resp chatcmpl msg")


@pytest.mark.parametrize("heading", FOLLOW_UPS)
def test_framework_sends_its_history_back_and_parses_a_typed_answer(run, heading):
    *choices, _ = blocks(heading)
    opening = OPENING.replace("qwen-vl", "thinker") + TYPE
    output = run(PYTHON, "".join(opening + choice + FOLLOW_UPS[heading] for choice in choices))
    assert output.split() == ["Animal"] * len(choices)


def test_frameworks_get_the_servers_embeddings_and_scores(run, server, tiny, tmp_path):
    for name, write in (("embedder", pooling.embedder), ("reranker", pooling.reranker)):
        server.launch(write(tiny("qwen3_vl"), tmp_path / name), name, devices="cpu", dtype="float32")
    *programs, script = blocks("Embeddings and reranking")
    output = run(PYTHON, OPENING + "".join(programs)) + run(NODE, script)
    [embedded] = server.http.post("/v1/embeddings", json={"model": "embedder", "input": "A cat."}).json()[
        "data"
    ]
    question = {"model": "reranker", "query": "A pet", "documents": ["A rocket.", "A cat."]}
    scores = [
        own["relevance_score"] for own in server.http.post("/v1/rerank", json=question).json()["results"]
    ]
    wanted = [embedded["embedding"]] * 3 + [scores, embedded["embedding"]]
    assert list(map(json.loads, output.splitlines())) == [pytest.approx(own, abs=1e-4) for own in wanted]


def test_llama_index_completes_text_by_default(run, server):
    code = """
from llama_index.llms.openai_like import OpenAILike
llm = OpenAILike(model=MODEL, api_base=f"{SERVER}/v1", api_key=KEY, max_tokens=8, temperature=0)
print(ascii([llm.complete("Tell me").text, list(llm.stream_complete("Tell me"))[-1].text]))
"""
    reply = server.http.post(
        "/v1/completions", json={"model": "qwen-vl", "prompt": "Tell me", "max_tokens": 8}
    )
    assert run(PYTHON, OPENING + code).strip() == ascii([reply.json()["choices"][0]["text"]] * 2)


def test_harness_gets_the_likelihoods_of_transformers_and_answers_about_images(run, folder, tiny):
    import torch
    from transformers import AutoModelForImageTextToText, AutoTokenizer

    def write(name, *rows):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    def samples(task):
        [path] = folder.glob(f"results/*/samples_{task}_*.jsonl")
        return [json.loads(line) for line in path.read_text().splitlines()]

    said = "api=chatcmpl images=1 result=;"
    write("choices.jsonl", *({"question": own, "label": 0} for own in ("What is this?", "Tell me a")))
    write("pictures/metadata.jsonl", {"file_name": "cat.jpg", "answer": said})
    shutil.copy(folder / "cat.jpg", folder / "pictures")
    choices = {"dataset_path": "json", "dataset_kwargs": {"data_files": "choices.jsonl"}}
    choices |= {"doc_to_text": "question", "doc_to_choice": ["story", "picture"], "doc_to_target": "label"}
    choices |= {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    pictures = {"dataset_path": "imagefolder", "dataset_kwargs": {"data_dir": "pictures"}}
    pictures |= {"doc_to_text": "What is this?", "doc_to_image": ["image"], "doc_to_target": "answer"}
    pictures |= {"output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]}
    for name, task in (("choices", choices), ("pictures", pictures)):
        write(f"tasks/{name}.yaml", task | {"task": name, "test_split": "train"})
    [commands], checkpoint = blocks("lm-evaluation-harness"), tiny("qwen3_vl")
    run(("sh", "-ec"), commands.replace("Qwen/Qwen3-VL-2B-Instruct", str(checkpoint)))

    assert [(own["filtered_resps"], own["exact_match"]) for own in samples("pictures")] == [([said], 1)]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    model = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)

    @torch.no_grad()
    def likelihood(context, ending):
        ids, start = tokenizer.encode(context + ending), len(tokenizer.encode(context))
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return sum(float(logprobs[at - 1, ids[at]]) for at in range(start, len(ids)))

    rows = samples("choices")
    wanted = [likelihood(row["doc"]["question"], f" {own}") for row in rows for own in ("story", "picture")]
    assert len(wanted) == 4
    assert [float(own[0]) for row in rows for own in row["filtered_resps"]] == pytest.approx(wanted, abs=1e-3)
