"""The environment variables, and where they put things."""

import ipaddress
import os
from pathlib import Path
from urllib.parse import SplitResult, quote, urlsplit

from vlplat.protocol.errors import VlplatError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 9997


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


def environments() -> Path:
    return home() / "environments"


def server_log() -> Path:
    return home() / "logs" / "server.log"


def model_log(name: str) -> Path:
    return home() / "logs" / "models" / f"{quote(name, safe='')}.log"
