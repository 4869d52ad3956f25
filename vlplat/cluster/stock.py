"""What the workers have in stock: downloaded checkpoints, and backends."""

from collections.abc import Collection
from dataclasses import dataclass
from importlib.metadata import entry_points

from vlplat.models.hub.obtain import find_local
from vlplat.models.hub.repository import HubRef
from vlplat.models.registry import load_registry
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.overview import Catalogue, CatalogueModel


@dataclass(frozen=True)
class Stock:
    downloaded: frozenset[str]  # hub ids
    backends: frozenset[str]
    problems: tuple[str, ...]


def take_stock() -> Stock:
    """Of this machine. It reads the disk."""
    downloaded, problems = set(), list(load_registry().broken)
    for _, entry in load_registry().catalogue:
        try:
            if find_local(HubRef(entry.hub_id)):
                downloaded.add(entry.hub_id)
        except VlplatError as error:  # one damaged download must not hide the rest
            problems.append(f"{entry.ref}: {error}")
    backends = frozenset(entry_points(group="vlplat.backends").names)
    return Stock(frozenset(downloaded), backends, tuple(problems))


def describe_catalogue(stocks: Collection[Stock]) -> Catalogue:
    registry = load_registry()
    models = [
        CatalogueModel(
            **vars(entry),
            family=family.name,
            downloaded=any(entry.hub_id in stock.downloaded for stock in stocks),
        )
        for family, entry in registry.catalogue
    ]
    problems = [*registry.broken, *(problem for stock in stocks for problem in stock.problems)]
    return Catalogue(
        models=models,
        backends=sorted({name for stock in stocks for name in stock.backends}),
        problems=list(dict.fromkeys(problems)),
    )
