"""Making, changing and revoking API keys."""

import re
import secrets
import time
from collections.abc import Mapping
from typing import Any

from vlplat.cluster.supervisor.store import Store
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import KEY_PREFIX, KeyInfo, KeyRole, NewKey, hash_key


class Keyring:
    """Only `create`, `update` and `revoke` touch the store. Another thread may read meanwhile."""

    def __init__(self, store: Store) -> None:
        self._store, self._keys = store, store.keys()
        self.has_lost_keys = store.requires_keys() and not self._keys

    def by_hash(self) -> dict[str, KeyInfo]:
        return self._keys

    def describe(self) -> list[KeyInfo]:
        return sorted(self._keys.values(), key=lambda info: (info.created, info.name))

    def create(self, name: str, role: KeyRole, limits: Mapping[str, Any] | None = None) -> NewKey:
        """The limits are a `KeyLimits`' changes."""
        self._check_is_kept()
        if not re.fullmatch(r"\w[\w .@-]{0,63}(?<! )", name):
            raise VlplatError(
                "A key's name is up to 64 letters, digits, spaces and any of ._@-", param="name"
            )
        if any(info.name == name for info in self.describe()):
            raise VlplatError(
                f"A key is already named {name}. Revoke it, or take another name.", 409, "name_taken"
            )
        key = KEY_PREFIX + secrets.token_urlsafe(32)
        info = KeyInfo(name=name, role=role, created=int(time.time()), ends_with=key[-4:], **limits or {})
        _check_limits(info)
        self._store.save_key(digest := hash_key(key.encode()), info)
        self._keys, self.has_lost_keys = self._keys | {digest: info}, False
        return NewKey(**info.model_dump(), key=key)

    def update(self, name: str, changes: Mapping[str, Any]) -> KeyInfo:
        self._check_is_kept()
        digest = self._hash_of(name)
        _check_limits(info := self._keys[digest].model_copy(update=changes))
        self._store.save_key(digest, info)
        self._keys = self._keys | {digest: info}
        return info

    def revoke(self, name: str, allow_keyless: bool) -> None:
        self._check_is_kept()
        self._hash_of(name)
        if len(self._keys) == 1 and not allow_keyless:
            raise VlplatError(
                f"{name} is the last key, and without one a server on loopback lets any program on its "
                "machine in. Make another first, or give --allow-keyless.",
                409,
                "last_key",
            )
        self._store.delete_key(name, is_last=len(self._keys) == 1)
        self._keys = {digest: info for digest, info in self._keys.items() if info.name != name}

    def _hash_of(self, name: str) -> str:
        for digest, info in self._keys.items():
            if info.name == name:
                return digest
        raise VlplatError(
            f"No key is named {name[:80]!r}. `vlplat keys list` shows them.", 404, "key_not_found"
        )

    def _check_is_kept(self) -> None:
        if self._store.is_temporary:
            raise VlplatError(
                "A server that was started with a model stores no keys. Start it again with --api-key.",
                409,
                "keys_not_stored",
            )


def _check_limits(info: KeyInfo) -> None:
    if info.role == "admin" and info.models:
        raise VlplatError(
            "An admin key manages every model, so it cannot be kept to some. Make a chat key for those.",
            param="models",
        )
