"""The files in deploy/, checked by the tools that read them, and run on loopback. See `make test-deploy`."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest
import yaml

from tests.support import deploy, weightless
from tests.support.cluster import QUICK, send
from tests.support.deploy import DEPLOY, SECRETS, Hosts
from tests.support.photos import photo
from tests.support.server import VLPLAT, eventually, free_port
from vlplat import VlplatError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.deploy,
    pytest.mark.skipif(sys.platform != "linux", reason="the files are for Linux"),
]

MONITORING = DEPLOY / "monitoring"
SUPERVISOR = "supervisor.example.com"  # as in vlplat.env


def tool(name):
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def run(name, *arguments, **options):
    result = subprocess.run([tool(name), *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@contextmanager
def running(name, log, *arguments):
    with log.open("wb") as file:
        process = subprocess.Popen([tool(name), *arguments], stdout=file, stderr=file)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(f"{name}:\n{log.read_text()[-3000:]}")


def compose(*overrides, ok=True, **variables):
    files = [word for name in ("", *overrides) for word in ("--file", DEPLOY / f"compose/compose{name}.yaml")]
    command = [tool("docker-compose"), "--env-file", os.devnull, *files, "config", "--format", "json"]
    result = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert (result.returncode == 0) == ok, result.stderr
    assert not ok or not result.stderr
    return json.loads(result.stdout)["services"] if ok else result.stderr


def whole_compose():
    secrets = {"VLPLAT_TOKEN": SECRETS["token"], "VLPLAT_API_KEY": SECRETS["admin-key"]}
    return compose(".gpus", ".https", TLS_FOLDER="/etc/tls", **secrets)


def kustomized(name):
    return list(yaml.safe_load_all(run("kubectl", "kustomize", DEPLOY / "kubernetes" / name).stdout))


def test_systemd_finds_no_fault_in_the_units(tmp_path):
    for unit in DEPLOY.glob("systemd/*.service"):  # it wants the program to exist
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/vlplat/bin/vlplat", VLPLAT))
    said = run("systemd-analyze", "verify", *tmp_path.iterdir()).stderr
    assert "vlplat" not in said  # an unknown key is only a warning


def test_compose_asks_for_its_secrets_and_gives_each_worker_its_own():
    assert "VLPLAT_TOKEN" in compose(ok=False, VLPLAT_API_KEY="key")
    assert "VLPLAT_API_KEY" in compose(ok=False, VLPLAT_TOKEN="token")
    services = whole_compose()
    workers = [services["worker-1"], services["worker-2"]]
    gpus = [own["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for own in workers]
    assert gpus == [["0"], ["1"]]
    assert {own["image"] for own in workers} == {services["supervisor"]["image"]}
    public = [
        name for name, own in services.items() for port in own.get("ports", ()) if "host_ip" not in port
    ]
    assert public == ["gateway"]
    homes = [
        mount["source"] for own in services.values() for mount in own["volumes"] if mount["target"] == "/data"
    ]
    assert len(set(homes)) == len(services)


def test_promtool_accepts_the_config_and_the_alerts_pass_their_tests(tmp_path):
    shutil.copytree(MONITORING, tmp_path, dirs_exist_ok=True)
    (tmp_path / "vlplat.key").write_text("key\n")
    run("promtool", "check", "config", "prometheus.yml", cwd=tmp_path)
    run("promtool", "test", "rules", "alerts.test.yml", cwd=tmp_path)


CLUSTERS = {
    "compose": lambda: deploy.compose_parts(whole_compose()),
    "kubernetes": lambda: deploy.kubernetes_parts(kustomized("https")),
    "systemd": lambda: [
        deploy.systemd_part("vlplat-supervisor", SUPERVISOR),
        *(deploy.systemd_part("vlplat-worker", f"worker-{number}") for number in (1, 2)),
    ],
}


@pytest.mark.parametrize("manager", CLUSTERS)
def test_cluster_answers_over_https_and_returns_from_a_restart(manager, tmp_path):
    plugin, parts = weightless.install(tmp_path / "plugin"), CLUSTERS[manager]()
    path = os.pathsep.join(filter(None, [str(plugin), os.environ.get("PYTHONPATH")]))
    with Hosts(tmp_path, parts, PYTHONPATH=path) as hosts:
        front = next(host for host in hosts.parts if hosts.url(host).startswith("https"))

        def joined(client):
            with suppress(VlplatError):  # until the supervisor is there
                return len(names := {worker.name for worker in client.workers()}) == 2 and names

        with hosts.client(front) as client:
            names = eventually(lambda: joined(client), 120)
            client.launch(str(plugin), name="m", backend="weightless", replicas=2)
            assert client.chat("m", "Hi", max_tokens=3).text == weightless.expected_text("Hi", 3)
            ports = [
                own.laddr.port
                for replica in client.replicas("m")
                for own in psutil.Process(replica.pid).net_connections()
                if own.status == "LISTEN"
            ]
            assert len(ports) == 2 and set(ports) <= set(range(9800, 9864))
        assert [hosts.stop(host) for host in hosts.parts] == [0] * len(parts)
        for host in hosts.parts:
            hosts.start(host)
        with hosts.client(front) as client:
            assert eventually(lambda: joined(client), 120) == names
            assert client.chat("m", "Hi", max_tokens=3).text == weightless.expected_text("Hi", 3)


@pytest.mark.parametrize("manager", ["docker", "systemd"])
def test_one_server_passes_the_images_health_check_only_while_it_runs(manager, tmp_path):
    tool("curl")
    plain = deploy.image_part(VLPLAT_API_KEY=SECRETS["admin-key"])
    part = plain if manager == "docker" else deploy.systemd_part("vlplat", SUPERVISOR)  # with HTTPS
    with Hosts(tmp_path, [part]) as hosts, hosts.client(part.host) as client:
        [check] = deploy.image_instruction("HEALTHCHECK")
        check = check.partition("CMD")[2].replace("127.0.0.1", hosts.addresses[part.host])
        assert client.list_models() == []
        assert subprocess.run(check, shell=True).returncode == 0
        assert hosts.stop(part.host) == 0
        assert subprocess.run(check, shell=True).returncode != 0


@contextmanager
def prometheus(folder, config):
    """It scrapes every second. Gives a function that evaluates a query."""
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    rules = [{key: value for key, value in rule.items() if key != "for"} for rule in deploy.alert_rules()]
    (folder / "alerts.yml").write_text(yaml.safe_dump({"groups": [{"name": "at once", "rules": rules}]}))
    address = f"127.0.0.1:{free_port()}"

    def query(text):
        assert process.poll() is None
        try:
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": text}, trust_env=False)
        except httpx.TransportError:
            return []
        found = [] if reply.status_code == 503 else reply.raise_for_status().json()["data"]["result"]
        return [
            one["metric"] | {"value": float(one["value"][1])} for one in found if one["value"][1] != "NaN"
        ]

    files = f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/samples"
    with running(
        "prometheus", folder / "prometheus.log", *files, f"--web.listen-address={address}"
    ) as process:
        yield query


def test_prometheus_fills_each_panel_from_two_gateways_and_alerts_on_kills(tmp_path, tiny):
    tool("prometheus")
    parts = deploy.kubernetes_parts(deploy.documents(*sorted(DEPLOY.glob("kubernetes/base/*.yaml"))))
    gateways = ["vlplat-gateway-0", "vlplat-gateway-1"]
    with ExitStack() as stack:
        hosts = stack.enter_context(
            Hosts(tmp_path, parts, VLPLAT_WORKER_TIMEOUT=QUICK["VLPLAT_WORKER_TIMEOUT"])
        )
        admin, *clients = (
            stack.enter_context(hosts.client(host)) for host in ("vlplat-supervisor", *gateways)
        )
        (tmp_path / "vlplat.key").write_text(admin.create_key("prometheus").key + "\n")
        [config] = deploy.documents(MONITORING / "prometheus.yml")
        config["scrape_configs"][0]["static_configs"] = [
            {"targets": [f"{hosts.addresses[host]}:9997" for host in gateways]}
        ]
        query = stack.enter_context(prometheus(tmp_path, config))
        eventually(lambda: len(admin.workers()) == 2, 120)
        admin.launch(str(tiny("qwen3_vl")), name="m", devices="cpu")
        queries = [
            (title, text.replace("$job", "vlplat").replace("$model", ".*").replace("$__rate_interval", "1m"))
            for title, text in deploy.panel_queries()
        ]

        def empty_panels():
            for client in clients:
                client.chat("m", "What is this?", images=[photo("chelsea", (64, 64))], max_tokens=8)
            return [title for title, text in queries if not query(text)]

        def values(title):
            return [one["value"] for own, text in queries if own == title for one in query(text)]

        def firing():
            return {one["alertname"] for one in query('ALERTS{alertstate="firing"}')}

        with suppress(AssertionError):  # the next line names them
            eventually(lambda: not empty_panels(), 60)
        assert empty_panels() == []
        eventually(
            lambda: (values("Gateways up"), values("Workers"), values("Replicas")) == ([2], [2], [1, 1])
        )
        for variable in deploy.dashboard()["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert {one[label] for one in query(series.replace("$job", "vlplat"))} in ({"vlplat"}, {"m"})
        for rule in deploy.alert_rules():  # what each compares with its threshold
            measure = re.sub(r'^absent|outcome=".*?"| unless \w+ > 0|(==|>) [\d.]+\s*$', "", rule["expr"])
            assert query(measure), rule["alert"]
        eventually(lambda: firing() <= {"VlplatSlowFirstToken"})  # that, on a busy machine

        send(admin.replicas("m")[0].pid)
        eventually(lambda: "VlplatReplicaDied" in firing(), 60)
        for host in ("vlplat-worker-0", "vlplat-worker-1"):
            hosts.processes[host].kill()
        eventually(lambda: {"VlplatWorkerLost", "VlplatModelDown"} <= firing(), 60)
        assert values("Replicas missing") == [1]
        for host in ("vlplat-supervisor", gateways[0]):
            hosts.processes[host].kill()
        eventually(lambda: {"VlplatSupervisorUnreachable", "VlplatGatewayDown"} <= firing(), 60)


@pytest.fixture
def kubectl(tmp_path):
    """Of a real API server. It has no nodes or controllers, so nothing is started."""
    etcd, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    (tmp_path / "tokens.csv").write_text("the-token,admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", key := tmp_path / "accounts.key", "2048")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{tmp_path}/apiserver.crt"}
    config = {
        "current-context": "own",
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own", "namespace": "vlplat"}}],
        "clusters": [{"name": "own", "cluster": server}],
        "users": [{"name": "own", "user": {"token": "the-token"}}],
    }
    (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
    options = f"--kubeconfig={tmp_path}/kubeconfig", f"--cache-dir={tmp_path}/cache", "--warnings-as-errors"
    etcd_flags = f"""--data-dir={tmp_path}/etcd --listen-peer-urls={peers}
        --listen-client-urls={etcd} --advertise-client-urls={etcd}"""
    api_flags = f"""--etcd-servers={etcd} --secure-port={port} --cert-dir={tmp_path}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --token-auth-file={tmp_path}/tokens.csv --service-cluster-ip-range=10.0.0.0/24
        --service-account-key-file={key} --service-account-signing-key-file={key}
        --service-account-issuer=tests --disable-admission-plugins=ServiceAccount"""
    ready = [tool("kubectl"), *options, "get", "--raw=/readyz"]
    with (
        running("etcd", tmp_path / "etcd.log", *etcd_flags.split()),
        running("kube-apiserver", tmp_path / "apiserver.log", *api_flags.split()),
    ):
        eventually(lambda: subprocess.run(ready, capture_output=True).returncode == 0, 180)
        yield lambda *arguments, **more: run("kubectl", *options, *arguments, **more).stdout


def test_kubernetes_takes_the_manifests_and_prometheus_finds_their_gateways(kubectl, tmp_path):
    kubectl("create", "namespace", "vlplat")
    kubectl(
        "label",
        "namespace",
        "vlplat",
        *(f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("warn", "enforce")),
    )
    for name in ("base", "https"):
        kubectl("apply", "--validate=strict", "--kustomize", DEPLOY / "kubernetes" / name)
    for workload in json.loads(kubectl("get", "deployments,statefulsets", "--output=json"))["items"]:
        name, pod = workload["metadata"]["name"], workload["spec"]["template"]  # as its controller would
        for claim in workload["spec"].get("volumeClaimTemplates", ()):
            own = claim["metadata"]["name"]
            pod["spec"]["volumes"].append({"name": own, "persistentVolumeClaim": {"claimName": own}})
        pod["metadata"]["name"] = name
        kubectl("create", "--filename=-", input=json.dumps(pod | {"apiVersion": "v1", "kind": "Pod"}))
        status = {"status": {"phase": "Running", "podIP": "127.0.0.99", "podIPs": [{"ip": "127.0.0.99"}]}}
        kubectl("patch", "pod", name, "--subresource=status", "--patch", json.dumps(status))
    for service in json.loads(kubectl("get", "services", "--output=json"))["items"]:
        selector = ",".join(f"{key}={value}" for key, value in service["spec"]["selector"].items())
        assert len(kubectl("get", "pods", "--selector", selector, "--output=name").split()) == 1

    (tmp_path / "vlplat.key").write_text("key\n")
    [config] = deploy.documents(MONITORING / "prometheus-kubernetes.yml")
    config["scrape_configs"][0]["kubernetes_sd_configs"][0]["kubeconfig_file"] = f"{tmp_path}/kubeconfig"
    with prometheus(tmp_path, config) as query:
        assert [one["instance"] for one in eventually(lambda: query("up"), 60)] == ["vlplat-gateway"]
