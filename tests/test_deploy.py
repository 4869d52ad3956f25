"""The files in deploy/ agree with the code and with each other. test_deploy_tools.py runs them."""

import re
import tomllib

import pytest
import typer.main

from tests.released import surface
from tests.support import deploy
from tests.support.deploy import DEPLOY, ROOT
from tools.reference import leaf_commands
from vlplat.cli.app import app
from vlplat.protocol import settings

FILES = [
    *(path for path in DEPLOY.rglob("*") if path.is_file() and path.name != ".env"),
    ROOT / "docs/deploy.md",
]
RELEASED = surface.read(ROOT / "tests/released/surface.txt")


@pytest.fixture(scope="module")
def commands():
    return leaf_commands(typer.main.get_command(app))


@pytest.fixture(scope="module")
def kubernetes():
    return deploy.documents(*DEPLOY.glob("kubernetes/base/*.yaml"))


@pytest.fixture(scope="module")
def parts(kubernetes):
    plain, https = deploy.documents(DEPLOY / "compose/compose.yaml", DEPLOY / "compose/compose.https.yaml")
    gateway = plain["services"]["supervisor"] | https["services"]["gateway"]
    return [
        deploy.image_part(),
        *deploy.compose_parts(plain["services"] | {"gateway": gateway}),
        *deploy.kubernetes_parts(kubernetes),
        *(deploy.systemd_part(path.stem, "machine") for path in DEPLOY.glob("systemd/*.service")),
    ]


def found_in_files(pattern):
    found = {match for path in FILES for match in re.findall(pattern, path.read_text())}
    assert found
    return found


def test_each_part_has_a_command_line_that_parses(parts, commands, monkeypatch):
    for part in parts:
        with monkeypatch.context() as patch:
            for name, value in part.environment.items():
                patch.setenv(name, value)
            verb, *arguments = part.arguments
            commands[f"vlplat {verb}"].make_context(verb, arguments)


def test_each_part_has_time_to_drain(parts, monkeypatch):
    monkeypatch.delenv("VLPLAT_DRAIN_TIMEOUT", raising=False)
    assert min(part.grace_seconds for part in parts) > 2 * settings.drain_timeout()


def test_commands_that_the_files_advise_exist(commands):
    for line in found_in_files(r"(?m)(?:`|^|# |-- |\$\()(vlplat [a-z][^`\n#>)|]*)"):
        [command] = [command for name, command in commands.items() if f"{line} ".startswith(f"{name} ")]
        assert set(re.findall(r"--[\w-]+", line)) <= {flag for one in command.params for flag in one.opts}, (
            line
        )


def test_variables_are_ones_that_vlplat_reads():
    listed = re.findall(r"`([A-Z_]+)`", (ROOT / "docs/reference/server.md").read_text())
    assert found_in_files(r"\b(?:VLPLAT|HF)_[A-Z_]*[A-Z]") <= set(listed)


def test_probes_ask_routes_that_need_no_key():
    for path in found_in_files(r"(?:httpGet: \{path: |127\.0\.0\.1:9997)(/\w+)"):
        assert "role=none" in RELEASED[f"route GET {path}"]


def test_queries_read_metrics_that_exist():
    suffixes = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}
    series = {
        item.removeprefix("metric ") + suffix
        for item, facts in RELEASED.items()
        if item.startswith("metric ")
        for kind in facts & suffixes.keys()
        for suffix in suffixes[kind]
    }
    assert found_in_files(r"\bvlplat_[a-z_]+") <= series


def test_each_alert_has_a_test_and_a_line_in_the_docs():
    [tests] = deploy.documents(DEPLOY / "monitoring/alerts.test.yml")
    names = {rule["alert"] for rule in deploy.alert_rules()}
    assert {
        one["alertname"]
        for test in tests["tests"]
        for one in test.get("alert_rule_test", ())
        if one.get("exp_alerts")
    } == names
    assert set(re.findall(r"`(Vlplat\w+)`", (ROOT / "docs/deploy.md").read_text())) == names


def test_network_policies_open_exactly_the_ports_that_are_listened_on(kubernetes):
    opened = {
        policy["metadata"]["name"]: {
            "-".join(map(str, port.values())) for rule in policy["spec"]["ingress"] for port in rule["ports"]
        }
        for policy in kubernetes
        if policy["kind"] == "NetworkPolicy"
    }
    for part in deploy.kubernetes_parts(kubernetes):
        ports = set(re.findall(r"--(?:actor-port|ports) (\S+)", " ".join(part.arguments)))
        http = set() if part.arguments[0] == "worker" else {str(settings.DEFAULT_PORT)}
        assert opened[f"vlplat-{part.arguments[0]}"] == ports | http


def test_image_is_given_what_the_package_is_built_from_and_nothing_else():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    needed = {
        "pyproject.toml",
        "hatch_build.py",
        project["name"],
        project["readme"],
        *project["license-files"],
    }
    assert "*" in lines
    assert {line[1:] for line in lines if line.startswith("!")} == needed


def test_dashboards_panels_fill_their_grid_without_overlapping():
    cells = [
        (column, row)
        for place in (panel["gridPos"] for panel in deploy.dashboard()["panels"])
        for column in range(place["x"], place["x"] + place["w"])
        for row in range(place["y"], place["y"] + place["h"])
    ]
    assert sorted(cells) == [(column, row) for column in range(24) for row in range(len(cells) // 24)]
