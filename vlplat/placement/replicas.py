"""How many replicas fit, when each takes its memory from what those before it have left."""

from collections.abc import Sequence
from dataclasses import replace

from vlplat.placement.layout import PlanInputs
from vlplat.placement.search import best_layout
from vlplat.protocol.placement import HOST, Plan, Remedy


def count_replicas(problem: PlanInputs, most: int) -> int:
    """On one machine."""
    for count in range(most):
        layout = best_layout(problem)
        if not layout.fits or (problem.model.host_refusal and HOST in layout.used):
            return count
        pools = layout.pools(layout.pool_tokens)
        taken = {name: own.fixed + own.cache_bytes(pools) for name, own in layout.shares.items()}
        taken[HOST] += taken.get("mps", 0)  # they share their memory
        left = {
            name: device.model_copy(update={"free_bytes": device.free_bytes - taken.get(name, 0)})
            for name, device in problem.devices.items()
        }
        problem = replace(problem, devices=left)
    return most


def plan_for_all(plans: Sequence[Plan], replicas: int) -> Plan:
    """From each worker's own plan: the first that fits, or else the first, with the verdict on all."""
    count = min(replicas, sum(plan.fitting_replicas for plan in plans))
    plan = next((plan for plan in plans if plan.fits), plans[0]).model_copy(deep=True)
    plan.fitting_replicas = count
    if 0 < count < replicas:
        remedy = Remedy(text=f"Give --replicas {count}", options={"replicas": count})
        plan.fits, plan.remedies = False, [remedy]
        plan.refusal = (
            f"There is memory for {count:,} of the {replicas:,} replicas.\nEach of these would fit:\n"
            f"  {remedy.text}"
        )
    return plan


def shortcoming(plan: Plan, other: Plan) -> str | None:
    """What a replica with `plan` could not do as one with `other` does, to follow "it would have"."""
    if plan.context_length < other.context_length:
        return f"a context of {plan.context_length:,} tokens, and not {other.context_length:,}"
    if plan.default_image_tokens < other.default_image_tokens:
        return f"{plan.default_image_tokens:,} tokens for an image, and not {other.default_image_tokens:,}"
    own, others = (list(each.device_map.values()).count(HOST) for each in (plan, other))
    return f"{own} modules on the CPU, and not {others}" if own > others else None
