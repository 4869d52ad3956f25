"""Updating a model, draining a worker, deleting a download and applying a file."""

import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.support import MARKUP, scripted_plugin, scripted_site
from tests.support import weightless
from tests.support.cluster import Cluster
from tests.support.hardware import GIB, fake_driver, gpu
from tests.support.hubs import hub

pytestmark = pytest.mark.slow

ANYWHERE = {"on": ["cpu", "cuda"]}
HELLO = {"role": "user", "content": "Hello."}


@pytest.fixture(scope="module")
def gpu_site(tmp_path_factory):
    """It has one GPU of 24 GiB, and a hub whose models take 8 MiB."""
    folder = weightless.install(tmp_path_factory.mktemp("checkpoint"), **ANYWHERE)
    home = tmp_path_factory.mktemp("upkeep")
    (folder / "model.safetensors").write_bytes(bytes(8 * 2**20))
    for name in ("tokenizer.json", "preprocessor_config.json"):
        (folder / name).write_text(f'"{name}"')
    fake_driver(scripted_plugin(home / "plugin"), gpu(24))
    with hub(folder) as mirror, scripted_site(home, HF_ENDPOINT=mirror.url) as site:
        yield site


@pytest.fixture
def site(gpu_site):
    yield gpu_site
    for model in gpu_site.http.get("/v1/models").json()["data"]:
        gpu_site.http.delete(f"/v1/models/{model['id']}")


def described(site, name):
    return site.http.get(f"/v1/models/{name}").json()


def test_update_keeps_options_and_a_failed_or_cancelled_one_keeps_the_old_model(new_tab, site, tmp_path):
    kept = {
        "backend": "scripted",
        "kv_cache": 64 * 2**20,
        "aliases": ["one", "two"],
        "system": "Be\r\nbrief. ",
    }
    site.launch(
        old := weightless.install(tmp_path / "old", **ANYWHERE),
        MARKUP,
        **kept,
        max_queue=9,
        trust_remote_code=True,
    )
    before = described(site, MARKUP)["options"]
    tab = new_tab(site).open("models")
    card = tab.card(MARKUP)

    tab.button("Update", card).click()
    for label, text in {
        "Model": str(old),
        "Name": MARKUP,
        "KV cache": "64MiB",
        "Other names": "one\ntwo",
    }.items():
        expect(tab.field(label)).to_have_value(text)
    expect(tab.field("Trust the checkpoint's own Python")).to_be_checked()
    assert tab.fits_a_phone()
    tab.field("Model").fill(str(weightless.install(tmp_path / "broken", crash=True, **ANYWHERE)))
    expect(tab.dialog).to_contain_text("for the old checkpoint: “Trust the checkpoint's own Python”")
    tab.field("Longest queue").clear()
    tab.button("Update", tab.dialog).click()
    expect(card.get_by_role("alert")).to_contain_text(re.compile("was not updated.*SIGABRT"))
    assert site.chat(MARKUP, HELLO).is_success
    assert described(site, MARKUP)["options"] == before

    tab.page.reload()
    tab.button("Change and retry").click()
    expect(tab.field("Longest queue")).to_be_empty()
    tab.field("Model").fill(str(new := weightless.install(tmp_path / "new", **ANYWHERE)))
    tab.field("Replicas").last.fill("2")
    tab.page.keyboard.press("Enter")
    expect(card.locator(".model-name p")).to_have_text(str(new))
    expect(card.locator(".update")).to_have_count(0)
    expect(card.locator("output")).to_have_text("2 / 2")
    assert described(site, MARKUP)["options"] == kept

    site.http.post(f"/v1/models/{MARKUP}/update?wait_ready=false", json={"model": "acme/stalls"})
    expect(card).to_contain_text(re.compile(r"Updating to acme/stalls.*0 of 2.*Downloading.* of 8\.0 MiB"))
    expect(tab.button("One replica more", card)).to_be_disabled()
    assert tab.fits_a_phone()
    tab.button("Cancel the update").click()
    expect(card.locator(".update")).to_have_count(0)
    assert (described(site, MARKUP)["source"], described(site, MARKUP)["update"]) == (str(new), None)
    assert site.chat(MARKUP, HELLO).is_success


def test_update_that_does_not_fit_beside_the_old_model_is_retried_in_its_place(new_tab, site, tmp_path):
    old, new = (weightless.install(tmp_path / name, weights=7 * GIB, **ANYWHERE) for name in ("old", "new"))
    site.launch(old, "large", backend="scripted", devices="cuda:0")
    tab = new_tab(site).open("models")
    card = tab.card("large")
    tab.button("Update", card).click()
    tab.field("Model").fill(str(new))
    expect(tab.dialog).to_contain_text("tick “Stop old replicas first”")
    tab.button("Update", tab.dialog).click()
    expect(card.get_by_role("alert")).to_contain_text(
        re.compile("do not both fit.*“Stop old replicas first”")
    )

    tab.button("Retry, stopping the old first").click()
    expect(tab.field("Stop old replicas first")).to_be_checked()
    tab.button("Update", tab.dialog).click()
    expect(card.locator(".model-name p")).to_have_text(str(new))
    expect(card.locator(".update")).to_have_count(0)
    assert site.chat("large", HELLO).is_success


