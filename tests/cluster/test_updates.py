"""Updates and drains of real processes, under real clients."""

import asyncio
import json
import random
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import vlplat
from tests.support import hubs, weightless
from tests.support.cluster import Cluster, Stream, send
from tests.support.server import VLPLAT, Site, eventually
from tests.support.weightless import expected_text

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    root = tmp_path_factory.mktemp("cluster")
    with hubs.hub(weightless.install(root / "hub", salt="v1")) as hub:
        settings = {"VLPLAT_DRAIN_TIMEOUT": "1", "VLPLAT_WORKER_TIMEOUT": "8", "HF_ENDPOINT": hub.url}
        with Cluster(root, **settings) as cluster, vlplat.Client(cluster.site.url) as cluster.client:
            cluster.hub, cluster.process = hub, cluster.supervisor()
            for name in "ab":
                cluster.worker(name, VLPLAT_MACHINE=name)
            cluster.wait_for_workers(2)
            yield cluster


@pytest.fixture
def client(cluster):
    yield cluster.client
    for model in cluster.client.list_models():
        cluster.client.terminate(model.id)


@pytest.fixture
def folder(tmp_path):
    return lambda salt, **settings: weightless.install(tmp_path / salt, salt=salt, **settings)


@contextmanager
def clients(count, ask):
    """Each asks again and again. Gives the list of all that they get."""
    results, stopping = [], threading.Event()

    def keep_asking(number):
        choose = random.Random(number)
        while not stopping.is_set():
            results.append(ask(choose))

    with ThreadPoolExecutor(count) as pool:
        running = [pool.submit(keep_asking, number) for number in range(count)]
        try:
            yield results
        finally:
            stopping.set()
        for own in running:
            own.result()


def streamer(site, salts):
    def ask(choose):
        prompt, count = f"Q{choose.random()}", choose.randint(5, 80)
        stream = Stream(site, prompt, max_tokens=count).finish()
        return stream.error or next(
            (s for s in salts if stream.text == expected_text(s + prompt, count)), "mixed"
        )

    return ask


def answers_as(client, salt):
    return client.chat("m", "Hi", max_tokens=4).text == expected_text(f"{salt}Hi", 4)


def test_twenty_updates_under_sixteen_streams_lose_none_and_mix_none(cluster, client, folder):
    folders = folder("A"), folder("B")
    client.launch(folders[0], name="m", backend="weightless")
    with clients(16, streamer(cluster.site, "AB")) as results:
        for number in range(1, 21):
            client.update("m", folders[number % 2], replicas=2 if 8 <= number < 12 else 1)
            assert answers_as(client, "AB"[number % 2])
    print(len(results), "answers")
    assert set(results) == {"A", "B"}


def test_command_keeps_options_and_reports_a_failure_while_the_old_replica_stays(cluster, client, folder):
    run, template = cluster.site.run, "{{ messages }}"
    client.launch(folder("A"), name="m", backend="weightless", max_queue=9, top_k=2, chat_template=template)
    before = cluster.ready(1)
    for bad, cause in ((folder("crash", crash=True), "SIGABRT"), (folder("big", weights=2**50), "GiB free")):
        said = run("update", "m", "--model", bad, ok=False).stderr
        assert "m was not updated, and keeps" in said and cause in said and "--stop-first" not in said
    with pytest.raises(vlplat.LaunchError, match="refused acme/absent"):
        client.update("m", "acme/absent")
    with pytest.raises(vlplat.LaunchError, match="--allow-remote-code"):
        client.update("m", backend="remote-code")
    assert cluster.ready(1) == before
    done = run("update", "m", "--model", folder("B"), "--unset", "top-k", "--alias", "new", "--json")
    assert "not kept for the new checkpoint: --chat-template" in done.stderr
    assert json.loads(done.stdout)["options"] == {"backend": "weightless", "max_queue": 9, "aliases": ["new"]}
    assert client.chat("new", "Hi", max_tokens=4).text == expected_text("BHi", 4)
    done = run("update", "m", "--max-queue", "512", "--json")  # a default that is typed counts
    assert "max_queue" not in json.loads(done.stdout)["options"]
    assert "Updated to" in run("events", "m").stdout


def test_long_answer_outlasts_the_drain_timeout_unless_the_model_is_terminated(cluster, client, folder):
    client.launch(folder("A"), name="m", backend="weightless")
    endless = Stream(cluster.site, "Endless", max_tokens=20_000)
    client.start_update("m", folder("B"))
    eventually(lambda: client.describe("m").source.endswith("B"), 60)
    assert answers_as(client, "B")
    length = len(endless.text)
    eventually(lambda: len(endless.text) > length + 600)  # three seconds
    client.terminate("m")
    assert endless.finish().error["code"] == "replica_lost"
    assert expected_text("AEndless", 20_000).startswith(endless.text)


