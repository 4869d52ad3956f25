"""The environment variables, and where they put things."""

import ipaddress
import os
from pathlib import Path
from urllib.parse import SplitResult, quote, urlsplit

from vlplat.protocol.errors import VlplatError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 9997
KEYS_MARKER = "keys-required"  # a file beside a state.db that has keys
MADE_FROM = ".made-from"  # in a folder of rounded weights or a preview: its checkpoints' folders, as JSON


def home() -> Path:
    return Path(os.environ.get("VLPLAT_HOME") or "~/.vlplat").expanduser().resolve()


def endpoint() -> str:
    return os.environ.get("VLPLAT_ENDPOINT") or f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"


def parse_endpoint(text: str) -> SplitResult:
    """Forgives a missing scheme, and the `/v1` of an OpenAI base URL."""
    address = text.strip().rstrip("/").removesuffix("/v1")
    try:
        url = urlsplit(address if "://" in address else f"http://{address}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    except ValueError:
        pass  # reported below
    raise VlplatError(f"{text!r} is not an endpoint. Write it like http://{DEFAULT_HOST}:{DEFAULT_PORT}.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def api_key() -> str | None:
    return os.environ.get("VLPLAT_API_KEY", "").strip() or None


def ca_cert() -> str | None:
    return os.environ.get("VLPLAT_CA_CERT", "").strip() or None


def seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        if 0 < (value := float(text or default)) < 10**9:
            return value
    except ValueError:
        pass  # reported below
    raise VlplatError(f"{variable} is {text!r}. Set it to a number of seconds above 0.")


def stall_timeout() -> float:
    return seconds("VLPLAT_STALL_TIMEOUT", 15)


def drain_timeout() -> float:
    return seconds("VLPLAT_DRAIN_TIMEOUT", 30)


def update_drain_timeout() -> float:
    return seconds("VLPLAT_UPDATE_DRAIN_TIMEOUT", 1800)


def worker_timeout() -> float:
    return seconds("VLPLAT_WORKER_TIMEOUT", 15)


def download_timeout() -> float:
    return seconds("VLPLAT_DOWNLOAD_TIMEOUT", seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30))


def state_database() -> Path:
    return home() / "state.db"


def keys_marker() -> Path:
    return home() / KEYS_MARKER


def certificate_record(port: int) -> Path:
    return home() / "https" / f"{port}.pem"


def environments() -> Path:
    return home() / "environments"


def rounded_weights() -> Path:
    return home() / "int4"


def previews() -> Path:
    return home() / "previews"


def server_log() -> Path:
    return home() / "logs" / "server.log"


def model_log(name: str) -> Path:
    return home() / "logs" / "models" / f"{quote(name, safe='')}.log"
