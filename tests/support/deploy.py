"""What the files in deploy/ would start, and a way to start that on loopback with no container."""

import json
import os
import random
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import httpx
import yaml

from tests.support.server import VLPLAT, eventually
from vlplat import Client

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
SECRETS = {"token": "a-token-of-enough-characters", "admin-key": "an-admin-key"}


@dataclass(frozen=True)
class Part:
    host: str
    arguments: list
    environment: dict
    grace_seconds: float


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor("!override", _Loader.construct_sequence)  # Compose's


def documents(*paths):
    return [document for path in paths for document in yaml.load_all(path.read_text(), _Loader)]


def image_instruction(name):
    """Those of the Dockerfile's last stage."""
    stage = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "").rpartition("\nFROM ")[2]
    return re.findall(rf"(?m)^{name} (.*)", stage)


def image_environment():
    pairs = (word.split("=", 1) for line in image_instruction("ENV") for word in shlex.split(line))
    return {name: value for name, value in pairs if name != "PATH"}


def image_part(**environment):
    assert image_instruction("ENTRYPOINT") == ['["vlplat"]']
    return Part("container", json.loads(*image_instruction("CMD")), image_environment() | environment, 75)


def compose_parts(services):
    def seconds(text):
        return sum(int(count) * {"m": 60, "s": 1}[unit] for count, unit in re.findall(r"(\d+)([ms])", text))

    return [
        Part(
            name, own["command"], image_environment() | own["environment"], seconds(own["stop_grace_period"])
        )
        for name, own in services.items()
    ]


def kubernetes_parts(objects):
    """A part for each pod. `$(POD_IP)` becomes its host's name."""
    parts = []
    for workload in (one for one in objects if one["kind"] in ("StatefulSet", "Deployment")):
        pod, name, count = (
            workload["spec"]["template"]["spec"],
            workload["metadata"]["name"],
            workload["spec"]["replicas"],
        )
        [container] = pod["containers"]
        for host in [name] if count == 1 else [f"{name}-{index}" for index in range(count)]:
            own = {entry["name"]: _value_from(entry["valueFrom"], host) for entry in container["env"]}
            arguments = [
                own.get(word[2:-1], word) if word[:2] == "$(" else word for word in container["args"]
            ]
            parts.append(
                Part(host, arguments, image_environment() | own, pod["terminationGracePeriodSeconds"])
            )
    return parts


def _value_from(source, host):
    if secret := source.get("secretKeyRef"):
        return "" if secret.get("optional") else SECRETS[secret["key"]]
    assert source == {"fieldRef": {"fieldPath": "status.podIP"}}
    return host


def systemd_part(unit, host):
    """With vlplat.env filled in: its examples as they stand, and the secrets."""
    examples = re.findall(r'(?m)^#(\w+)="?(.*?)"?$', (DEPLOY / "systemd/vlplat.env").read_text())
    keys = dict(re.findall(r"(?m)^(\w+)=(.*)", (DEPLOY / f"systemd/{unit}.service").read_text()))
    environment = dict(word.split("=") for word in keys["Environment"].split()) | dict(examples)
    environment |= {"VLPLAT_TOKEN": SECRETS["token"], "VLPLAT_API_KEY": SECRETS["admin-key"]}
    arguments = []
    for word in keys["ExecStart"].split()[1:]:  # ${ONE} stays one word, and $MANY is split
        if word.startswith("${"):
            arguments.append(environment[word[2:-1]])
        else:
            arguments += environment[word[1:]].split() if word.startswith("$") else [word]
    return Part(host, arguments, environment, int(keys["TimeoutStopSec"]))


def alert_rules():
    [file] = documents(DEPLOY / "monitoring/alerts.yml")
    return [rule for group in file["groups"] for rule in group["rules"]]


def dashboard():
    return json.loads((DEPLOY / "monitoring/grafana.json").read_text())


def panel_queries():
    return [
        (panel["title"], own["expr"]) for panel in dashboard()["panels"] for own in panel.get("targets", ())
    ]


class Hosts:
    """Each part has a loopback address in place of its name and of 0.0.0.0, and a folder in place of /.

    The rest, its ports too, is as the files have it. Linux answers on all of 127/8.
    """

    def __init__(self, root, parts, **environment):
        self.root, self.parts, self.processes = root, {part.host: part for part in parts}, {}
        network = "127.{}.{}".format(*random.SystemRandom().sample(range(1, 255), 2))
        self.addresses = {host: f"{network}.{number}" for number, host in enumerate(self.parts, 1)}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("VLPLAT_", "HF_"))}
        self._environment = inherited | {"HF_HUB_OFFLINE": "1"} | environment
        self.certificate = root / "tls.crt"
        names = ",".join(f"IP:{address}" for address in self.addresses.values())
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=vlplat"
        files = ["-addext", f"subjectAltName={names}", "-keyout", root / "tls.key", "-out", self.certificate]
        subprocess.run([*request.split(), *files], check=True, capture_output=True)

    def __enter__(self):
        for host in self.parts:
            self.start(host)
        return self

    def __exit__(self, *_):
        for host, process in self.processes.items():
            process.kill()
            process.wait()
            print(f"{host}:\n{(self.root / f'{host}.log').read_text()}")  # shown if the test fails

    def start(self, host):
        part = self.parts[host]
        own = {name: self._local(host, value) for name, value in part.environment.items()}
        with (self.root / f"{host}.log").open("ab") as log:
            verb, *arguments = part.arguments
            command = [VLPLAT, verb, *(self._local(host, word) for word in arguments)]
            self.processes[host] = subprocess.Popen(command, env=self._environment | own, stderr=log)

    def stop(self, host):
        """As its manager would. Gives the exit code."""
        self.processes[host].terminate()
        return self.processes[host].wait(self.parts[host].grace_seconds)

    def url(self, host):
        has_tls = any(word.startswith("--tls-cert") for word in self.parts[host].arguments)
        return f"http{'s' * has_tls}://{self.addresses[host]}:9997"

    def client(self, host):
        """An admin's, once that part answers."""

        def answers():
            assert self.processes[host].poll() is None
            try:
                return httpx.get(f"{self.url(host)}/health", verify=False, trust_env=False).is_success
            except httpx.TransportError:
                return False

        eventually(answers, 120)
        return Client(self.url(host), api_key=SECRETS["admin-key"], ca_cert=self.certificate)

    def _local(self, host, word):
        if word == "0.0.0.0" or word in self.addresses:
            return self.addresses.get(word, self.addresses[host])
        if url := re.fullmatch(r"(https?://)([\w.-]+)(:\d+)", word):
            return url[1] + self.addresses[url[2]] + url[3]
        if file := re.fullmatch(r"(--[\w-]+=)?/.*/(?:tls|ca)(\.crt|\.key)", word):
            return f"{file[1] or ''}{self.root}/tls{file[2]}"
        return f"{self.root}/{host}{word}" if word.startswith("/") else word
