"""`vlplat models` and `pull`. Both are about this machine, and need no server."""

import asyncio

from vlplat.cli.terminal import print_json, print_table, progress_display, say
from vlplat.client.launching import model_ref
from vlplat.models.download import obtain
from vlplat.models.hub import cached_folder
from vlplat.models.registry import load_registry
from vlplat.protocol.models import Progress


def show_catalogue(as_json: bool) -> None:
    registry = load_registry()
    for problem in registry.broken:
        say(problem)
    entries = [
        (family.name, entry, bool(cached_folder(entry.hub_id))) for family, entry in registry.catalogue
    ]
    if as_json:
        print_json(
            [vars(entry) | {"family": family, "downloaded": cached} for family, entry, cached in entries]
        )
    else:
        rows = ((e.ref, e.alias or "", e.hub_id, "yes" if cached else "") for _, e, cached in entries)
        print_table(("REF", "ALIAS", "HUB ID", "DOWNLOADED"), rows)


def pull(ref: str) -> None:
    source = load_registry().resolve(model_ref(ref))
    with progress_display(source.default_name) as show:

        def on_progress(done: int, total: int) -> None:
            show(Progress(stage="downloading", downloaded_bytes=done, total_bytes=total))

        checkpoint = asyncio.run(obtain(source.location, on_progress))
    print(checkpoint.folder)
