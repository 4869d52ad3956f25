"""`vlplat plan`."""

import asyncio
from typing import Any

from rich.console import Console
from rich.text import Text

from vlplat.cli import local_server
from vlplat.cli.terminal import naming_flags, print_json, printable
from vlplat.client.launching import launch_body
from vlplat.cluster.worker.planning import Planner
from vlplat.cluster.worker.reservations import Reservations
from vlplat.models.registry import load_registry
from vlplat.placement.device_map import describe_modules
from vlplat.placement.replicas import plan_for_all
from vlplat.protocol.api.validation import validate
from vlplat.protocol.models import LaunchOptions
from vlplat.protocol.placement import VISION, DeviceUse, Plan, devices_in, parse_assumed
from vlplat.protocol.sizes import format_size

_BAR_WIDTH = 60
_PARTS = {  # a character and a colour for each, so that the bar reads without colour too
    "weights": ("#", "blue"),
    "KV cache": ("=", "green"),
    "vision peak": ("*", "magenta"),
    "working": ("+", "yellow"),
    "headroom": (".", "bright_black"),
}


def plan(ref: str, options: dict[str, Any], assume: str | None, as_json: bool) -> bool:
    """Returns whether it fits."""
    with local_server.connect() as client, naming_flags():
        # A server knows what its models have reserved.
        if assume is None and not local_server.is_stopped(client):
            made = client.plan(ref, **options)
        else:
            body = launch_body(ref, None, options)
            source = load_registry().resolve(body["model_name"]).location
            checked = validate({name: body[name] for name in options if name != "replicas"}, LaunchOptions)
            assumed = [] if assume is None else parse_assumed(assume)
            # As the server that a launch would start.
            planner, replicas = Planner(Reservations(), allow_remote_code=False), options.get("replicas") or 1
            made = plan_for_all([asyncio.run(planner.plan(source, checked, assumed, replicas))], replicas)
    if as_json:
        print_json(made.model_dump())
    else:
        Console(soft_wrap=True).print(_draw(made))
    return made.fits


def _draw(made: Plan) -> Text:
    text = Text(f"{made.family} on {made.backend}, with {format_size(made.weights_bytes)} of weights\n")
    processes = f"the process{'es and their' if made.ranks else ' and its'} images\n"
    for use in made.devices:
        held = [module for module, device in made.device_map.items() if use.name in devices_in(device)]
        modules = describe_modules([module for module in held if module != VISION or not made.ranks])
        text.append(f"\n{use.name}", "bold")
        text.append(f" ({format_size(max(0, use.free_bytes))} free): ")
        text.append(
            f"{_ranks_on(use.name, made.ranks)}{modules}, {_precision(use)}\n" if modules else processes
        )
        text += _bar(use)
    summary = (
        f"It fits, with a context of {made.context_length:,} and a KV cache of {made.kv_cache_tokens:,} "
        f"tokens.\nRequests at once: {made.concurrent_requests:,}, each of {made.request_tokens:,} tokens "
        f"with an image of {made.image_tokens:,}."
    )
    if made.fitting_replicas > 1:
        summary += f"\nAll {made.fitting_replicas:,} replicas fit. These figures are the first one's."
    notes = [f"Note: {notice}" for notice in made.notices]
    return text.append(printable("\n".join(["", made.refusal or summary, *notes])))


def _precision(use: DeviceUse) -> str:
    cache = use.kv_cache_dtype
    return f"in {use.dtype}" + (f" with a {cache} KV cache" if cache not in (None, use.dtype) else "")


def _ranks_on(device: str, ranks: list[str]) -> str:
    if not ranks:
        return ""
    which = (
        f"rank {ranks.index(device)} of {len(ranks)}," if len(set(ranks)) > 1 else f"{len(ranks)} ranks, each"
    )
    return f"{which} with the vision encoder and a share of "


def _bar(use: DeviceUse) -> Text:
    sizes = (
        use.weights_bytes,
        use.kv_cache_bytes,
        use.vision_peak_bytes,
        use.working_bytes,
        use.headroom_bytes,
    )
    parts = {name: size for name, size in zip(_PARTS, sizes, strict=True) if size > 0}
    widths = {name: max(1, round(_BAR_WIDTH * size / sum(parts.values()))) for name, size in parts.items()}
    widths[max(widths, key=widths.__getitem__)] += _BAR_WIDTH - sum(widths.values())
    runs = ((_PARTS[name][0] * width, _PARTS[name][1]) for name, width in widths.items())
    bar = Text.assemble("  [", *runs, "]")
    if use.headroom_bytes < 0:
        bar.append(f" {format_size(-use.headroom_bytes)} over", "bold red")
    bar.append("\n")
    for name, size in parts.items():
        bar += Text.assemble("  ", _PARTS[name], f" {name} {format_size(size)}")
    return bar.append("\n")
