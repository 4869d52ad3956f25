"""The dashboard's files, without a browser."""

import re
from pathlib import Path

import vlplat

FOLDER = Path(vlplat.__file__).with_name("dashboard")
STRING = r'"((?:[^"\\]|\\.)*)"'


def test_page_is_served_under_a_strict_policy(server):
    page = server.http.get("/")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert not re.search(r"unsafe|\*|https?:|data:", policy)
    assert server.http.get("/", headers={"If-None-Match": page.headers["etag"]}).status_code == 304
    for path in ("/dashboard/absent.js", "/dashboard/%2e%2e/gateway/app.py", "/dashboard/lib"):
        assert server.http.get(path).json()["error"]["code"] == "unknown_route"


def test_keyless_server_gives_the_page_to_no_other_site(server):
    for headers in ({"Host": "a.example"}, {"Origin": "https://a.example"}):
        assert server.http.get("/", headers=headers).status_code == 403
        assert server.http.get("/dashboard/app.js", headers=headers).status_code == 403


def test_every_text_has_its_chinese_with_the_same_placeholders():
    scripts = [path.read_text("utf-8") for path in FOLDER.rglob("*.js") if "vendor" not in path.parts]
    used = {text for script in scripts for text in re.findall(rf"\bt\(\s*{STRING}", script)}
    entries = re.findall(
        rf"^  (?:{STRING}|(\w+)):\s+{STRING},$", (FOLDER / "lib/zh.js").read_text("utf-8"), re.M
    )
    assert sorted(quoted or bare for quoted, bare, _ in entries) == sorted(used)
    for english, _, chinese in entries:
        assert set(re.findall(r"\{\w+\}|`.*?`", english)) == set(re.findall(r"\{\w+\}|`.*?`", chinese))