def test_download_is_deleted_only_once_nothing_uses_it(new_tab, site):
    site.launch("acme/tiny", MARKUP, backend="scripted")
    tab = new_tab(site).open("models")
    expect(row := tab.row("acme/tiny")).to_contain_text(
        re.compile(rf"8\.0 MiB.*In use by {re.escape(MARKUP)}")
    )
    expect(tab.button("Delete", row)).to_be_disabled()
    assert tab.fits_a_phone()

    site.http.delete(f"/v1/models/{MARKUP}")
    tab.button("Delete", row).click()
    site.launch("acme/tiny", "late", backend="scripted")
    tab.button("Delete", tab.dialog).click()
    expect(tab.alert).to_contain_text("acme/tiny is in use by late")
    assert (folder := site.home / "hf/hub/models--acme--tiny").exists()

    site.http.delete("/v1/models/late")
    tab.button("Delete", row).click()
    tab.button("Delete", tab.dialog).click()
    expect(tab.section("Downloads")).to_contain_text("Deleted acme/tiny, which freed 8.0 MiB.")
    expect(row).to_have_count(0)
    assert not folder.exists()


def test_file_is_exported_and_applied_only_as_its_changes_were_shown(new_tab, site, tmp_path):
    def names():
        return sorted(model["id"] for model in site.http.get("/v1/models").json()["data"])

    def choose(data):
        file = {"name": "team.yaml", "mimeType": "text/plain", "buffer": data}
        tab.dialog.locator("input[type=file]").set_input_files(file)

    site.launch(folder := weightless.install(tmp_path, **ANYWHERE), "模型", backend="scripted")
    tab = new_tab(site).open("models")
    with tab.page.expect_download() as download:
        tab.button("Export").click()
    text = download.value.path().read_text("utf-8")
    assert text == site.http.get("/v1/export").text

    tab.button("Apply a file").click()
    changes = tab.section("Changes")
    choose(text.encode("gbk"))
    expect(changes).to_contain_text("team.yaml is not UTF-8")
    for encoding in ("utf-16", "utf-8-sig"):
        tab.field("YAML").clear()
        choose(text.replace("\n", "\r\n").encode(encoding))
        expect(tab.field("YAML")).to_have_value(text)
    tab.button("Show the changes").click()
    expect(changes).to_contain_text("Nothing to change.")

    text += f"  {MARKUP}:\n    model: {folder}\n    backend: scripted\n"
    tab.field("YAML").fill(text + "    contxt: 64\n")
    tab.button("Show the changes").click()
    expect(changes.get_by_role("alert")).to_contain_text(f"Line {len(text.splitlines()) + 1}:")
    assert tab.page.evaluate("getSelection().toString()") == "    contxt: 64"

    tab.field("YAML").fill(text)
    tab.field("Terminate models that it does not name").check()
    tab.button("Show the changes").click()
    expect(changes).to_contain_text(f"+ {MARKUP}: launch")
    assert tab.fits_a_phone()
    site.launch(folder, "late", backend="scripted")
    tab.button("Apply the changes").click()
    expect(changes).to_contain_text(re.compile("changed meanwhile.*- late: terminate", re.S))
    assert names() == ["late", "模型"]
    tab.button("Apply the changes").click()
    expect(tab.section("Running")).to_contain_text(f"The file was applied, and changed {MARKUP}, late.")
    assert names() == [MARKUP, "模型"]


def test_drain_is_refused_held_up_finished_and_undone(new_tab, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.supervisor()
        cluster.worker("first")
        cluster.wait_for_workers(1)
        cluster.launch()
        [name] = [worker["name"] for worker in cluster.site.http.get("/v1/workers").json()]
        tab = new_tab(cluster.site).open("cluster")
        card = tab.card(name)

        def drain():
            tab.button("Drain", card).click()
            tab.button("Drain", tab.dialog).click()

        drain()
        expect(card.get_by_role("alert")).to_contain_text("no other worker takes replicas")

        cluster.worker("second")
        cluster.wait_for_workers(2)
        (obstacle := cluster.plugin / "no-room").touch()
        drain()
        expect(card).to_contain_text(re.compile("Not empty.*m cannot move.*“Undo the drain”", re.S))
        assert tab.fits_a_phone()

        obstacle.unlink()
        tab.button("Drain again").click()
        expect(card).to_contain_text(re.compile("Drained.*can be stopped"))
        assert cluster.site.replica("m")["worker"] != name

        tab.button("Undo the drain").click()
        expect(tab.button("Drain", card)).to_be_enabled()
        assert not any(worker["drained"] for worker in cluster.site.http.get("/v1/workers").json())
