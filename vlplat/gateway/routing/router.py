"""A gateway's way to the replicas."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import asynccontextmanager, suppress

from vlplat.cluster.replica.service import Replica
from vlplat.cluster.rpc.actors import Peer, PeerGoneError
from vlplat.cluster.supervisor.connection import SupervisorConnection
from vlplat.cluster.supervisor.service import Supervisor
from vlplat.fairness import has_room
from vlplat.gateway.routing.affinity import Affinity
from vlplat.gateway.routing.channel import ReplicaConnection
from vlplat.gateway.routing.route_table import RouteTable
from vlplat.protocol.cluster import ModelVersion, ReplicaStats, Route
from vlplat.protocol.errors import VlplatError, overloaded
from vlplat.protocol.models import ReplicaInfo, lineage_of

WAIT_SECONDS = 600.0  # for a replica to be loaded again


class Router:
    def __init__(self, supervisor: SupervisorConnection) -> None:
        self.table, self.open = RouteTable(supervisor), dict[str, Counter[str]]()  # places, by model and key
        self._supervisor, self._affinity = supervisor, Affinity()
        self._connections: dict[str, ReplicaConnection] = {}
        self.table.on_change.append(self._drop_old_connections)

    @asynccontextmanager
    async def admit(self, asked: str, key_id: str, places: int = 1) -> AsyncIterator[Route]:
        """Holds places in the model's queue, or refuses before any work is done."""
        route = await self.table.find(asked)
        name = route.info.id
        if route.refusal and not (route.replicas or route.unconfirmed):
            raise _not_ready(route.refusal)
        if not has_room(self.open.get(name, {}), key_id, min(places, route.capacity), route.capacity):
            raise overloaded(name)
        held = self.open.setdefault(name, Counter())
        held[key_id] += places
        try:
            yield route
        finally:
            held -= Counter({key_id: places})
            if not held:
                del self.open[name]

    async def connect(
        self,
        first: Route,
        keys: Sequence[bytes],
        full: Collection[ReplicaConnection],
        is_new: bool = True,
        version: ModelVersion | None = None,
        can_restart: bool = True,
        lost: Collection[ReplicaConnection] = (),
    ) -> tuple[ReplicaConnection, Route]:
        """A replica of the model that `first` led to, once there is one. Those in `full` have no room.

        It is of `version` if any is. If none is, only a request that can restart gets another. Those that it
        has `lost` before, and those that are late to answer, are taken only where there is no other.
        """
        name, deadline = first.info.id, time.monotonic() + WAIT_SECONDS
        while True:
            route = self.table.routes.get(name)
            if (
                route is None
                or lineage_of(route.launch_id) != lineage_of(first.launch_id)
                or route.info.status == "TERMINATING"
            ):
                raise VlplatError(f"{name} was terminated before it had answered.", 503, "replica_lost")
            usable = self._usable(_candidates(route, version, can_restart), full)
            if not (usable or full):
                fitting = (id_ for id_ in route.unconfirmed if version in (None, route.version_of(id_)))
                usable = self._usable(fitting, full)
            if usable:
                trusted = [id_ for id_, own in usable.items() if not (own and (own.is_late or own in lost))]
                loads = {id_: own.load if (own := usable[id_]) else 0 for id_ in trusted or usable}
                chosen = self._affinity.choose(keys, loads)
                address = route.replicas.get(chosen) or route.unconfirmed[chosen]
                self._connections[chosen] = usable[chosen] or ReplicaConnection(chosen, address)
                return self._connections[chosen], route
            if full:
                raise overloaded(name)
            # An answer that has begun waits even while there is no room: a worker may come back.
            is_refused = is_new and route.refusal and not route.replicas
            if route.info.status == "ERROR" or is_refused or time.monotonic() > deadline:
                for id_ in route.replicas:
                    if (own := self._connections.get(id_)) and own.failure:
                        raise out_of_reach(name, own.failure)
                raise _not_ready(
                    route.refusal or f"No replica of {name} was ready within {WAIT_SECONDS:g} s."
                )
            if route.info.status == "IDLE":
                await self._supervisor.call(Supervisor.wake, name)
            await self.table.changed.wait(0.5)

    async def stats(self, replica: ReplicaInfo) -> ReplicaStats:
        """Empty for a replica that is not ready, or does not answer."""
        if replica.status == "READY" and replica.address:
            with suppress(PeerGoneError):
                return await Peer[Replica](replica.address, replica.replica_id).call(Replica.stats, seconds=2)
        return {}

    def _usable(
        self, ids: Iterable[str], full: Collection[ReplicaConnection]
    ) -> dict[str, ReplicaConnection | None]:
        known = {id_: self._connections.get(id_) for id_ in ids}
        return {id_: own for id_, own in known.items() if not own or not (own.is_shunned or own in full)}

    def _drop_old_connections(self) -> None:
        routed = {
            id_
            for route in self.table.routes.values()
            for id_ in (*route.replicas, *route.unconfirmed, *route.draining)
        }
        for id_, own in self._connections.items():
            own.is_routed = id_ in routed
        self._connections = {
            id_: own for id_, own in self._connections.items() if id_ in routed or not own.is_unused
        }


def _candidates(route: Route, version: ModelVersion | None, can_restart: bool) -> Collection[str]:
    if version is None:
        return route.replicas
    if same := [id_ for id_ in route.replicas if route.version_of(id_) == version]:
        return same
    if can_restart:
        return route.replicas
    has_other_files = any(route.version_of(id_).launch_id == version.launch_id for id_ in route.replicas)
    if has_other_files or version.launch_id not in (route.launch_id, route.update_id):
        raise VlplatError(
            f"{route.info.id}'s process ended in mid-answer, and its weights or options have changed since "
            "the answer began, so it is not continued. Send the request again.",
            503,
            "model_updated",
        )
    return []


def out_of_reach(name: str, error: PeerGoneError) -> VlplatError:
    message = f"This gateway cannot reach {name}: {error}. Check its worker's --advertise."
    return VlplatError(message, 503, "replica_lost")


def _not_ready(message: str) -> VlplatError:
    return VlplatError(message, 503, "model_not_ready")
