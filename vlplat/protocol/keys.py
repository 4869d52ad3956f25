"""API keys. Only their hashes are stored, or pass between processes."""

import hashlib
import hmac
import math
import re
import time
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from vlplat.protocol import settings

KeyRole = Literal["chat", "admin"]

KEY_PREFIX = "vlplat-key-"
STORED_KEY = KEY_PREFIX + r"[\w-]{43}"
OWNER_HEADER = "x-vlplat-owner"
RATE_LIMITED = "rate_limit_exceeded"  # the code of a refusal for rpm, tpm or concurrency
KEYS_LOST = (
    "This server needs an API key, and its state.db has lost them all. On its machine, restore that file, "
    "or make a key with `vlplat keys create NAME --role admin`."
)

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def _seconds_in(duration: str) -> int:
    match = re.fullmatch(r"([0-9]{1,10})([smhdw])", duration)
    if not match or not 0 < (seconds := int(match[1]) * _SECONDS_IN[match[2]]) <= 36_500 * 86_400:
        raise ValueError("give a duration of up to 100 years, like 90m, 12h, 30d or 2w")
    return seconds


def _check_duration(duration: str) -> str:
    _seconds_in(duration)
    return duration


def _check_model(name: str) -> str:
    if not name.isprintable() or name != name.strip() or "," in name:
        raise ValueError("give each model by itself, with no comma or space around it")
    return name


_Count = Annotated[int, Field(ge=1, le=10**12, strict=True)]
_ModelName = Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(_check_model)]


class KeyLimits(BaseModel):
    """Null is no limit. In a change, a field that is left out stays as it is."""

    model_config = ConfigDict(extra="forbid")

    rpm: _Count | None = Field(None, description="Requests a minute.")
    tpm: _Count | None = Field(None, description="Tokens a minute, of prompts and answers together.")
    concurrency: _Count | None = Field(None, description="Requests that are open at once.")
    models: Annotated[list[_ModelName], Field(min_length=1, max_length=256)] | None = Field(
        None, description="The only models that it may use, by name or alias."
    )
    expires: Annotated[str, AfterValidator(_check_duration)] | None = Field(
        None, description="How long it works from now, like 90m, 12h, 30d or 2w."
    )

    def changes(self) -> dict[str, Any]:
        """Those that were given, as the fields of a `KeyInfo`."""
        given = self.model_dump(exclude_unset=True, include=set(KeyLimits.model_fields))
        if "expires" in given:
            duration = given.pop("expires")
            given["expires_at"] = duration and math.ceil(time.time()) + _seconds_in(duration)
        return given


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

    @property
    def models(self) -> list[str] | None:
        return self.key.models if self.key else None


ENVIRONMENT, KEYLESS = "(environment)", "(none)"  # no stored key can have these names, or ids


def has_expired(key: KeyInfo) -> bool:
    return key.expires_at is not None and key.expires_at <= time.time()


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
