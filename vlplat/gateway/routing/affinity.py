"""Which replica takes a request: the one that holds its images or its start, unless clearly busier."""

import hashlib
from collections.abc import Mapping, Sequence

from cachetools import LRUCache

from vlplat.protocol.chat import ChatRequest

_REMEMBERED_KEYS = 20_000
_LONG_SYSTEM_TEXT = 1000  # characters. A shorter one is shared by too many to say anything.
_KEYS_OF_A_KIND = 4


def cache_keys(request: ChatRequest) -> list[bytes]:
    """What a replica may hold of the request, the most valuable first."""
    digest, prefixes = hashlib.blake2b(digest_size=12), []
    for message in request.messages:
        text = [part[:20_000] if isinstance(part, str) else part.digest for part in message.parts]
        digest.update(repr((message.role, text)).encode(errors="replace"))
        if message.role != "system" or sum(map(len, text)) > _LONG_SYSTEM_TEXT:
            prefixes.append(digest.digest())
    if request.raw and len(first := request.raw.prompts[0]) > _LONG_SYSTEM_TEXT:
        prefixes.append(hashlib.blake2b(repr(first[:_LONG_SYSTEM_TEXT]).encode(), digest_size=12).digest())
    images = [bytes.fromhex(image.digest[:24]) for image in request.media]
    return [*reversed(prefixes[-_KEYS_OF_A_KIND:]), *images[1:_KEYS_OF_A_KIND], *(images or prefixes)[:1]]


class Affinity:
    def __init__(self) -> None:
        self._holders: LRUCache[bytes, str] = LRUCache(_REMEMBERED_KEYS)

    def choose(self, keys: Sequence[bytes], loads: Mapping[str, int]) -> str:
        """`loads` has each candidate's number of requests."""
        least = min(loads.values())
        holders = (holder for key in keys if (holder := self._holders.get(key)) in loads)
        chosen = next(
            (holder for holder in holders if holder and loads[holder] <= least + max(2, least // 4)), None
        )
        if chosen is None:
            # By the content, so that gateways which have never seen it agree where the loads allow.
            idlest = sorted(replica_id for replica_id, load in loads.items() if load == least)
            chosen = idlest[int.from_bytes(keys[-1] if keys else b"") % len(idlest)]
        for key in keys:
            self._holders[key] = chosen
        return chosen
