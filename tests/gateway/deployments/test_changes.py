"""The difference between a file and what runs."""

import io
import random
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from pydantic import ValidationError

from vlplat.client.deployments import load_file
from vlplat.cluster.supervisor.deployment import Deployment
from vlplat.cluster.supervisor.store import Store
from vlplat.gateway.deployments.changes import compare, declared, in_order
from vlplat.protocol.deployments.reading import read_entries
from vlplat.protocol.deployments.writing import write_file
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.launch import OPTIONS
from vlplat.protocol.models import Launch, LaunchOptions, check_name

DATABASES = sorted((Path(__file__).parents[2] / "cluster/supervisor/released").glob("state-*.sql"))
PIECES = [
    *"\n\n\r\t :#-'\"\\,[]{}&*!|>%@`?\x85\u2028\ufeff\xa0\x1b猫😀",
    "no",
    "null",
    "~",
    "<<",
    "1:30",
    "007",
    "---",
]
VALUES = [
    *(True, 0, 1, -1, 2, 17, 4096, 3 * 2**30, 10**9, 2**30 + 1, 2**50 + 1, 0.1 + 0.2, 1e-7, 1.5, 1e22),
    *("int4", "embed", "off", "float16", "vllm", "cuda:1,cuda:0", "3.10", "1234567", "1e3", "refs/pr/1"),
    *({"vision": 0, "layers.0": "0", "1": "cpu"}, {}),
]


def running(name, source="acme/m", replicas=1, **options):
    return Deployment(
        Launch(name, source, LaunchOptions(**options)), 0, replicas, replicas, idle=True
    ).describe()


def changes(text, infos, prune=False):
    loaded = load_file(io.BytesIO(text.encode()))
    return in_order(compare(read_entries(loaded.text), loaded.local, infos, prune).changes, False)


def steps(models, *infos, prune=False):
    return [f"{own.action} {own.name}" for own in changes(f"version: 1\nmodels: {models}", infos, prune)]


def random_options(rng):
    def text():
        return "".join(rng.choices(PIECES, k=rng.randint(1, 8)))

    own = {
        "lora": ["/a b/c/", "acme/lora", "qwen-vl"],
        "processor": ["modelscope:acme/p", f"/{text()}"],
        "chat_template": [f"{text()}{{{{ x }}}}{text()}"],
        "pins": [["a==1.0", "b @ https://u:SECRET@example.com/b.whl"]],
        "backend": ["vllm", "remote-code"],
        "engine_args": [[f"--a={text()}", "--hf-token=SECRET", "--hf-token=SECRET2"]],
    }
    options = {}
    for name in rng.sample(sorted(OPTIONS), rng.randint(0, len(OPTIONS))):
        candidates = [*own.get(name, [*VALUES, *[text()] * 9, *[[text(), text()]] * 5])]
        for value in rng.sample(candidates, len(candidates)):
            with suppress(ValidationError):
                options = LaunchOptions(**options | {name: value}).given()
                break
    return options


def test_export_then_apply_changes_nothing_for_any_options_and_holds_no_secret():
    rng, seen = random.Random(0), set()
    for _ in range(80):
        name, options = "".join(rng.choices(PIECES, k=2)), random_options(rng)
        try:
            check_name(name)
        except VlplatError:
            name = "m"
        info = running(name, rng.choice(["acme/m:Q8_0", "/models/no: #1"]), rng.randint(1, 3), **options)
        seen |= options.keys()
        text = write_file([declared(info)])
        assert changes(text, [info], prune=True) == [], text
        assert "SECRET" not in text
    assert seen == OPTIONS.keys()


@pytest.mark.parametrize("sample", DATABASES, ids=lambda path: path.stem)
def test_models_of_a_released_database_are_exported_as_they_are(tmp_path, sample):
    with closing(sqlite3.connect(tmp_path / "state.db")) as database:
        database.executescript(sample.read_text("utf-8"))
    with closing(Store(tmp_path / "state.db")) as store:
        infos = [model.describe() for model in store.models()]
    text = write_file(map(declared, infos))
    assert infos and changes(text, infos, prune=True) == []
    assert changes(text.replace("    tp: 1\n", ""), infos) == []


def test_other_ways_of_writing_a_launch_are_no_change():
    source = "Qwen/Qwen3-VL-2B-Instruct"
    info = running(
        "m", source, tp=1, kv_cache=2**30, aliases=["a", "b"], processor=source, lora="/l/", devices="cuda"
    )
    written = "model: qwen-vl, kv_cache: 1024MiB, aliases: [b, a], processor: qwen-vl, lora: /l, dtype: auto"
    assert steps(f"{{m: {{{written}, devices: 'cuda:0'}}}}", info) == []


def test_tp_1_is_a_change_only_where_there_are_ranks():
    info = running("m")
    assert steps("{m: {model: acme/m, tp: 1}}", info) == []
    info.ranks = ["cuda:0", "cuda:1"]
    assert steps("{m: {model: acme/m, tp: 1}}", info) == ["update m"]


def test_memory_is_freed_first_and_pruned_models_serve_to_the_end():
    infos = running("old"), running("fewer", replicas=2), running("edited", context=99), running("dead")
    infos[3].status = "ERROR"
    models = "{new: {model: a/b}, edited: {model: acme/m}, fewer: {model: acme/m}, dead: {model: acme/m}}"
    made = ["scale fewer", "launch new", "update edited", "launch dead"]
    assert steps(models, *infos) == made
    assert steps(models, *infos, prune=True) == [*made, "terminate old"]


def test_name_is_given_up_before_it_is_taken():
    a, b = running("a", aliases=["x"]), running("b", aliases=["y"])
    assert steps("{c: {model: a/b, aliases: [x]}, a: {model: acme/m}}", a) == ["update a", "launch c"]
    assert steps("{c: {model: a/b, aliases: [a]}}", a, prune=True) == ["terminate a", "launch c"]
    with pytest.raises(VlplatError, match=r"Line 2: a, which is not in the file, answers to x\..*--prune"):
        steps("{x: {model: a/b}}", a)
    with pytest.raises(VlplatError, match="exchange names"):
        steps("{a: {model: acme/m, aliases: [y]}, b: {model: acme/m, aliases: [x]}}", a, b)


def test_hidden_secret_needs_its_model_and_a_diff_shows_none():
    text = "version: 1\nmodels:\n  m:\n    model: acme/m\n    engine_args: [--hf-token=%s]"
    with pytest.raises(VlplatError, match=r"Line 5: .*Write the secret there"):
        changes(text % "<hidden>", [])
    [change] = changes(text % "NEW", [running("m", engine_args=["--hf-token=OLD"])])
    line = "   engine_args: [--hf-token=<hidden>]\n"
    assert change.diff() == f"~ m: update\n-{line}+{line}"


def test_diff_of_a_long_text_shows_the_lines_that_differ():
    before, after = ("\n".join([*"abcd", word, *"efgh"]) for word in ("old", "new"))
    [change] = changes(write_file([declared(running("m", system=after))]), [running("m", system=before)])
    assert change.diff().splitlines()[1:] == [
        "    system: |-",
        "      ...",
        "      d",
        "-     old",
        "+     new",
        "      e",
    ]
