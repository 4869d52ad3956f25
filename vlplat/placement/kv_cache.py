"""How long the context is, and how much memory the KV cache gets."""

from dataclasses import dataclass

from vlplat.protocol.errors import launch_error
from vlplat.protocol.models import LaunchOptions, format_size

DEFAULT_CONTEXT = 32_768
SHORTEST_CONTEXT = 4_096  # unless the user asks for less
POOL_CONTEXTS = 16


@dataclass(frozen=True)
class KVPlan:
    context: int
    blocks: int
    notices: tuple[str, ...] = ()


def choose_context(model_context: int, asked: int | None, factor: float = 1) -> int:
    if asked is None:
        return min(model_context, DEFAULT_CONTEXT)
    if asked > (longest := int(model_context * factor)):
        raise launch_error(
            f"--context {asked:,} is longer than the model's {longest:,} positions. Ask for no more."
        )
    return asked


def plan_kv_cache(
    options: LaunchOptions, model_context: int, token_bytes: int, block_size: int, free_bytes: int, host: bool
) -> KVPlan:
    """The pool always holds one full context, so that any accepted request can finish."""
    context = choose_context(model_context, options.context)
    block_bytes = token_bytes * block_size
    if options.kv_cache is None:
        room = int(free_bytes * (0.5 if host else 0.9))
        blocks = min(room // block_bytes, POOL_CONTEXTS * -(-context // block_size))
    elif options.kv_cache > free_bytes:
        raise launch_error(
            f"--kv-cache asks for {format_size(options.kv_cache)}, and {format_size(free_bytes)} is free "
            "beside the weights. Ask for less."
        )
    else:
        blocks = options.kv_cache // block_bytes

    capacity = blocks * block_size
    if capacity >= context:
        return KVPlan(context, blocks)
    shortfall = (
        f"A context of {context:,} tokens needs {format_size(context * token_bytes)} of KV cache, and there "
        f"is {format_size(blocks * block_bytes)} ({capacity:,} tokens)."
    )
    if options.context is not None or capacity < SHORTEST_CONTEXT:
        raise launch_error(f"{shortfall} Give a shorter --context or a larger --kv-cache, or free memory.")
    return KVPlan(capacity, blocks, (f"{shortfall} The context is shortened to that.",))
