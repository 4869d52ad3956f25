"""vLLM's flags, up to the options that a command acts on."""

import json
import random
import shlex

import pytest
from typer.testing import CliRunner

from tests.support.certificates import PrivateCa
from vlplat.cli import foreground, launch
from vlplat.cli.app import app
from vlplat.cli.vllm.table import FLAGS
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.launch import NEUTRAL_SAMPLING


@pytest.fixture
def typed(monkeypatch):
    """Gives the options, or None where it is refused, and what was said."""
    for name in ("VLPLAT_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    seen = []

    def serve_model(ref, options, http, keys, *_):
        server = {"media": list(map(str, http.media_folders)), "origins": http.origins, "keys": keys}
        server["https"] = http.certificate and http.url
        seen.append(options | {name: value for name, value in server.items() if value})

    monkeypatch.setattr(foreground, "serve_model", serve_model)
    monkeypatch.setattr(
        launch, "launch", lambda ref, name, given, _: seen.append(given | ({"name": name} if name else {}))
    )

    def run(line, command="serve"):
        result = CliRunner().invoke(app, [command, "acme/m", *shlex.split(line)])
        assert result.exit_code in (0, 2) and isinstance(result.exception, SystemExit | None), (
            result.exception
        )
        return seen.pop() if seen else None, result.stderr

    return run


HONOURED = {
    "--served-model-name a b": {"name": "a", "aliases": ["b"]},
    "--served-model-name Qwen/Q": {"name": "Q", "aliases": ["Qwen/Q"]},
    "--max-model-len 25.6k": {"context": 25_600},
    "--max-model-len 1 --max-model-len 32K --context 32768": {"context": 32_768},
    "-tp 2 -dp=3": {"tp": 2, "replicas": 3},
    "--tensor-parallel 4 --data-parallel-size 1": {"tp": 4, "replicas": 1},
    "--tensor-parallel-size 2 --kv-cache-memory-bytes 4G": {"tp": 2, "kv_cache": str(2**33)},
    "--gpu-memory-utilization .9 --max-num-seqs 5": {"gpu_fraction": 0.9, "max_running": 5},
    "--dtype half --trust_remote_code": {"dtype": "float16", "trust_remote_code": True},
    "--device cpu --model-impl transformers": {"devices": "cpu", "backend": "transformers"},
    "--limit-mm-per-prompt image=0 audio=0": {"max_images": 0},
    """--limit-mm-per-prompt '{"image": 5, "video": {"count": 1, "width": 512}}'""": {
        "max_images": 5,
        "max_videos": 1,
    },
    "--language-model-only": {"max_images": 0, "max_videos": 0},
    "--mm-processor-kwargs.size.longest_edge 9k --mm-processor-kwargs.size.shortest_edge=784": {
        "min_pixels": 784,
        "max_pixels": 9000,
    },
    """--mm-processor-kwargs '{"fps": 0.5, "use_fast": true}' --media-io-kwargs.video.num_frames 8""": {
        "fps": 0.5,
        "nframes": 8,
    },
    """--media-io-kwargs '{"video": {"num_frames": -1}}'""": {},
    "--override-generation-config.top_k -1 --generation-config vllm --top-p 0.5": NEUTRAL_SAMPLING
    | {"top_k": -1, "top_p": 0.5},
    "--task score": {"task": "rerank"},
    "--runner generate": {"task": "chat"},
    "--convert embed": {"task": "embed"},
    "--engine-arg --max-num-seqs=3 --system -tp": {"engine_args": ["--max-num-seqs=3"], "system": "-tp"},
    "-q awq_marlin -O3 -cc.mode 0 --kv-cache-dtype auto -pp 1": {},
}
OF_SERVERS = {
    "--api-key a b": {"keys": ["a", "b"]},
    "--allowed-local-media-path /a --media-dir /b": {"media": ["/b", "/a"]},
    """--allowed-origins '["https://a.example"]'""": {"origins": ["https://a.example"]},
}


@pytest.mark.parametrize("command", ["serve", "launch"])
@pytest.mark.parametrize("line", HONOURED)
def test_flag_becomes_its_option(typed, command, line):
    assert typed(line, command)[0] == HONOURED[line]


@pytest.mark.parametrize("line", OF_SERVERS)
def test_launch_sends_a_servers_flag_to_serve(typed, line):
    options, said = typed(line.removesuffix(" --media-dir /b"), "launch")
    assert options is None and "Write `vlplat serve` in place of `vlplat launch`" in said
    assert typed(line)[0] == OF_SERVERS[line]


TLS = "--ssl-certfile {} --ssl-keyfile {}"


def test_certificate_is_served_and_launch_sends_it_to_serve(typed, tmp_path):
    line = TLS.format(*PrivateCa(tmp_path).issue(host="gpu.example.com"))
    assert typed(f"{line} --port 8443")[0] == {"https": "https://gpu.example.com:8443"}
    for spelling in (line, "--tls-cert cert.pem"):
        assert "Write `vlplat serve` in place of `vlplat launch`" in typed(spelling, "launch")[1]


def test_every_honoured_flag_has_a_case():
    words = {word.split(".")[0] for line in (*HONOURED, *OF_SERVERS, TLS) for word in line.split()}
    assert {name for name, flag in FLAGS.items() if flag.outcome == "honoured"} - words == {"--chat-template"}


def test_every_spelling_gives_the_same_options(typed):
    rng = random.Random(0)
    flags = {"--max-model-len": 4096, "--tensor-parallel-size": 2, "--block-size": 16, "--max-queue": 7}
    objects = {
        "--limit-mm-per-prompt": {"image": 2, "video": 0},
        "--mm-processor-kwargs": {"max_pixels": 900},
    }
    expected = {"context": 4096, "tp": 2, "max_queue": 7, "max_images": 2, "max_videos": 0, "max_pixels": 900}
    for _ in range(20):
        pairs = [(name, "", value) for name, value in flags.items()]
        for name, whole in objects.items():
            dotted = [(name, f".{key}", value) for key, value in whole.items()]
            listed = ",".join(f"{key}={value}" for key, value in whole.items())
            pairs += rng.choice([dotted, [(name, "", json.dumps(whole))], [(name, "", listed)]])
        rng.shuffle(pairs)
        line = " ".join(
            f"--{name[2:].replace('-', rng.choice('-_'))}{key}{rng.choice('= ')}{shlex.quote(str(value))}"
            for name, key, value in pairs
        )
        assert typed(line)[0] == expected, line


def test_no_flag_passes_in_silence(typed):
    for outcome in ("not needed", "refused"):
        names = [name for name, flag in FLAGS.items() if flag.outcome == outcome]
        options, said = typed(" ".join(name + "=awq" * (FLAGS[name].takes != "nothing") for name in names))
        assert options == ({} if outcome == "not needed" else None)
        assert set(names) <= {word.strip(",:") for word in said.split()}
        assert all("not needed: " in line for line in said.splitlines()) == (outcome == "not needed")


def test_all_problems_are_told_at_once_and_no_secret(typed):
    problems = {
        "--max-model-len lots": "--max-model-len: 'lots' is not a whole number",
        "--gpu-memory-utilization 90": "--gpu-memory-utilization: it cannot be 90",
        "--dtype int8": "--dtype: it cannot be int8",
        "--max-num-seqs 2 --max-running 3": "--max-num-seqs: --max-running sets the same",
        "--limit-mm-per-prompt {image:1}": "--limit-mm-per-prompt: its value is no JSON object",
        "--mm-processor-kwargs num_crops=4,fps=1,crop=1": "cannot set num_crops, crop.",
        "--runner generate --task embed": "--task: --runner sets the same",
        "--chat-template '{{ messages }}'": "save the template to a file",
        "-q fp8": "write --quantize int8 in its place",
        "--hf-token secret": "set HF_TOKEN",
        "--api-kye=secret": "Did you mean --api-key?",
        "--wholly-new 1": "--wholly-new: there is no such option. Leave it out.",
        "--no-enable-lora": "--no-enable-lora: there is no such option. Leave it out.",
        "--enforce-eager=1": "--enforce-eager: it takes no value",
        "--host 0.0.0.0": "Add --api-key KEY",
        "--config /absent.yaml": "cannot read /absent.yaml",
        "-tp": "--tensor-parallel-size: give it a value",
    }
    options, said = typed(" ".join(problems))
    assert options is None and "secret" not in said
    assert [text for text in problems.values() if text not in said] == []
    assert len(said.partition("Change these:\n")[2].splitlines()) == len(problems)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_is_read_and_typed_flags_win(typed, tmp_path, encoding):
    text = (
        "model: acme/other\r\nmax_model_len: 8k\r\ntensor-parallel-size: 4\r\ntrust-remote-code: true\r\n"
        "cpu-spill: false\r\nserved-model-name: [猫, b]\r\nlimit-mm-per-prompt:\r\n  image: 3\r\n"
    )
    (path := tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    expected = {"context": 8000, "tp": 2, "trust_remote_code": True, "name": "猫", "aliases": ["b"]}
    assert typed(f"-tp 2 --config {path}")[0] == expected | {"max_images": 3}
    for text, problem in (
        ("enable-prefix-caching: false", "cannot be turned off"),
        ("a: [", "not YAML at line 1"),
    ):
        path.write_text(text, encoding)
        assert problem in typed(f"--config {path}")[1]


@pytest.mark.parametrize("command", ["serve", "launch", "plan"])
def test_help_has_none_of_them(command):
    shown = CliRunner().invoke(app, [command, "--seed", "1", "--help"]).stdout
    assert FLAGS.keys() & set(shown.split()) == {"--dtype", "--task", "--chat-template"}


@pytest.mark.parametrize(
    "line", ["launch", "plan a/b -m a/c", "serve --max-model-len 99", "serve --api-key k"]
)
def test_model_is_asked_for(line):
    error = CliRunner().invoke(app, line).exception
    assert isinstance(error, VlplatError) and f"vlplat {line.split()[0]} REF" in error.message


@pytest.mark.parametrize("flag", ["--api-key", "--served-model-name"])
def test_model_that_a_flag_took_for_its_value_is_asked_for_first(typed, flag):
    said = CliRunner().invoke(app, f"serve {flag} secret acme/m").stderr
    assert f"{flag}: " in said and "Write the model first" in said and "secret" not in said
    assert typed(f"{flag} secret")[0]
