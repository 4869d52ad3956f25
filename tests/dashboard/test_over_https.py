import pytest
from playwright.sync_api import expect

from tests.dashboard.support import Tab
from tests.support.certificates import PrivateCa
from tests.support.cluster import Cluster
from tests.support.server import eventually
from tests.support.weightless import expected_text


@pytest.mark.slow
def test_playground_streams_an_answer_over_https_from_a_server_with_no_key(browser, tmp_path):
    with (
        Cluster(tmp_path) as cluster,
        browser.new_context(ignore_https_errors=True, locale="en-GB") as window,
    ):
        cluster.start(cluster.site, "serve", *PrivateCa(tmp_path / "ca").secure(cluster.site))
        eventually(cluster.site.is_up, 60)
        cluster.launch()
        tab = Tab(window.new_page(), cluster.site.url)
        tab.open("playground").send("Hi")
        expect(tab.answers).to_contain_text([expected_text("Hi", 10).strip()])
        assert tab.faults == []
