"""API keys. Only their hashes are stored, or pass between processes."""

import hashlib
import hmac
import re
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from vlplat.protocol import settings

KeyRole = Literal["chat", "admin"]

KEY_PREFIX = "vlplat-key-"
STORED_KEY = KEY_PREFIX + r"[\w-]{43}"
OWNER_HEADER = "x-vlplat-owner"
KEYS_LOST = (
    "This server needs an API key, and its state.db has lost them all. On its machine, restore that file, "
    "or make a key with `vlplat keys create NAME --role admin`."
)


class KeyInfo(BaseModel):
    name: str
    role: KeyRole
    created: int
    ends_with: str
    rpm: int | None = None
    tpm: int | None = None
    concurrency: int | None = None
    models: list[str] | None = None
    expires_at: int | None = None


class NewKey(KeyInfo):
    key: str


@dataclass(frozen=True)
class Caller:
    """Who sent a request."""

    id: str  # a key that is made again under an old name has another
    name: str
    role: KeyRole
    key: KeyInfo | None = None  # if it is a stored one


ENVIRONMENT, KEYLESS = "(environment)", "(none)"  # no stored key can have these names, or ids


def key_id(digest: str) -> str:
    return digest[:16]


def hash_key(key: bytes) -> str:
    """A key is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(key).hexdigest()


def own_key() -> str | None:
    """A server's admin key. A stored key, which a shell holds for its commands, must stay revocable."""
    key = settings.api_key()
    return key if key and not re.fullmatch(STORED_KEY, key) else None


def owner_proof(cluster_token: str) -> str:
    """Whoever can read a server's home may manage its keys, so losing them all locks nobody out."""
    return hmac.new(cluster_token.encode(), b"vlplat keys", hashlib.sha256).hexdigest()
