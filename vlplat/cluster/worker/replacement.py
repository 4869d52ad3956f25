"""Whether a replica of an update has room, beside the model's old replicas here or in their place."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from vlplat.placement.replicas import shortcoming
from vlplat.protocol.models import Replacing
from vlplat.protocol.placement import Plan

PlanWithout = Callable[[Sequence[str]], Awaitable[Plan]]  # as if those replicas had stopped

_ADVICE = (
    "Give --stop-first to stop each old replica before its replacement loads. With one replica, requests "
    "wait meanwhile."
)


@dataclass(frozen=True)
class Room:
    refusal: str | None = None
    replaces: list[str] = field(default_factory=list)  # the replicas that must stop first
    notices: list[str] = field(default_factory=list)


async def find_room(plan_without: PlanWithout, old: list[str], replacing: Replacing | None) -> Room:
    """A plan shrinks to the memory that is free, so one that fits may still be a poor one."""
    beside = await plan_without([])
    for count in range(1, len(old) + 1 if replacing else 0):
        if (alone := await plan_without(old[:count])).fits:
            break
    else:
        return Room(beside.refusal)
    if replacing == "in_place":
        return Room(replaces=old[:count])
    if not beside.fits:
        return Room(f"The old replica and the new do not both fit. {_ADVICE}\n{beside.refusal}")
    if lack := shortcoming(beside, alone):
        return Room(f"Beside the old replica, the new would have {lack}. {_ADVICE}")
    if beside.kv_cache_tokens < 0.9 * alone.kv_cache_tokens:
        notice = (
            f"It was loaded beside the old replica, so its KV cache holds {beside.kv_cache_tokens:,} tokens. "
            f"An update with --stop-first would give it {alone.kv_cache_tokens:,}."
        )
        return Room(notices=[notice])
    return Room()
