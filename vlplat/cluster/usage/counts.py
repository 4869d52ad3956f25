"""What is counted, and how it travels from a gateway to the supervisor."""

from dataclasses import dataclass
from operator import add
from typing import NamedTuple


class UsageGroup(NamedTuple):
    day: str
    key_id: str
    key: str
    model: str


class UsageCounts(NamedTuple):
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    images: int


Sums = dict[UsageGroup, UsageCounts]
Batches = dict[int, Sums]  # by their numbers, which rise within a journal


def add_counts(sums: Sums, group: UsageGroup, counts: UsageCounts) -> None:
    sums[group] = UsageCounts(*map(add, sums[group], counts)) if group in sums else counts


@dataclass(frozen=True)
class UsageReport:
    """It may be sent again: the supervisor keeps the number of each journal's last batch."""

    journal_id: str
    batches: Batches
    is_last: bool = False  # its gateway has ended
    must_be_known: bool = False  # or it is another cluster's, whose gateway had the same home


@dataclass(frozen=True)
class UsageFilter:
    """Both days are included."""

    since: str | None = None
    until: str | None = None
    key_id: str | None = None
    key: str | None = None
    model: str | None = None
