"""`vlplat serve MODEL`."""

import signal
import subprocess
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.support.foreground import Foreground
from tests.support.photos import photo, user
from tests.support.server import Site, eventually, has_ended
from tests.support.usage import reported
from vlplat import Client

HI = {"role": "user", "content": "Hi"}
AS_PID_1 = ["unshare", "--user", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]


def test_vllms_flags_are_honoured_beside_the_homes_own_server(site, tiny, tmp_path):
    (tmp_path / "cat.png").write_bytes(photo("chelsea", (256, 256)))
    stored = site.http.get("/v1/models").json(), (site.home / "state.db").read_bytes()
    flags = [
        *("--served-model-name", "acme/eyes", "other", "--max_model_len=2k", "--max-num-seqs", "3"),
        *("--dtype", "float", "--device", "cpu", "--api-key", "one", "two", "--enforce-eager"),
        *("--limit-mm-per-prompt", "image=1,video=0", "--mm-processor-kwargs.max_pixels", "4096"),
        *("--override-generation-config", '{"max_new_tokens": 4, "temperature": 2}', "--system", "Be brief."),
        *("--allowed-local-media-path", tmp_path),
    ]
    with Site(site.home) as own, Foreground(own, tiny("qwen3_vl"), *flags) as server:
        # A script that waits for the port finds the model ready.
        eventually(lambda: own.is_up() or server.process.poll() is not None, 60)
        assert own.chat("eyes", HI).status_code == 401, server.output
        own.http.headers["Authorization"] = "Bearer two"
        [model] = own.http.get("/v1/models").json()["data"]
        assert (model["id"], model["status"]) == ("eyes", "READY")
        assert (model["context_length"], model["dtype"]) == (2000, "float32")

        cat = {"type": "image_url", "image_url": {"url": f"file://{tmp_path}/cat.png"}}
        reply = own.chat(
            "acme/eyes", {"role": "user", "content": [cat]}, max_tokens=99, ignore_eos=True
        ).json()
        assert reply["usage"]["completion_tokens"] == 4
        assert 0 < reply["usage"]["prompt_tokens_details"]["image_tokens"] <= 4096 // 32**2
        assert reported(own)["requests"] == 1 and not reported(site, model="eyes")
        film = {"type": "video_url", "video_url": {"url": [cat["image_url"]["url"]] * 2}}
        for parts, flag in (([cat, cat], "--max-images 1"), ([film], "--max-videos 0")):
            assert flag in own.chat("other", {"role": "user", "content": parts}).text
        check_defaults_hold_in_every_dialect(own, site)

        with Client(own.url, api_key="two") as client:  # as `batch`, `read` and `chat` begin
            assert {client.describe(name).id for name in ("acme/eyes", "other", model["source"])} == {"eyes"}

        assert own.http.delete("/v1/models/eyes").status_code == 403
        assert "stores no keys" in own.run("keys", "create", "late", ok=False).stderr
        assert "--enforce-eager is not needed" in server.output
        assert " Ready" in server.output  # the replica's own log
        assert server.stop() == 0
    assert stored == (site.http.get("/v1/models").json(), (site.home / "state.db").read_bytes())
    assert not list((site.home / "scratch").glob("*serve*"))


