"""Servers with --tls-cert, and each kind of client of them."""

import asyncio
import json
import shutil
import socket
import ssl
import subprocess

import httpx
import openai
import pytest

from tests.support import weightless
from tests.support.certificates import PrivateCa
from tests.support.cluster import Cluster, Stream
from tests.support.foreground import Foreground
from tests.support.photos import user
from tests.support.server import Site, eventually
from tests.support.weightless import expected_text
from vlplat import AsyncClient, Client, UnreachableError, VlplatError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return PrivateCa(tmp_path_factory.mktemp("ca"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, ca):
    """Its worker has joined by https."""

    with Cluster(tmp_path_factory.mktemp("https")) as cluster:
        cluster.start(cluster.site, "supervisor", *ca.secure(cluster.site))
        cluster.worker("one", "--ca-cert", ca.file)
        eventually(cluster.site.is_up, 60)
        cluster.wait_for_workers(1)
        cluster.launch()
        yield cluster
        assert "Traceback" not in (cluster.site.home / "process.log").read_text()


@pytest.fixture
def elsewhere(cluster, tmp_path):
    """A user with another home."""

    site = Site(tmp_path / "home", VLPLAT_ENDPOINT=cluster.site.url)
    with site.http:
        yield site


def test_both_sdk_clients_and_openais_trust_a_private_ca(cluster, ca, monkeypatch):
    url, answer = cluster.site.url, expected_text("Hi", 10)
    with Client(url, ca_cert=ca.file) as client:
        assert "".join(client.stream("m", "Hi")) == answer

    async def chat():
        async with AsyncClient(url) as client:
            return (await client.chat("m", "Hi")).text

    monkeypatch.setenv("VLPLAT_CA_CERT", str(ca.file))
    assert asyncio.run(chat()) == answer
    http = openai.DefaultHttpxClient(verify=ca.context(), trust_env=False)
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=http) as client:
        assert (
            client.chat.completions.create(model="m", messages=[user("Hi")]).choices[0].message.content
            == answer
        )


def test_each_mistake_in_an_address_names_its_fix_in_both_sdk_clients(cluster, ca):
    async def asked_by_async(url, **options):
        async with AsyncClient(url, **options) as client:
            await client.health()

    def message(url, **options):
        with pytest.raises(VlplatError) as blocking, Client(url, **options) as client:
            client.health()
        with pytest.raises(type(blocking.value)) as awaited:
            asyncio.run(asked_by_async(url, **options))
        assert awaited.value.message == blocking.value.message
        return blocking.value.message

    port = cluster.site.port
    assert "is not trusted" in message(cluster.site.url)
    assert "is for another host" in message(f"https://localhost:{port}", ca_cert=ca.file)
    assert "Write https://" in message(f"http://127.0.0.1:{port}")
    large = httpx.post(f"http://127.0.0.1:{port}/v1/chat/completions", content=bytes(2**24), trust_env=False)
    assert large.json()["error"]["code"] == "https_required"


def test_commands_name_the_variable_and_then_work_with_it_or_the_flag(elsewhere, ca, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "Hi"}\n')
    batch = ("batch", "m", rows, "--out", tmp_path / "out.jsonl")
    bench = ("bench", "--workload", "text", "--requests", 2, "--max-tokens", 2)
    for command in (("keys", "list"), bench, batch):
        assert "Set VLPLAT_CA_CERT" in elsewhere.run(*command, ok=False).stderr
    elsewhere.run("--ca-cert", ca.file, *batch)
    assert expected_text("Hi", 10) in (tmp_path / "out.jsonl").read_text()
    elsewhere.run(*bench, "--ca-cert", ca.file)
    elsewhere.environment["VLPLAT_CA_CERT"] = str(ca.file)
    assert elsewhere.run("chat", "m", "Hi").stdout.split() == expected_text("Hi", 10).split()


def test_joining_names_the_fix_for_an_untrusted_certificate_and_for_plain_http(cluster, elsewhere):
    for url, fix in (
        (cluster.site.url, "Set VLPLAT_CA_CERT"),
        (f"127.0.0.1:{cluster.site.port}", "https://"),
    ):
        assert fix in elsewhere.run("worker", "--join", url, "--token", cluster.token, ok=False).stderr


