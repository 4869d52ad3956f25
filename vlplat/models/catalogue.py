"""Short names for well-known checkpoints."""

import tomllib
from dataclasses import dataclass
from importlib.resources import files


@dataclass(frozen=True)
class CatalogueEntry:
    ref: str
    hub_id: str
    alias: str | None = None


def read_catalogue(package: str) -> tuple[CatalogueEntry, ...]:
    table = tomllib.loads(files(package).joinpath("catalogue.toml").read_text(encoding="utf-8"))
    aliases = {ref: alias for alias, ref in table["aliases"].items()}
    return tuple(CatalogueEntry(ref, hub_id, aliases.get(ref)) for ref, hub_id in table["models"].items())
