"""The server's own messages, in the user's language."""

# ruff: noqa: RUF001

import re

from playwright.sync_api import expect

from tests.support import weightless


def test_refusal_remedy_failure_and_event_are_in_chinese(tab, server, tmp_path):
    tab.open("models").button("中文").click()
    tab.button("启动模型").click()
    tab.field("后端").select_option("scripted")
    tab.field("模型").last.fill(str(weightless.install(tmp_path, crash=True)))
    tab.field("名称").fill("warming up")  # also one of the server's phrases

    tab.field("上下文长度（token）").fill("lots")
    expect(tab.alert).to_have_text("“上下文长度（token）”：应为整数，无法把该字符串解析为整数。")
    tab.field("上下文长度（token）").fill("2048")
    tab.field("KV 缓存").fill("900TiB")
    expect(plan := tab.section("内存规划")).to_contain_text("内存放不下该模型，还差")
    assert re.findall("[a-z]{2,} [a-z]{2,}", plan.get_by_role("alert").inner_text()) == []
    expect(plan.get_by_role("alert")).not_to_contain_text("去掉")  # remedies are still told by their indent
    tab.button("采用", plan.get_by_role("listitem").filter(has_text="清除“KV 缓存”")).click()
    expect(plan).to_contain_text("内存足够")

    tab.button("启动").click()
    failure = tab.card("warming up").get_by_role("alert")
    expect(failure).to_contain_text("模型进程被 SIGABRT 终止。vlplat logs 可查看它最后的输出。")
    expect(failure.locator("code")).to_have_text("vlplat logs")

    event = tab.open("cluster").page.get_by_role("listitem").filter(has_text="warming up")
    expect(event).to_contain_text("模型进程被 SIGABRT 终止。")
    tab.button("English").click()
    expect(event).to_contain_text("The model's process was killed by SIGABRT.")


def test_streamed_error_and_listed_events_carry_phrases_that_the_description_has(server):
    body = {"model": "ann", "stream": True, "messages": [{"role": "user", "content": "Stumble."}]}
    unknown = '"phrases":{"message":[{"code":null,"values":{},"text":"It stumbled","end":"."}]}'
    assert unknown in server.http.post("/v1/chat/completions", json=body).text

    [phrase] = server.http.get("/v1/models/ann/events").json()[0]["phrases"]["event_content"]
    assert (phrase["code"], phrase["values"]) == ("launched", {"source": str(server.home / "plugin")})
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    assert set(schemas["Phrase"]["required"]) == set(phrase)
    assert "phrases" in schemas["ModelEvent"]["properties"]
