"""The deployments file: what it means, and the line of each mistake."""

import io
from pathlib import Path

import pytest

from vlplat.client.deployments import load_file
from vlplat.protocol.deployments.nodes import MOST_CHARACTERS
from vlplat.protocol.deployments.reading import read_entries
from vlplat.protocol.deployments.secrets import hide, restore
from vlplat.protocol.deployments.writing import write_file
from vlplat.protocol.errors import VlplatError

RELEASED = Path(__file__).with_name("released")
START = "version: 1\nmodels:\n  m:\n    model: acme/m\n"


def models(file):
    loaded = load_file(io.BytesIO(file.encode()) if isinstance(file, str) else file)
    return {entry.name: entry.check(loaded.local.get(entry.name, {})) for entry in read_entries(loaded.text)}


def test_released_file_opens_whole():
    found = models(path := RELEASED / "deployments-1.yaml")
    chat = found["chat"].options
    assert (chat.revision, chat.kv_cache, chat.aliases) == ("0123456", 4 * 2**30, ("gpt-4o", "no"))
    assert (chat.system, found["chat"].replicas) == ("Be brief.\n用中文回答。", 2)
    assert found["mapped"].options.device_map == {"vision": 0, "layers.0": "cpu"}
    assert write_file(found.values()) == path.read_text("utf-8")


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("system: no", "no"),
        ("system: 1:30", "1:30"),
        ("speculate: off", "off"),
        ("revision: 0123456", "0123456"),
        ("revision: 1234e56", "1234e56"),
        ("revision: 2026-01-01", "2026-01-01"),
        ("revision: 1.10", "1.10"),
        ("aliases: [no, 3.10, 007]", ("no", "3.10", "007")),
        ("context: 0100", 100),
        ("min_p: 1e-3", 0.001),
        ("cpu_spill: yes", True),
        ("cpu_spill: no", False),
        ("kv_cache: 1.5 GB", 1_500_000_000),
        ("max_queue: null", 512),
        ("system: 'null'", "null"),
    ],
)
def test_value_is_read_as_its_options_type_and_not_as_yaml_guesses(line, value):
    assert getattr(models(f"{START}    {line}\n")["m"].options, line.partition(":")[0]) == value


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 1, "is empty"),
        ("# nothing\n---\n", 1, "is empty"),
        ("models: {}", 1, "no version"),
        ("- a", 1, "no version"),
        ("version: 2\nother: 1", 1, "upgrade vlplat"),
        ("version: 1\n", 1, "models: {}"),
        ("version: 1\nmodels:\n#  m: {model: x}", 2, "models: {}"),
        ("version: 1\nmodels:\n- model: x", 2, "as `NAME:`"),
        ("version: 1\nmodel: {}", 2, "Did you mean models?"),
        (START + "    contxt: 99", 5, "Did you mean context?"),
        (START + "    --max-queue: 9", 5, "Did you mean max_queue?"),
        (START + "    zzz: 9", 5, "options of `vlplat launch`"),
        (START + "  replicas: 2", 5, "needs a line `model: REF`"),
        (START + "    context: 8k", 5, "valid integer"),
        (START + "    replicas: 0", 5, "greater than or equal to 1"),
        (START + "    replicas: yes", 5, "valid integer"),
        (START + "    idle_timeout: 1:30", 5, "valid number"),
        (START + "    idle_timeout: nan", 5, "finite"),
        (START + "    devices: 0,1", 5, "cuda:0,cuda:1"),
        (START + "    quantize: no", 5, "'int8' or 'int4'"),
        (START + "    devices: [cuda:0]", 5, "single value"),
        (START + "    aliases: a, b", 5, "takes a list"),
        (START + "    revision:", 5, "has no value"),
        (START + "    max_pixels: 1\n    min_pixels: 2", 6, "is above"),
        (START + "    model: acme/n", 5, "'model' is on line 4 too"),
        (START + "  'm': {model: x}", 5, "'m' is on line 3 too"),
        (START + "  a/b: {model: x}", 5, "cannot name a model"),
        (START + "  n:\n    model: x\n    aliases: [m]", 7, "m, on line 3, answers to m too"),
        (START + "\tcontext: 99", 5, "has a tab"),
        (START + "\xa0\xa0\xa0\xa0context: 99", 5, "U+00A0"),
        (START.replace(": 1", ":\xa01"), 1, "ordinary space"),
        (START + "    context\uff1a99\n    tp: 1\n", 5, "ordinary colon"),
        (START + "    context:99\n    tp: 1\n", 5, "ordinary space"),
        (START + "    system: \0", 5, "U+0000"),
        (START + "    system: Note: be brief", 5, "in quotes"),
        (START + "    system: 'open\n    context: 99\n", 5, "not valid YAML"),
        (START + "    context 99\n    tp: 1\n", 5, "not valid YAML"),
        (START + "   context: 99", 5, "indentation"),
        (START + "    chat_template: {{ x }}", 5, "in quotes"),
        (START + "    chat_template: absent.jinja", 5, "Cannot read the template"),
        (START + "    system: &co is us", 5, "Anchors"),
        (START + "    system: *x", 5, "Anchors"),
        (START + "    <<: {context: 99}", 5, "Merge keys"),
        (START + "    system: !!python/object/apply:os.getcwd []", 5, "Tags"),
        (START + "---\n" + START, 5, "second document"),
        (START + "    aliases: " + "[" * 2000, 5, "nested too deeply"),
    ],
    ids=lambda value: str(value).removeprefix(START)[:30],
)
def test_mistake_names_its_line(text, line, words):
    with pytest.raises(VlplatError) as refusal:
        models(text)
    assert refusal.value.message.startswith(f"Line {line}: ") and words in refusal.value.message
    assert refusal.value.message.endswith("Nothing was applied.")