@pytest.mark.parametrize("how", ["update", "overwrite"])
def test_answer_that_loses_its_weights_starts_again_or_fails_and_never_mixes(cluster, client, folder, how):
    client.launch(path := folder("A"), name="m", backend="weightless")
    [old] = cluster.ready(1)
    stream = Stream(cluster.site, "Long", max_tokens=20_000)
    with ThreadPoolExecutor(1) as pool:  # the first choice is one token, and the second takes 16 s
        asked = {"role": "user", "content": "By the seed."}
        whole = pool.submit(cluster.site.chat, "m", asked, n=2, seed=0, max_tokens=800)
        eventually(lambda: cluster.replicas()[0]["stats"]["completed"])
        weightless.install(path, salt="B")
        if how == "update":
            client.start_update("m")
            eventually(lambda: not client.describe("m").update, 60)
        send(old)
        choices = [choice["message"]["content"] for choice in whole.result().json()["choices"]]
    assert choices == [expected_text("B0", 1), expected_text("B1", 801)]
    assert stream.finish().error["code"] == "model_updated"
    assert expected_text("ALong", 20_000).startswith(stream.text)


def test_stop_first_makes_requests_wait_and_a_failure_brings_the_old_back(cluster, client, folder):
    client.launch(folder("A"), name="m", backend="weightless")
    with clients(3, streamer(cluster.site, "AB")) as results:
        with pytest.raises(vlplat.LaunchError, match="SIGABRT"):
            client.update("m", folder("crash", crash=True), stop_first=True)
        assert answers_as(client, "A")
        client.update("m", folder("B"), stop_first=True)
        eventually(lambda: "B" in results)
    assert set(results) == {"A", "B"}


def test_new_commit_of_the_same_repository_is_picked_up(cluster, client, folder):
    client.launch("acme/tiny", name="m", backend="weightless", replicas=2)
    commit = cluster.hub.publish(hubs.files_of(folder("v2")))
    assert client.update("m").commit == commit
    assert answers_as(client, "v2")
    cluster.hub.intercept = lambda exchange: exchange.reply(403, b"{}") or True
    info = client.update("m", max_queue=7)
    cluster.hub.intercept = lambda _: False
    assert info.commit == commit and "the downloaded one is used" in " ".join(info.notices)


@pytest.mark.parametrize("revision", [None, "main"])
def test_running_commit_is_kept_with_no_hub_whatever_the_cache_calls_newest(
    cluster, client, folder, revision
):
    client.launch("acme/tiny", name="m", backend="weightless", replicas=2, revision=revision)
    earlier = client.describe("m").commit
    commit = cluster.hub.publish(hubs.files_of(folder(salt := f"after {earlier}")))
    client.update("m")
    for pointer in cluster.root.glob("[ab]/hf/hub/models--acme--tiny/refs/main"):
        pointer.write_text(earlier)
    cluster.hub.intercept = lambda exchange: exchange.reply(403, b"{}") or True
    try:
        assert client.update("m", max_queue=7, replicas=1).commit == commit
        assert answers_as(client, salt)
        with pytest.raises(vlplat.LaunchError, match="403"):
            client.update("m", revision="other")
    finally:
        cluster.hub.intercept = lambda _: False


def interrupted(site, at, *arguments):
    """What the command says after Ctrl-C, which is pressed once it has said `at`."""
    with subprocess.Popen(
        [VLPLAT, *map(str, arguments)], env=site.environment, stderr=subprocess.PIPE, text=True
    ) as command:
        assert any(at in line for line in command.stderr)
        command.send_signal(signal.SIGINT)
        said = command.stderr.read()
    assert command.returncode == 130 and "Traceback" not in said, said
    return said


def test_advice_after_ctrl_c_can_be_followed(cluster, client, folder, tmp_path):
    site, gate = cluster.site, tmp_path / "gate"
    client.launch(folder("A"), name="m", backend="weightless")
    update = "update", "m", "--model", folder("B", wait_while=str(gate))
    gate.touch()
    assert "`vlplat update m --cancel`" in interrupted(site, "warming up", *update)
    site.run("update", "m", "--cancel")
    gate.unlink()
    endless = Stream(site, "Endless", max_tokens=20_000)
    said = interrupted(site, "draining", *update)
    assert "--cancel" not in said and "The update has taken effect" in said
    assert answers_as(client, "B")
    send(*(own["pid"] for own in cluster.replicas() if own["status"] == "TERMINATING"))
    assert endless.finish().error["code"] == "model_updated"
    cluster.ready(1)
    [replica] = cluster.replicas()
    gate.touch()
    assert "--undo" in interrupted(site, "Moving off", "drain", replica["worker"])
    site.run("drain", replica["worker"], "--undo")
    assert cluster.ready(1, seconds=20) == {replica["pid"]}