def check_defaults_hold_in_every_dialect(own, plain):
    """The answer is that of a model with no defaults, to a request that states them."""
    system = {"role": "system", "content": "Be brief."}
    expected = plain.chat("tiny", system, HI, temperature=2, max_tokens=4, seed=5).json()
    text, tokens = expected["choices"][0]["message"]["content"], expected["usage"]["prompt_tokens"]
    assert text != plain.chat("tiny", system, HI, max_tokens=4).json()["choices"][0]["message"]["content"]

    def post(route, **fields):
        return own.http.post(f"/v1/{route}", json={"model": "eyes"} | fields).raise_for_status().json()

    assert post("chat/completions", messages=[HI], seed=5)["choices"] == expected["choices"]
    assert post("messages", messages=[HI], max_tokens=9, seed=5)["content"][0]["text"] == text
    assert post("messages/count_tokens", messages=[HI])["input_tokens"] == tokens
    usage = post("responses", input="Hi")["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (tokens, 4)
    raw = {"model": "tiny", "prompt": "Once", "seed": 5, "temperature": 2, "max_tokens": 4}
    completed = plain.http.post("/v1/completions", json=raw).json()["choices"]
    assert post("completions", prompt="Once", seed=5)["choices"] == completed


@pytest.mark.slow
def test_model_that_cannot_start_ends_it_with_the_cause_in_the_typed_words(tiny, tmp_path):
    with Site(tmp_path) as site, Foreground(site, tiny("qwen3_vl"), "--max-model-len", "1M") as server:
        assert not server.comes_up()
        assert server.process.returncode == 1
        assert "Error: --max-model-len 1,048,576 is longer than the model's 4,096" in server.output
        assert not (tmp_path / "state.db").exists()


@pytest.mark.slow
def test_model_that_keeps_dying_ends_it(tiny, tmp_path):
    with Site(tmp_path) as site, Foreground(site, tiny("qwen3_vl"), "--name", "m") as server:
        assert server.comes_up()
        killed = set()

        def has_given_up():
            with suppress(psutil.NoSuchProcess):
                for process in server.descendants():
                    if "vlplat.cluster.replica.service" in process.cmdline():
                        killed.add(process)
                        process.kill()
            return server.process.poll() is not None

        eventually(has_given_up, 200)
        assert server.process.returncode == 1 and len(killed) > 1
        assert "Error: It failed" in server.output


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_during_the_launch_leaves_no_process(tiny, tmp_path, number):
    with Site(tmp_path) as site, Foreground(site, tiny("qwen3_vl")) as server:
        eventually(lambda: ": loading" in server.output and server.descendants(), 120)
        assert server.stop(number) == (-number if number == signal.SIGKILL else 0)


@pytest.mark.slow
def test_ctrl_c_lets_a_stream_finish_and_a_folder_answers_as_it_was_typed(tiny, tmp_path):
    folder = tiny("qwen3_vl")
    with (
        Site(tmp_path, VLLM_API_KEY="k") as site,
        Foreground(site, "./qwen3_vl/", cwd=folder.parent) as server,
    ):
        assert server.comes_up()
        body = {
            "model": "./qwen3_vl/",
            "messages": [HI],
            "stream": True,
            "max_tokens": 300,
            "ignore_eos": True,
        }
        assert site.http.post("/v1/chat/completions", json=body).status_code == 401
        with site.http.stream("POST", "/v1/chat/completions", json=body, headers={"x-api-key": "k"}) as reply:
            next(lines := reply.raise_for_status().iter_lines())
            server.process.send_signal(signal.SIGINT)
            assert '"length"' in "".join(lines)
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_only_the_operators_own_launch_may_run_code_and_shutdown_ends_it(tiny, tmp_path):
    code = ["--backend", "vllm", "--engine-python", "/absent/python"]
    with Site(tmp_path) as site:
        with Foreground(site, tiny("qwen3_vl"), *code) as server:
            assert not server.comes_up()
            assert "/absent/python is no program" in server.output  # which is past the permission
        with Foreground(site, tiny("qwen3_vl"), "--trust-remote-code") as server:
            assert server.comes_up()
            refused = site.run("launch", tiny("qwen3_vl"), "--name", "second", *code, ok=False)
            assert "--allow-remote-code" in refused.stderr
            site.run("shutdown")
            assert server.process.wait(30) == 0


@pytest.mark.slow
def test_as_a_containers_first_process_it_reaps_orphans_and_stops_on_a_signal(tiny, tmp_path):
    if subprocess.run(f"{' '.join(AS_PID_1)} true", shell=True, capture_output=True).returncode:
        pytest.skip("it needs Linux's namespaces")
    with Site(tmp_path) as site, Foreground(site, tiny("qwen3_vl"), "--name", "m", before=AS_PID_1) as server:
        assert server.comes_up()
        [first] = psutil.Process(server.process.pid).children()
        [replica] = (own for own in server.descendants() if "vlplat.cluster.replica.service" in own.cmdline())
        orphans = replica.children()
        replica.kill()
        eventually(lambda: has_ended(replica))
        assert site.chat("m", user(photo("chelsea", (64, 64)), "Hi"), max_tokens=2).is_success
        assert orphans and not any(own.is_running() for own in orphans)  # as a zombie would be
        first.terminate()
        assert server.process.wait(60) == 0
        with pytest.raises(httpx.ConnectError):
            site.http.get("/health")
