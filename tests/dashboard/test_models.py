import re
from urllib.parse import quote

from playwright.sync_api import expect

from tests.dashboard.support import MARKUP
from tests.support import weightless
from tests.support.server import has_ended


def test_model_with_markup_for_a_name_is_launched_scaled_read_about_and_terminated(tab, server):
    name = f"{MARKUP} 50% #1?"
    tab.open("models").start_launch(server.home / "plugin", name, "scripted")
    card = tab.card(name)
    tab.button("One replica more", card).click()
    expect(card.locator("output")).to_have_text("2 / 2")

    card.get_by_role("link", name="Details").click()
    [first, second] = (
        own["replica_id"][:6] for own in server.http.get(f"/v1/models/{quote(name)}/replicas").json()
    )
    expect(tab.card(f"replica {first}")).to_contain_text("cpuvision, embeddings, layers.0, head")
    expect(tab.section("Events")).to_contain_text("Scaled to 2.")
    expect(log := tab.section("Log")).to_contain_text(f"[{first}]")
    tab.button(second).click()
    expect(log).not_to_contain_text(f"[{first}]")
    expect(log).to_contain_text(f"Loading {name} from")

    card.get_by_role("link", name="Chat").click()
    assert tab.ask("Who?") == f"{name} sees nothing after nobody"
    tab.open("cluster")
    expect(tab.section("Workers")).to_contain_text(name)
    tab.open("models").button("Terminate", card).click()
    expect(dialog := tab.page.get_by_role("dialog")).to_contain_text(f"Terminate {name}?")
    expect(tab.page.locator("main img")).to_have_count(0)
    tab.button("Terminate", dialog).click()
    expect(card).to_have_count(0)
    assert name not in [model["id"] for model in server.http.get("/v1/models").json()["data"]]


def test_catalogue_marks_what_is_downloaded_and_names_what_is_damaged(tab, server):
    for size, config in {"500M": '{"model_type": "idefics3"}', "256M": "{"}.items():
        cached = server.home / "hf" / "hub" / f"models--HuggingFaceTB--SmolVLM-{size}-Instruct"
        folder = weightless.install(cached / "snapshots" / ("a" * 40))
        (folder / "config.json").write_text(config)
        (folder / "chat_template.jinja").touch()
        (cached / "refs").mkdir()
        (cached / "refs" / "main").write_text(folder.name)
    tab.open("models").field("Downloaded").check()
    expect(tab.page.locator(".variant")).to_have_text(["500m"])
    expect(tab.section("Catalogue")).to_contain_text(re.compile("smolvlm:256m: .* is not valid JSON"))


def test_plan_follows_the_options_and_a_remedy_makes_it_fit(tab, server):
    tab.open("models").field("Search the catalogue").fill("SMOL 256")
    expect(tab.page.locator(".variant")).to_have_text(["256m"])
    tab.button("Launch smolvlm:256m").click()
    expect(tab.field("Model")).to_have_value("smolvlm:256m")
    tab.field("Backend").select_option("scripted")
    tab.field("Model").fill(str(server.home / "plugin"))
    expect(plan := tab.section("Memory plan")).to_contain_text(re.compile("It fits.*Headroom.*Context4,096"))

    tab.field("Context, in tokens").fill("lots")
    expect(tab.alert).to_contain_text("context: Input should be a valid integer")
    expect(tab.field("Context, in tokens")).to_have_attribute("aria-invalid", "true")
    tab.field("Context, in tokens").fill("2048")
    tab.field("KV cache").fill("900TiB")
    expect(plan).to_contain_text("The model does not fit")
    expect(plan.locator(".over")).to_be_visible()
    expect(tab.button("Launch")).to_be_disabled()
    tab.button("Apply", plan.get_by_role("listitem").filter(has_text="--kv-cache")).click()
    expect(plan).to_contain_text(re.compile("It fits.*Context2,048"))
    expect(tab.field("KV cache")).to_have_value("")


def test_launch_that_crashes_says_why_and_is_listed_under_crashes(tab, server, tmp_path):
    tab.open("models").start_launch(weightless.install(tmp_path, crash=True), "doomed", "scripted")
    expect(tab.card("doomed").get_by_role("alert")).to_contain_text("SIGABRT")
    tab.button("Change and retry").click()
    expect(tab.field("Model")).to_have_value(str(tmp_path))
    tab.page.keyboard.press("Escape")
    expect(tab.button("Change and retry")).to_be_focused()

    crash = tab.open("cluster").section("Recent crashes").get_by_role("listitem").filter(has_text="doomed")
    expect(crash).to_contain_text(re.compile("Crashed.*SIGABRT"))
    crash.get_by_text("Its last output").click()
    expect(crash.locator("pre")).to_contain_text("weightless.py")
    crash.get_by_role("link").click()
    expect(tab.section("Log")).to_contain_text("Failed: The model's process")
    assert all(own["exit"]["cause"] == "crash" for own in server.http.get("/v1/crashes").json())


def test_download_shows_its_bytes_and_can_be_cancelled(tab, server):
    def is_downloading():
        return any(
            "vlplat.models.hub.downloader" in own.cmdline()
            for own in server.processes()
            if not has_ended(own)
        )

    tab.open("models").start_launch("acme/stalls", "", "scripted")
    expect(card := tab.card("stalls")).to_contain_text(re.compile(r"Downloading[\d.]+ [KM]iB of 8\.0 MiB"))
    assert is_downloading()
    tab.button("Cancel", card).click()
    expect(card).to_have_count(0)
    assert not is_downloading()
