"""A gateway's copy of the routes and keys. It goes on serving from it while the supervisor is away."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from vlplat.cluster.rpc.joining import JoinRefusedError
from vlplat.cluster.supervisor.connection import SupervisorConnection
from vlplat.cluster.supervisor.service import Supervisor
from vlplat.cluster.waiting import Notifier
from vlplat.models.registry import MODELSCOPE
from vlplat.protocol.cluster import Route, RouteUpdate
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import KeyInfo
from vlplat.protocol.models import ModelInfo

logger = logging.getLogger(__name__)

_POLL_SECONDS = 5.0


class RouteTable:
    def __init__(self, supervisor: SupervisorConnection) -> None:
        self.routes: dict[str, Route] = {}
        self.keys: dict[str, KeyInfo] = {}  # by their hashes
        self.has_lost_keys = False
        self.changed = Notifier()
        self.on_change: list[Callable[[], None]] = []
        self._supervisor = supervisor
        self._incarnation, self._version = "", 0
        self._trouble: VlplatError | None = None

    @property
    def is_known(self) -> bool:
        return bool(self._incarnation)

    @property
    def is_current(self) -> bool:
        return not self._trouble

    async def follow(self) -> None:
        while True:
            try:
                await self._fetch(_POLL_SECONDS)
                self._trouble = None
            except VlplatError as error:
                if isinstance(error, JoinRefusedError) and not self.is_known:
                    raise
                if type(error) is not type(self._trouble):  # a refusal is news, after an outage
                    logger.warning("%s This gateway keeps trying.", error)
                self._trouble = error
                await asyncio.sleep(0.5)

    def names_for(self, asked: str) -> list[str]:
        """The model of that name or alias, or else those that were launched from that hub id or folder."""
        if asked in self.routes:
            return [asked]
        aliased = [name for name, route in self.routes.items() if asked in route.info.aliases]
        return aliased or [name for name, route in self.routes.items() if _answers_to(route.info, asked)]

    async def resolve(self, asked: str) -> str:
        """A model's own name. What no model answers to comes back as it is."""
        if "/" in asked and len(self.names_for(asked)) != 1:
            await self.catch_up()
        return one_of(self.names_for(asked) or [asked], asked)

    async def only_model(self) -> str:
        """For a request that names none."""
        if len(self.routes) != 1:
            await self.catch_up()
        return the_only(self.routes)

    async def find(self, asked: str) -> Route:
        """The supervisor is asked only where the table has no replica to offer, as it may be a moment old."""
        name = await self.resolve(asked)
        if (route := self.routes.get(name)) and (route.replicas or self._trouble):
            return route
        try:
            await self.refresh()
        except VlplatError:
            if route is None:
                raise
        if name not in self.routes and (name := await self.resolve(asked)) not in self.routes:  # a new alias
            await self._supervisor.call(Supervisor.describe, name)  # which says why not
            await self.refresh()
        if name not in self.routes:
            raise VlplatError(f"{name} has just been terminated.", 404, "model_not_found", "model")
        return self.routes[name]

    async def refresh(self) -> None:
        await self._fetch(0)

    async def catch_up(self) -> None:
        """A refresh, unless the supervisor is known to be away."""
        if not self._trouble:
            await self.refresh()

    def apply(self, update: RouteUpdate) -> None:
        if update.supervisor == self._incarnation and update.version <= self._version:
            return
        self._incarnation, self._version = update.supervisor, update.version
        if update.keys is not None:
            self.keys, self.has_lost_keys = update.keys, update.has_lost_keys
        if update.names is not None:
            self.routes = {name: self.routes[name] for name in update.names if name in self.routes}
        for name, route in update.changed.items():
            old = self.routes.get(name)
            if old and not route.complete and not route.refusal and old.launch_id == route.launch_id:
                route = replace(
                    route,
                    replicas=old.replicas | route.replicas,
                    resumes=old.resumes or route.resumes,
                    versions=old.versions | route.versions,
                )
            self.routes[name] = route
        for callback in self.on_change:
            callback()
        self.changed.fire()

    async def _fetch(self, patience: float) -> None:
        known = self._incarnation, self._version
        self.apply(await self._supervisor.call(Supervisor.routes, *known, patience, seconds=patience + 5))


def one_of(names: Sequence[str], asked: str) -> str:
    if len(names) > 1:
        message = f"{asked} runs under several names: {', '.join(names)}. Give one of those as model."
        raise VlplatError(message, 400, "ambiguous_model", "model")
    return names[0]


def the_only(names: Collection[str]) -> str:
    if len(names) != 1:
        message = "model can be left out only while one model runs. Give a name from GET /v1/models."
        raise VlplatError(message, param="model")
    return next(iter(names))


def _answers_to(info: ModelInfo, asked: str) -> bool:
    """With an adapter on top, it is no longer the model that its source names."""
    if info.options.get("lora") or info.status == "TERMINATING":
        return False
    if Path(info.source).is_absolute():
        return asked == info.source
    hub_id = info.source.lower().removeprefix(MODELSCOPE)
    return asked.lower().removeprefix(MODELSCOPE) in (hub_id, hub_id.partition(":")[0])  # less a GGUF's file
