"""Keys' limits, and what each key has used."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.dashboard.support import MARKUP, launch, picture, scripted_site
from tests.support.server import eventually

pytestmark = pytest.mark.slow

ADMIN = "the-admin-key"
LIMITS = ("rpm", "tpm", "concurrency", "models", "expires_at")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with scripted_site(tmp_path_factory.mktemp("keys"), VLPLAT_API_KEY=ADMIN) as site:
        for name in ("ann", MARKUP):
            launch(site, name)
        yield site


def make_key(site, name, **limits):
    return site.http.post("/v1/keys", json={"name": name} | limits).json()["key"]


def limits_of(site, name):
    [key] = [own for own in site.http.get("/v1/keys").json() if own["name"] == name]
    return {limit: key[limit] for limit in LIMITS if key[limit] is not None}


def test_limits_are_given_shown_changed_and_lifted(new_tab, site):
    tab = new_tab(site).open("cluster").sign_in(ADMIN)
    tab.field("New key's name").fill("猫 shop")
    tab.page.locator("summary", has_text="Limits").click()
    for label, text in {"Requests a minute": "0", "Tokens a minute": "200,000", "Expires in": "30d"}.items():
        tab.field(label).fill(text)
    tab.field("Only these models").fill(" later \n\n")
    tab.button(MARKUP).click()
    tab.button("Make a key").click()
    expect(tab.alert).to_contain_text("“Requests a minute”")
    expect(tab.field("Requests a minute")).to_have_attribute("aria-invalid", "true")
    tab.field("Requests a minute").fill("60")
    tab.page.keyboard.press("Enter")
    expect(row := tab.row("猫 shop")).to_contain_text(
        f"60 requests/min200,000 tokens/minOnly later, {MARKUP}Expires"
    )
    made = limits_of(site, "猫 shop")
    assert made["models"] == ["later", MARKUP]
    expect(tab.field("Requests a minute")).to_be_empty()
    assert tab.fits_a_phone()

    tab.button("Edit", row).click()
    assert tab.fits_a_phone()
    tab.dialog.get_by_label("Tokens a minute").clear()
    tab.dialog.get_by_label("Requests at once").fill("4")
    site.http.patch("/v1/keys/猫 shop", json={"rpm": 90})  # what this dialog does not change, it leaves
    tab.page.keyboard.press("Enter")
    expect(row).to_contain_text("90 requests/min4 at once")
    expect(tab.button("Edit", row)).to_be_focused()
    del made["tpm"]
    assert limits_of(site, "猫 shop") == made | {"rpm": 90, "concurrency": 4}

    tab.button("Edit", row).click()
    tab.dialog.get_by_label("Expires in").fill("soon")
    tab.button("Save").click()
    expect(tab.dialog.get_by_role("alert")).to_contain_text(re.compile("“Expires in”.*30d"))
    tab.field("Never expire").check()
    for label in ("Requests a minute", "Requests at once", "Only these models"):
        tab.dialog.get_by_label(label).clear()
    tab.button("Save").click()
    expect(row).to_contain_text("No limit")
    assert limits_of(site, "猫 shop") == {}


def test_playground_says_why_a_key_is_refused_and_goes_on_once_it_is_renewed(new_tab, site):
    key = make_key(site, "guest", models=["ann"])
    guest = new_tab(site).open("playground")
    with guest.page.expect_response("**/v1/chat/count"):  # whether it writes boxes, which costs a request
        guest.sign_in(key)
    site.http.patch("/v1/keys/guest", json={"rpm": 1})
    expect(guest.field("Model").locator("option")).to_have_text(["ann"])
    assert guest.ask("Hello.") == "ann sees nothing after nobody"
    guest.send("Again.")
    expect(guest.alert).to_contain_text(re.compile(r"guest.*“Requests a minute”.*Try again in \d+ s"))
    expect(guest.draft).to_have_value("Again.")

    site.http.patch("/v1/keys/guest", json={"rpm": None, "models": ["later"]})
    guest.button("Send").click()
    expect(guest.alert).to_contain_text("The key's models are later.")

    site.http.patch("/v1/keys/guest", json={"models": None, "expires": "1s"})
    expect(guest.page.get_by_text("The key guest expired at")).to_be_visible()
    admin = new_tab(site).open("cluster").sign_in(key)
    expect(admin.alert).to_contain_text("The key guest expired at")
    expect(admin.sign_in(ADMIN).row("guest")).to_contain_text("Expired")
    admin.button("Edit", admin.row("guest")).click()
    admin.dialog.get_by_label("Expires in").fill("7d")
    admin.button("Save").click()
    expect(guest.draft).to_have_value("Again.")
    assert guest.ask("Again.") == "ann sees nothing after ann"

    site.http.patch("/v1/keys/guest", json={"expires": "1s"})
    expect(guest.field("API key")).to_be_visible()
    guest.page.reload()
    expect(guest.page.get_by_text("The key guest expired at")).to_be_visible()


def test_reading_a_page_costs_a_key_one_open_request(new_tab, site):
    tab = new_tab(site).open("playground").sign_in(make_key(site, "reader"))
    tab.field("Model").select_option("ann")
    tab.attach(picture("red"))
    tab.button("Read").click()
    expect(tab.dialog.locator(".markdown")).to_contain_text("ann sees red")
    site.http.patch("/v1/keys/reader", json={"concurrency": 1})
    tab.field("Prompt for reading").fill("Describe this picture in great detail, in ten paragraphs.")
    tab.button("Read again").click()
    expect(tab.dialog.locator(".markdown")).to_contain_text("On. " * 150)
    assert 429 not in [status for _, status in tab.refusals]
    tab.page.close()
    eventually(lambda: site.http.get("/v1/usage?key=reader").json()["data"][0]["requests"] == 2)


def test_usage_is_the_servers_and_a_chat_key_sees_its_own(new_tab, site):
    def rows(**query):
        return site.http.get("/v1/usage", params=query).json()["data"]

    def cells(name, own):
        fields = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens", "images")
        requests, prompt, cached, answer, images = (sum(row[field] for row in own) for field in fields)
        return [name, *(f"{n:,}" for n in (requests, prompt + answer, prompt, cached, answer, images))]

    keys = {f"app{number}": make_key(site, f"app{number}") for number in range(1, 8)}
    for number, key in enumerate(keys.values(), 1):
        body = {"model": MARKUP, "messages": [{"role": "user", "content": "Hello."}]}
        for _ in range(number):
            site.http.post("/v1/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"})
    own = new_tab(site).open("playground").sign_in(keys["app1"])
    own.field("Model").select_option("ann")
    own.attach(picture("red", (2000, 1000)))
    own.ask("Look.")
    eventually(lambda: sum(row["requests"] for row in rows(key="app1")) == 2)

    own.page.get_by_role("link", name="Usage").click()
    expect(own.row("ann").locator("> *")).to_have_text(cells("ann", rows(key="app1", model="ann")))
    expect(own.page.locator("tfoot tr > *")).to_have_text(cells("All", rows(key="app1")))
    expect(own.field("Key")).to_have_count(0)

    tab = new_tab(site).open("usage").sign_in(ADMIN)
    expect(tab.page.locator("tfoot tr > *")).to_have_text(cells("All", rows()))
    assert tab.fits_a_phone()
    tab.field("Measure").select_option("Requests")
    tab.field("Model").first.select_option(MARKUP)
    legend = tab.page.locator(".legend li")
    expect(legend).to_have_text(["app77", "app66", "app55", "app44", "app33", "2 others3"])
    tab.button("Model", tab.section("By day")).click()
    expect(legend).to_have_text([f"{MARKUP}28"])

    tab.page.keyboard.press("Tab")
    tab.page.keyboard.press("Home")
    expect(legend).to_have_text([f"{MARKUP}0"])
    tab.page.keyboard.press("End")
    today = datetime.now(UTC).date()
    count = sum(row["requests"] for row in rows(model=MARKUP, since=str(today)))
    expect(legend).to_have_text([f"{MARKUP}{count}"])

    tab.field("Period").select_option("Other dates")
    tab.field("Last day").fill(str(today - timedelta(days=2)))
    expect(tab.page.get_by_text("Nothing was used")).to_be_visible()
    tab.field("First day").fill(str(today))
    expect(tab.page.get_by_text("Give a first day")).to_be_visible()
