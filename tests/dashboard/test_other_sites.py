"""--allow-origin, as a real browser enforces it."""

import pytest

from tests.support import weightless
from tests.support.cluster import Cluster
from tests.support.dialects import PATHS, answer_in, body_for
from tests.support.web import web_server

TURNS = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
POST = """async ([url, key, body]) => {
  const headers = {"Content-Type": "application/json", "x-api-key": key, "anthropic-version": "2023-06-01"};
  const response = await fetch(url, {method: "POST", headers, body: JSON.stringify(body)}).catch(() => null);
  if (!response) return null;
  return {status: response.status, id: response.headers.get("request-id"), text: await response.text()};
}"""


def blank(exchange):
    exchange.reply(200, b"<title>App</title>", Content_Type="text/html")


@pytest.mark.slow
def test_only_the_named_sites_page_reads_streams_and_refusals(browser, tmp_path):
    with (
        web_server(blank) as named,
        web_server(blank) as other,
        Cluster(tmp_path, VLPLAT_API_KEY="sesame") as cluster,
        cluster.site.serving("--allow-origin", named.url),
        browser.new_page() as page,
    ):
        cluster.launch()

        def post(api, key):
            body = body_for(api, TURNS, 10, model="m", stream=True)
            return page.evaluate(POST, [cluster.site.url + PATHS[api], key, body])

        page.goto(named.url)
        for api in PATHS:
            reply = post(api, "sesame")
            assert answer_in(api, reply["text"]).text == weightless.expected_text("Hi", 10)
            assert reply["id"]
            assert post(api, "wrong")["status"] == 401
        page.goto(other.url)
        assert post("chat", "sesame") is None
