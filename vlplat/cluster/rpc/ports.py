"""The ports that a worker and its replicas may listen on, so that a firewall rule can name them."""

import random
import re
from dataclasses import dataclass
from typing import Self

from vlplat.protocol.errors import VlplatError

_HIGHEST = 65535


@dataclass(frozen=True)
class PortRange:
    first: int
    last: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*([0-9]{1,5})\s*-\s*([0-9]{1,5})\s*", text)
        if not match or not 0 < int(match[1]) < int(match[2]) <= _HIGHEST:
            raise VlplatError(
                f"{text[:40]!r} is no range of two or more ports between 1 and {_HIGHEST}. Give --ports or "
                "VLPLAT_WORKER_PORTS one for the worker and one for each replica, like 9100-9131."
            )
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.first}-{self.last}"

    def shuffled(self) -> list[int]:
        """So that processes which start together seldom try the same, and a freed one is seldom next."""
        return random.sample(range(self.first, self.last + 1), self.last - self.first + 1)