def test_plan_leaves_out_drained_workers(cluster, client, folder):
    first, second = (worker.name for worker in client.workers())
    try:
        client.drain(first)
        assert client.plan(folder("A"), backend="weightless").fits
        client.drain(second)
        with pytest.raises(vlplat.VlplatError, match="--undo"):
            client.plan(folder("A"), backend="weightless")
    finally:
        client.undrain(first)
        client.undrain(second)


def test_async_client_updates_the_model_of_a_foreground_server(folder, tmp_path):
    (gate := tmp_path / "gate").touch()
    site = Site(tmp_path / "home")
    site.environment["PYTHONPATH"] = f"{folder('A')}:{site.environment.get('PYTHONPATH', '')}"

    async def manage():
        async with vlplat.AsyncClient(site.url) as client:
            await client.start_update("m", folder("C", wait_while=str(gate)))
            await client.cancel_update("m")
            with pytest.raises(vlplat.LaunchError, match="cancelled"):
                await client.wait_updated("m")
            with pytest.raises(vlplat.LaunchError, match="SIGABRT"):
                await client.update("m", folder("crash", crash=True), stop_first=True)
            await client.update("m", folder("B"))
            [worker] = await client.workers()
            with pytest.raises(vlplat.InvalidRequestError, match="no other worker"):
                await client.drain(worker.name)
            await client.undrain(worker.name)
            return (await client.chat("m", "Hi", max_tokens=4)).text

    with site, site.serving(str(folder("A")), "--name", "m", "--backend", "weightless"):
        assert asyncio.run(manage()) == expected_text("BHi", 4)


def test_update_is_cancelled_or_outlives_its_supervisor(cluster, client, folder, tmp_path):
    (gate := tmp_path / "gate").touch()
    client.launch(folder("A"), name="m", backend="weightless")
    new = folder("B", wait_while=str(gate))
    client.start_update("m", new)
    with pytest.raises(vlplat.InvalidRequestError, match="--cancel"):
        client.scale("m", 2)
    cluster.site.run("update", "m", "--cancel")
    assert len(cluster.replicas()) == 1 and answers_as(client, "A")
    client.start_update("m", new)
    eventually(lambda: len(cluster.replicas()) == 2)
    send(cluster.process.pid, signal.SIGKILL)
    cluster.process.wait()
    gate.unlink()
    cluster.process = cluster.supervisor()
    assert client.wait_updated("m").source == str(new)
    assert len(cluster.replicas()) == 1 and answers_as(client, "B")


def test_drain_loses_no_request_and_replicas_spread_again_once_it_is_undone(cluster, client, folder):
    client.launch(folder("A"), name="m", backend="weightless", replicas=2)
    first, second = (worker.name for worker in client.workers())
    with clients(4, streamer(cluster.site, "A")) as results:
        assert "is empty" in cluster.site.run("drain", first).stderr
        assert [own["worker"] for own in cluster.replicas()] == [second] * 2
        assert "DRAINED" in cluster.site.run("workers").stdout
        with pytest.raises(vlplat.InvalidRequestError, match="no other worker takes replicas, and it runs 2"):
            client.drain(second)
        cluster.site.run("drain", first, "--undo")
        eventually(lambda: sorted(own["worker"] for own in cluster.replicas()) == sorted([first, second]), 60)
        (folder("A") / "no-room").touch()
        with pytest.raises(vlplat.InvalidRequestError, match=r"(?s)m cannot move.* needs .* free"):
            client.drain(first)
        client.undrain(first)
    assert set(results) == {"A"}
    with pytest.raises(vlplat.NotFoundError, match="vlplat workers"):
        client.drain("absent")


def test_batch_of_embeddings_comes_from_one_checkpoint(cluster, client, tiny, tmp_path):
    import safetensors.torch

    from tests.support.pooling import embedder

    embedder(tiny("qwen3_vl"), old := tmp_path / "old")
    shutil.copytree(old, new := tmp_path / "new")
    for path in new.glob("*.safetensors"):
        tensors = safetensors.torch.load(path.read_bytes())
        path.write_bytes(safetensors.torch.save({name: own.flip(0) for name, own in tensors.items()}))
    client.launch(old, name="m", devices="cpu", dtype="float32")

    def ask(_):
        return {round(own.embedding[0], 3) for own in client.embed("m", ["The same."] * 300).data}

    with clients(2, ask) as results:
        eventually(lambda: results, 120)
        client.update("m", new)
        count = len(results)
        eventually(lambda: len(results) > count + 1, 120)
    assert all(len(own) == 1 for own in results) and len(set.union(*results)) == 2
