"""The environment variables, and where they put things."""

import os
from pathlib import Path
from urllib.parse import quote

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 9997


def home() -> Path:
    return Path(os.environ.get("VLPLAT_HOME") or "~/.vlplat").expanduser().resolve()


def endpoint() -> str:
    return os.environ.get("VLPLAT_ENDPOINT") or f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"


def api_key() -> str | None:
    return os.environ.get("VLPLAT_API_KEY", "").strip() or None


def server_log() -> Path:
    return home() / "logs" / "server.log"


def model_log(name: str) -> Path:
    return home() / "logs" / "models" / f"{quote(name, safe='')}.log"
