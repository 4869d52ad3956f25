"""`vlplat rm` and the sizes in `vlplat models`. Every cache here is the test's own."""

import asyncio
import errno
import json
import os
import re
import signal
import subprocess
from contextlib import closing

import pytest
from filelock import FileLock
from huggingface_hub import constants, scan_cache_dir
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from tests.support import hubs
from tests.support.cluster import Cluster
from tests.support.server import VLPLAT, Site, eventually, free_port
from tests.support.twins import KINDS, connected
from vlplat.cluster.supervisor.deployment import Deployment, PendingUpdate
from vlplat.cluster.supervisor.downloads import DownloadManager, stored_claims
from vlplat.cluster.supervisor.store import Changes, Store
from vlplat.cluster.worker.claims import Claim, HeldClaim
from vlplat.models.hub.huggingface import HuggingFace
from vlplat.models.hub.preview import write_preview
from vlplat.models.hub.repository import HubRef
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import Launch, LaunchOptions

COMMIT = "a" * 40
FILES = {"config.json": b"{}", "tokenizer.json": b"{ }", "preprocessor_config.json": b"{  }"}
FILES |= {"model.safetensors": b"w" * 1000}
SIZE = sum(map(len, FILES.values())) + len(COMMIT)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("VLPLAT_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(settings, "rounded_weights", lambda: tmp_path / "home" / "int4")
    (tmp_path / "home").mkdir()
    return tmp_path / "hub"


def download(cache, name, files=FILES):
    """In the hub's layout. Gives the snapshot."""
    root = cache / f"models--{name.replace('/', '--')}"
    for folder in ("blobs", "refs", f"snapshots/{COMMIT}"):
        (root / folder).mkdir(parents=True)
    (root / "refs/main").write_text(COMMIT)
    for number, (file, content) in enumerate(files.items()):
        (root / "blobs" / str(number)).write_bytes(content)
        (root / "snapshots" / COMMIT / file).symlink_to(f"../../blobs/{number}")
    return root / "snapshots" / COMMIT


def adapter(folder, base):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 2, "target_modules": ["q_proj"], "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    names = (f"base_model.model.q_proj.lora_{side}.weight" for side in "AB")
    header = {
        name: {"dtype": "F32", "shape": [2, 2], "data_offsets": [16 * n, 16 * n + 16]}
        for n, name in enumerate(names)
    }
    text = json.dumps(header).encode()
    (folder / "adapter_model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(32))
    return folder


def keep(source, update_to=None, **options):
    """As an idle model of a server that has stopped."""
    model = Deployment(Launch("kept", str(source), LaunchOptions(**options)), 0, 1, 1, idle=True)
    if update_to:
        model.update = PendingUpdate(
            Deployment(model.launch.updated(update_to, LaunchOptions()), 0, 1), False
        )
    with closing(Store(settings.state_database())) as store:
        store.write(Changes({"kept": model}))


def listed():
    return {
        own.source: own
        for own in asyncio.run(DownloadManager.of_this_machine(stored_claims()).describe()).downloads
    }


def delete(ref):
    return asyncio.run(DownloadManager.of_this_machine(stored_claims()).delete(str(ref))).freed_bytes


def test_only_the_named_repository_goes_though_a_fork_has_its_commit(cache):
    download(cache, "acme/one"), download(cache, "acme/fork")
    assert {source: (own.size_bytes, own.partial) for source, own in listed().items()} == {
        "acme/fork": (SIZE, False),
        "acme/one": (SIZE, False),
    }
    assert delete("acme/one") == SIZE
    left = scan_cache_dir(cache)
    assert ([repo.repo_id for repo in left.repos], left.warnings) == (["acme/fork"], [])


def test_blob_that_two_repositories_share_goes_with_the_second(cache):
    for name in ("acme/one", "acme/two"):
        blob = (download(cache, name) / "model.safetensors").resolve()
        assert publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash="f" * 64, cache_dir=cache, expected_size=1000
        )
    assert listed()["acme/one"].size_bytes == SIZE
    assert delete("acme/one") == SIZE - 1000
    assert hubs.files_of(cache / "models--acme--two/snapshots" / COMMIT) == FILES
    assert delete("acme/two") == SIZE


def test_partial_and_damaged_downloads_are_listed_and_deleted(cache):
    (blobs := cache / "models--acme--begun/blobs").mkdir(parents=True)
    (blobs / "0.vlplat.incomplete").write_bytes(b"x" * 77)
    (download(cache, "acme/damaged") / "config.json").resolve().unlink()
    assert (listed()["acme/begun"].size_bytes, listed()["acme/begun"].partial) == (77, True)
    assert (delete("acme/begun"), delete("acme/damaged"), listed()) == (77, SIZE - 2, {})


def test_catalogue_name_and_modelscope_revisions_go_with_what_was_made_from_them(cache):
    snapshot, root = download(cache, "Qwen/Qwen3-VL-2B-Instruct"), settings.home() / "models/modelscope/acme"
    for name in ("m", "m@123", "m2"):
        (root / name / ".vlplat").mkdir(parents=True)
        (root / name / "model.safetensors").write_bytes(b"x" * 10)
    previews = [write_preview("acme/m", [], folder, {}) for folder in (snapshot, root / "m@123", root / "m2")]
    sizes = {source: own.size_bytes for source, own in listed().items()}
    assert delete("qwen-vl") == sizes["Qwen/Qwen3-VL-2B-Instruct"] > SIZE
    assert delete("modelscope:acme/m") == sizes["modelscope:acme/m"] > 20
    assert [path.name for path in root.iterdir()] == ["m2"]
    assert [folder.exists() for folder in previews] == [False, False, True]


def test_users_own_files_are_never_deleted(cache, tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "model.safetensors").write_bytes(b"mine")
    (download(cache, "acme/one") / "linked").symlink_to(own)
    (cache / "models--acme--moved").symlink_to(own)
    (owner := settings.home() / "models/modelscope/acme").mkdir(parents=True)
    (owner / "linked").symlink_to(own)
    for path in (own, cache / "models--acme--one"):
        with pytest.raises(VlplatError, match="only downloads are deleted"):
            delete(path)
    assert [delete(ref) for ref in ("acme/one", "acme/moved", "modelscope:acme/linked")] == [SIZE, 0, 0]
    assert ((own / "model.safetensors").read_bytes(), listed()) == (b"mine", {})


def linked_copy(snapshot, folder):
    folder.mkdir()
    for path in snapshot.iterdir():
        (folder / path.name).symlink_to(path.resolve())
    return folder


USES = {
    "model": lambda snapshot, spare: keep("acme/one"),
    "update": lambda snapshot, spare: keep(spare, update_to="acme/one"),
    "adapter": lambda snapshot, spare: keep(spare, lora="acme/one"),
    "processor": lambda snapshot, spare: keep(spare, processor="acme/one"),
    "path": lambda snapshot, spare: keep(snapshot),
    "link to the folder": lambda snapshot, spare: spare.symlink_to(snapshot) or keep(spare),
    "link in the cache": lambda snapshot, spare: (
        snapshot.parents[2].joinpath("models--acme--renamed").symlink_to(snapshot.parents[1])
        or keep("acme/renamed")
    ),
    "links to the files": lambda snapshot, spare: keep(linked_copy(snapshot, spare)),
    "base by name": lambda snapshot, spare: keep(adapter(spare, "acme/one")),
    "base by path": lambda snapshot, spare: keep(adapter(spare, snapshot)),
}


@pytest.mark.parametrize("use", USES)
def test_download_of_a_kept_model_is_refused_and_its_user_named(cache, tmp_path, use):
    download(cache, "acme/other")
    USES[use](download(cache, "acme/one"), tmp_path / "spare")
    stored = settings.state_database().read_bytes()
    with pytest.raises(VlplatError, match=r"acme/one is in use by kept\."):
        delete("acme/one")
    assert delete("acme/other") == SIZE
    assert (listed()["acme/one"].used_by, listed()["acme/one"].size_bytes) == (["kept"], SIZE)
    assert settings.state_database().read_bytes() == stored


def test_claim_counts_until_it_is_released_and_a_dead_ones_does_not(cache):
    download(cache, "acme/one")
    asyncio.run((held := HeldClaim()).publish(Claim(name="live", source="acme/one")))
    (settings.home() / "in-use/dead.json").write_text(Claim(name="dead", source="acme/one").model_dump_json())
    with pytest.raises(VlplatError, match=r"in use by live\."):
        delete("acme/one")
    held.release()
    assert delete("acme/one") == SIZE


def test_download_under_way_is_refused(cache, monkeypatch):
    download(cache, "acme/one")
    monkeypatch.setattr("vlplat.models.hub.storage._LOCK_SECONDS", 0)
    with (
        FileLock(HuggingFace(HubRef("acme/one")).lock_file()),
        pytest.raises(VlplatError, match="being down"),
    ):
        delete("acme/one")
    assert delete("acme/one") == SIZE


def test_disk_with_no_room_for_a_lock_can_be_freed(cache, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    download(cache, "acme/one"), keep("acme/other")
    with monkeypatch.context() as patch:
        patch.setattr(os, "mkdir", refuse)
        assert delete("acme/one") == SIZE


@pytest.mark.parametrize("others", [FILES, {"model.onnx": b"o"}, {"adapter_model.safetensors": b"a"}])
def test_last_gguf_model_leaves_the_repositorys_other_weights(cache, others):
    snapshot = download(cache, "acme/both", others | {"m-Q8_0.gguf": b"8" * 80})
    assert (delete("acme/both:Q8_0"), hubs.files_of(snapshot)) == (80, others)


@pytest.mark.parametrize("choice", ["Q4", "Q4_0", "gguf"])
def test_choice_of_several_gguf_models_deletes_none(cache, choice):
    files = {"2b-Q4_0.gguf": b"2" * 20, "7b-Q4_0.gguf": b"7" * 70, "7b-Q4_K_M.gguf": b"k"}
    snapshot = download(cache, "acme/gguf", files)
    with pytest.raises(VlplatError, match="could mean several files") as refusal:
        delete(f"acme/gguf:{choice}")
    assert hubs.files_of(snapshot) == files
    assert delete(re.search(r"like (\S+)\. ", refusal.value.message)[1]) == 20


def test_gguf_model_behind_a_linked_folder_is_not_deleted(cache, tmp_path):
    files = {"m-Q4_0.gguf": b"4", "m-Q8_0.gguf": b"8"}
    snapshot = download(tmp_path / "other disk", "acme/gguf", files)
    cache.mkdir()
    (cache / "models--acme--gguf").symlink_to(snapshot.parents[1])
    with pytest.raises(VlplatError, match="Did you mean acme/gguf"):
        delete("acme/gguf:Q8_0")
    assert hubs.files_of(snapshot) == files


def test_one_gguf_quantisation_goes_and_the_last_takes_the_projector_with_it(cache):
    files = {"m-Q4_K_M.gguf": b"4" * 40, "m-Q8_0.gguf": b"8" * 80, "mmproj-F16.gguf": b"p" * 7}
    snapshot = download(cache, "acme/gguf", files)
    keep("acme/gguf:Q8_0")
    for ref, words in [("acme/gguf", "in use"), ("acme/gguf:Q8_0", "in use"), ("acme/gguf:Q6_K", "not down")]:
        with pytest.raises(VlplatError, match=words):
            delete(ref)
    assert delete("acme/gguf:Q4_K_M") == 40
    assert sorted(hubs.files_of(snapshot)) == ["m-Q8_0.gguf", "mmproj-F16.gguf"]
    settings.state_database().unlink()
    assert (delete("acme/gguf:Q8_0"), listed()) == (87 + len(COMMIT), {})


def test_misspelt_name_gets_a_suggestion_and_a_damaged_database_deletes_nothing(cache):
    download(cache, "Acme/One")
    with pytest.raises(VlplatError, match=r"not downloaded\. Did you mean Acme/One\?"):
        delete("acme/on")
    settings.state_database().write_bytes(b"damaged" * 100)
    with pytest.raises(VlplatError, match="does not tell which downloads are in use"):
        delete("Acme/One")


@pytest.mark.skipif(os.geteuid() == 0, reason="root may delete anything")
def test_file_that_cannot_be_deleted_is_not_reported_as_freed(cache):
    (blobs := download(cache, "acme/one").parent.parent / "blobs").chmod(0o555)
    with pytest.raises(VlplatError, match="could not be deleted whole"):
        delete("acme/one")
    blobs.chmod(0o755)
    assert delete("acme/one") > 1000


@pytest.mark.slow
def test_commands_need_no_server_and_a_deleted_model_can_be_pulled_again(tmp_path, tiny):
    with (
        hubs.hub(tiny("llava")) as hub,
        hubs.modelscope(tiny("llava")) as scope,
        Site(tmp_path, HF_ENDPOINT=hub.url, MODELSCOPE_ENDPOINT=scope.url) as site,
    ):
        for ref in ("acme/tiny", "modelscope:acme/tiny"):
            site.run("pull", ref)
            [entry] = (own for own in json.loads(site.run("models", "--json").stdout) if own["size_bytes"])
            assert (entry["ref"], entry["downloaded"]) == (ref, True)
            assert json.loads(site.run("rm", ref, "--json").stdout)["freed_bytes"] == entry["size_bytes"]
            assert not list(tmp_path.rglob("*.safetensors"))
        site.run("pull", "acme/tiny")
        pulling = subprocess.Popen([VLPLAT, "pull", "acme/stalls"], env=site.environment)
        try:
            eventually(lambda: list(tmp_path.rglob("*.incomplete")), 60)
            assert "is being downloaded" in site.run("rm", "acme/stalls", ok=False).stderr
        finally:
            pulling.send_signal(signal.SIGINT)
            pulling.wait()
        assert "partly" in next(line for line in site.run("models").stdout.splitlines() if "stalls" in line)
        result = site.run("rm", "acme/stalls")
        assert "freed" in result.stdout and "shared with other programs" in result.stderr
        assert not list(tmp_path.rglob("*.incomplete"))


@pytest.mark.slow
def test_rounded_weights_go_with_their_download(tmp_path, tiny):
    with hubs.hub(tiny("llava")) as hub, Site(tmp_path, HF_ENDPOINT=hub.url) as site, site.serving():
        site.launch("acme/tiny", "m", quantize="int4", devices="cpu")
        assert list(tmp_path.glob("int4/*/layer-0"))
        site.run("terminate", "m")
        site.run("rm", "acme/tiny")
        assert [
            *tmp_path.glob("int4/*"),
            *tmp_path.glob("previews/*"),
            *tmp_path.glob("hf/hub/models*"),
        ] == []
        assert site.http.post("/v1/plan", json={"model_name": "acme/tiny"}).json()["fits"]


@pytest.mark.slow
def test_cluster_deletes_on_every_worker_or_none_and_names_those_that_do_not_answer(tmp_path):
    with Cluster(tmp_path) as cluster:
        files = {name: (cluster.plugin / name).read_bytes() for name in FILES} | {"README.md": b"x" * 500}
        size = sum(map(len, files.values())) + len(COMMIT)
        snapshots = [download(tmp_path / name / "hf/hub", "acme/one", files) for name in "ab"]
        cluster.supervisor()
        cluster.worker("a"), cluster.worker("twin", HF_HOME=str(tmp_path / "a/hf"))
        last = cluster.worker("b")
        cluster.wait_for_workers(3)
        cluster.site.launch("acme/one", "m", backend="weightless", idle_timeout=0.5)
        eventually(lambda: cluster.replicas() == [], 60)
        for kind in KINDS:
            with connected(kind, cluster.site.url) as client:
                [found] = client.downloads().downloads
                assert (found.size_bytes, len(found.workers), found.used_by) == (2 * size, 3, ["m"])
                with pytest.raises(VlplatError, match=r"in use by m\.") as refusal:
                    client.delete_download("acme/one")
                assert (refusal.value.status, refusal.value.code) == (409, "download_in_use")
        assert all(snapshot.exists() for snapshot in snapshots)

        cluster.site.run("terminate", "m")
        last.kill()
        result = cluster.site.run("rm", "acme/one", "--json", ok=False)
        deleted = json.loads(result.stdout)
        assert (deleted["freed_bytes"], len(deleted["workers"])) == (size, 2)
        assert deleted["unreachable"][0] in result.stderr
        assert [snapshot.exists() for snapshot in snapshots] == [False, True]
        cluster.worker("b")
        eventually(lambda: not cluster.site.http.get("/v1/downloads").json()["unreachable"], 60)
        cluster.site.run("rm", "acme/one")
        assert not snapshots[1].exists()


@pytest.mark.slow
def test_idle_model_of_a_foreground_server_keeps_its_download_until_that_is_killed(tmp_path):
    with Cluster(tmp_path) as cluster:
        site, port = cluster.site, free_port()
        download(
            site.home / "hf/hub", "acme/one", {name: (cluster.plugin / name).read_bytes() for name in FILES}
        )
        flags = "--backend", "weightless", "--idle-timeout", "0.5", "--port", str(port)
        server = cluster.start(site, "serve", "acme/one", *flags)
        log = site.home / "logs/models/one.log"
        eventually(lambda: log.exists() and "was stopped" in log.read_text(), 60)
        assert "in use by one." in site.run("rm", "acme/one", ok=False).stderr
        server.kill(), server.wait()
        site.run("rm", "acme/one")