def test_file_past_the_limit_is_refused_unread():
    with pytest.raises(VlplatError, match="too large"):
        models("[" * (MOST_CHARACTERS + 1))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_as_windows_saves_it_is_the_same(encoding):
    text = (RELEASED / "deployments-1.yaml").read_text("utf-8")
    assert models(io.BytesIO(f"---\n{text}---\n".replace("\n", "\r\n").encode(encoding))) == models(text)


def test_file_in_another_encoding_is_refused():
    with pytest.raises(VlplatError, match="Line 5: It is not UTF-8"):
        models(io.BytesIO(f"{START}    system: café".encode("cp1252")))


def test_paths_start_at_the_file_and_a_folder_cannot_shadow_a_hub_id(tmp_path):
    (tmp_path / "acme/m").mkdir(parents=True)
    (tmp_path / "acme/m/config.json").write_text("{}")
    (tmp_path / "t.jinja").write_text("{{ x }}")
    (tmp_path / "map.json").write_text('{"vision": "cpu"}')
    lines = (
        "    lora: ../lora\n    chat_template: t.jinja\n    device_map: ./map.json\n  n: {model: ./acme/m/}"
    )
    (tmp_path / "file.yaml").write_text(START + lines)
    m, n = models(tmp_path / "file.yaml").values()
    assert (m.model, n.model, m.options.lora) == (
        "acme/m",
        str(tmp_path / "acme/m"),
        str(tmp_path.parent / "lora"),
    )
    assert (m.options.chat_template, m.options.device_map) == ("{{ x }}", {"vision": "cpu"})


def test_secrets_are_hidden_and_come_back_from_what_runs():
    secret = [
        "--hf-token=SECRET",
        "--hf_token=SECRET2",
        '--model-loader-extra-config={"aws_secret_access_key": "SECRET"}',
        "--kv-transfer-config.password=SECRET",
        "--otlp-traces-endpoint=https://user:SECRET@example.com/a?sig=SECRET",
        "own @ git+https://SECRET@example.com/own.git@v1",
    ]
    plain = [
        "--max-num-batched-tokens=9",
        "--tokenizer-mode=slow",
        "--hf-token",
        "a @ git+https://example.com/a@v1",
    ]
    hidden = list(map(hide, secret + plain))
    assert "SECRET" not in str(hidden) and hidden[len(secret) :] == plain
    assert restore(hidden, secret + plain) == secret + plain