def test_renewal_needs_no_restart_and_half_of_one_changes_nothing(cluster, ca):
    def shown():
        return ssl.get_server_certificate(("127.0.0.1", cluster.site.port))

    old, (certificate, key) = shown(), ca.issue("renewed")
    stream = Stream(cluster.site, "Hi", max_tokens=250)
    shutil.copy(certificate, ca.folder / "server.crt")
    eventually(lambda: "stays in use" in (cluster.site.home / "process.log").read_text())
    assert shown() == old
    shutil.copy(key, ca.folder / "server.key")
    eventually(lambda: shown() == certificate.read_text())
    assert stream.finish().text == expected_text("Hi", 250)
    assert json.loads(cluster.site.run("list", "--json").stdout)[0]["id"] == "m"


def test_servers_own_commands_need_no_setting_though_its_certificate_has_a_public_name(ca, tmp_path):
    certificate, key = ca.issue("public", host="gpu.example.com")
    plugin = weightless.install(tmp_path / "plugin")
    site = Site(tmp_path / "home", VLPLAT_DRAIN_TIMEOUT="600")
    site.environment["PYTHONPATH"] = f"{plugin}:{site.environment.get('PYTHONPATH', '')}"
    launch = ("launch", plugin, "--name", "m", "--backend", "weightless")
    with site:
        secure = {"VLPLAT_ENDPOINT": f"https://127.0.0.1:{site.port}"}
        assert "set VLPLAT_TLS_CERT" in site.run(*launch, env=site.environment | secure, ok=False).stderr
        files = {"VLPLAT_TLS_CERT": certificate.name, "VLPLAT_TLS_KEY": key.name}
        assert "ready at https://" in site.run(*launch, env=site.environment | files, cwd=ca.folder).stdout
        admin = site.run("keys", "create", "me", "--role", "admin").stdout.strip()
        assert "me " in site.run("keys", "list").stdout  # as the owner, with no key
        address = "127.0.0.1", site.port
        with (
            socket.create_connection(address),
            ca.context().wrap_socket(socket.create_connection(address), server_hostname="gpu.example.com"),
        ):  # neither idle client holds up the stop
            site.run("shutdown", env=site.environment | {"VLPLAT_API_KEY": admin})
        assert list((site.home / "https").iterdir()) == []

        with site.serving():
            assert "me " in site.run("keys", "list").stdout
            with pytest.raises(UnreachableError, match="does not speak TLS"):
                Client(secure["VLPLAT_ENDPOINT"]).health()
    assert "Traceback" not in (site.home / "logs/server.log").read_text()


def test_one_model_is_served_with_vllms_flags_and_the_documented_certificate(tmp_path, pytestconfig):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on the PATH")
    page = (pytestconfig.rootpath / "docs/tls.md").read_text()
    command = page[page.index("openssl req") :].partition("```")[0].replace("gpu.example.com", "localhost")
    subprocess.run(["sh", "-c", command], cwd=tmp_path, check=True, capture_output=True)
    plugin, site = weightless.install(tmp_path / "plugin"), Site(tmp_path / "home")
    site.environment["PYTHONPATH"] = f"{plugin}:{site.environment.get('PYTHONPATH', '')}"
    flags = ("--backend", "weightless", "--ssl-certfile", tmp_path / "cert.pem", "--ssl-keyfile")
    with site.http:
        assert "Give --ssl-keyfile a file" in site.run("serve", plugin, *flags, "none", ok=False).stderr
    with Foreground(site, plugin, *flags, tmp_path / "key.pem") as server:
        assert server.comes_up()
        url = f"https://localhost:{site.port}"
        assert f"ready at {url}/v1" in server.output
        with Client(url, ca_cert=tmp_path / "cert.pem") as client:
            assert client.chat("plugin", "Hi").text == expected_text("Hi", 10)
        assert server.stop() == 0
