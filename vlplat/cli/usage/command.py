"""The command's options, and its table."""

from collections import Counter, defaultdict
from typing import Annotated

import typer

from vlplat.cli import local_server
from vlplat.cli.flags import AsJson
from vlplat.cli.terminal import print_json, print_table, say
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError

_GROUPS = ("day", "month", "key", "model")
_COUNTS = {
    "requests": "REQUESTS",
    "prompt_tokens": "PROMPT",
    "completion_tokens": "COMPLETION",
    "cached_tokens": "CACHED",
    "images": "IMAGES",
}


def usage(
    since: Annotated[
        str | None, typer.Option(metavar="DAY", help="The first day, in UTC: YYYY-MM-DD.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="DAY", help="The last day.")] = None,
    key: Annotated[str | None, typer.Option(metavar="NAME", help="Only this key's.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model's.")] = None,
    by: Annotated[
        str, typer.Option(metavar="COLUMNS", help="What to add up by: any of day, month, key and model.")
    ] = "day,key,model",
    as_json: AsJson = False,
) -> None:
    """Show the requests, tokens and images that each key has used."""
    groups = list(dict.fromkeys(name.strip() for name in by.split(",")))
    if not set(groups) <= set(_GROUPS):
        raise VlplatError("--by takes any of day, month, key and model, with commas between them.")
    # With a key, it shows what that key may see.
    with local_server.connect() if settings.api_key() else local_server.connect_as_owner() as client:
        found = client.usage(since=since, until=until, key=key, model=model)
    sums, total = defaultdict[tuple[str, ...], Counter[str]](Counter), Counter[str]()
    for row in found:
        fields = row.model_dump() | {"month": row.day[:7]}
        for own in (sums[tuple(fields[name] for name in groups)], total):
            own.update({name: fields[name] for name in _COUNTS})
    rows = sorted(sums.items())
    if as_json:
        print_json([dict(zip(groups, names, strict=True)) | dict(counts) for names, counts in rows])
    elif rows:
        rows.append((("TOTAL", *[""] * (len(groups) - 1)), total))
        lines = ([*names, *(str(counts[name]) for name in _COUNTS)] for names, counts in rows)
        print_table([*map(str.upper, groups), *_COUNTS.values()], lines)
    else:
        say("No usage matches that." if since or until or key or model else "Nothing has been used yet.")
