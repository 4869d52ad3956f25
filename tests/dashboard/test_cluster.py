"""The Cluster page, keys, and what every page shares."""

import json
import re
import subprocess

from playwright.sync_api import expect

from tests.dashboard.support import launch, scripted_site


def test_charts_follow_a_running_request(tab, server):
    tab.open("playground").field("Model").select_option("ann")
    tab.send("Describe this picture in great detail, in ten paragraphs.")
    tab.page.get_by_role("link", name="Cluster").click()

    def chart(name):
        return tab.page.get_by_role("figure", name=name)

    expect(chart("Queue")).to_contain_text("1open")
    expect(chart("Throughput")).to_contain_text(re.compile(r"[1-9][\d.]*tokens/s"))
    expect(chart("Time between tokens")).to_contain_text(re.compile(r"\d msmean"))
    expect(chart("Throughput").locator(".line")).to_have_count(1)
    [worker] = server.http.get("/v1/workers").json()
    expect(tab.card(worker["name"])).to_contain_text(re.compile(r"cpu.*ann\d.*Free\d"))
    tab.page.get_by_role("link", name="Playground").click()
    tab.button("Stop").click()  # it ran on while another page was shown


def test_fresh_server_gets_keys_that_are_asked_for_and_revoked_and_is_then_lost(new_tab, tmp_path):
    with scripted_site(tmp_path) as site:
        admin = new_tab(site).open("playground")
        admin.page.get_by_role("link", name="Go to Models").click()
        expect(admin.section("Running")).to_contain_text(re.compile("Nothing is running.*smolvlm"))
        launch(site, "ann")
        admin.open("cluster")

        def make(name):
            admin.field("New key's name").fill(name)
            admin.button("Make a key").click()
            expect(admin.page.locator(".secret")).to_contain_text(name)
            expect(admin.page.get_by_role("row").filter(has_text=name)).to_be_visible()
            return admin.page.locator(".secret code").inner_text()

        site.http.headers["Authorization"] = f"Bearer {make('boss')}"
        key = make("猫 app")

        guest = new_tab(site).open("playground")
        for given in ("猫", f" {key} "):
            guest.field("API key").fill(given)
            guest.page.keyboard.press("Enter")
            expect(guest.draft if key in given else guest.alert).to_be_visible()
        assert guest.ask("Hello.") == "ann sees nothing after nobody"
        guest.button("Copy as code").click()
        guest.button("Copy", guest.page.get_by_role("dialog")).click()
        assert key not in guest.copied()
        environment = site.environment | {"VLPLAT_API_KEY": key, "no_proxy": "*"}
        assert json.loads(subprocess.check_output(["sh", "-c", guest.copied()], env=environment))["choices"]
        for page in ("models", "cluster"):
            expect(guest.open(page).page.get_by_text("Your key may only chat")).to_be_visible()

        admin.button("Revoke", admin.page.get_by_role("row").filter(has_text="猫 app")).click()
        admin.button("Revoke", admin.page.get_by_role("dialog")).click()
        expect(guest.page.get_by_text("no longer works")).to_be_visible()
        admin.page.reload()
        admin.open("playground").draft.fill("Still there?")
    expect(admin.alert).to_contain_text("does not answer")
    admin.button("Send").click()
    expect(admin.alert).to_have_count(2)
    expect(admin.draft).to_have_value("Still there?")


def test_keyboard_language_theme_and_a_narrow_screen(tab):
    page = tab.open("models").page
    expect(tab.card("ann")).to_be_visible()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page).to_have_title("Playground · vlplat")

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    tab.button("Theme: the system's").click()
    tab.button("Theme: light").click()
    tab.button("中文").click()
    expect(tab.button("发送")).to_be_visible()
    page.set_viewport_size({"width": 340, "height": 640})
    page.reload()
    assert background() != light
    for name, last in {"playground": "发送", "models": "启动 smolvlm:256m", "cluster": "创建密钥"}.items():
        expect(tab.open(name).button(last)).to_be_visible()
        assert page.locator("main").evaluate("main => main.scrollWidth") == 340
