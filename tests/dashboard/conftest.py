import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.support import Tab, launch, scripted_site
from tests.support.hubs import hub

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """It serves the scripted backend as "ann". Its hub has acme/stalls, with 8 MiB of weights."""
    folder = tmp_path_factory.mktemp("checkpoint")
    for name in ("config.json", "tokenizer.json", "preprocessor_config.json"):
        (folder / name).write_text(json.dumps({"model_type": name}))
    (folder / "model.safetensors").write_bytes(bytes(8 * 2**20))
    with (
        hub(folder) as mirror,
        scripted_site(tmp_path_factory.mktemp("home"), HF_ENDPOINT=mirror.url) as site,
    ):
        launch(site, "ann")
        site.hub = mirror
        yield site


# Not for the session: while Playwright is started, no other test in this process could run an event loop.
@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def new_tab(browser):
    """`new_tab(site)` opens one more tab of the same window. None of them may meet a fault."""
    context = browser.new_context(
        viewport={"width": 1280, "height": 800},
        locale="en-GB",
        reduced_motion="reduce",
        permissions=["clipboard-read", "clipboard-write"],
    )
    tabs = []

    def open_tab(site):
        tabs.append(Tab(context.new_page(), site.url))
        return tabs[-1]

    yield open_tab
    context.close()
    assert [fault for tab in tabs for fault in tab.faults] == []


@pytest.fixture
def tab(new_tab, server):
    return new_tab(server)


@pytest.fixture
def chat(tab):
    tab.open("playground").field("Model").select_option("ann")
    return tab
