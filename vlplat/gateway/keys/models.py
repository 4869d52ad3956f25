"""The models that a key may use. To a key that names some, the others do not exist."""

from collections.abc import Iterable

from vlplat.gateway.routing.route_table import RouteTable, one_of, the_only
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import Caller


async def usable_models(table: RouteTable, caller: Caller) -> set[str] | None:
    """Their own names, or None for all. A key's entry is read as a request's `model` is."""
    if not caller.models:
        return None
    if not all(map(table.names_for, caller.models)):
        await table.catch_up()  # one may have been launched a moment ago
    return _running(table, caller.models)


async def usable_name(table: RouteTable, caller: Caller, asked: str) -> str:
    """What to ask the table for. Its own errors could name other models."""
    if not caller.models:
        return asked

    def found() -> list[str]:
        return sorted(_running(table, caller.models or ()).intersection(table.names_for(asked)))

    if not found():
        await table.catch_up()
    if not (names := found()):
        raise VlplatError(
            f"No model that this key may use is running as {asked[:200]!r}. "
            f"The key's models are {', '.join(caller.models)}.",
            404,
            "model_not_found",
            "model",
        )
    return one_of(names, asked)


async def default_model(table: RouteTable, caller: Caller) -> str:
    """For a request that names none."""
    usable = await usable_models(table, caller)
    return await table.only_model() if usable is None else the_only(usable)


def _running(table: RouteTable, entries: Iterable[str]) -> set[str]:
    return {name for entry in entries for name in table.names_for(entry)}
