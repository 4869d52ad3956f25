"""Whether a request has killed the replicas that it lost. A broken link looks the same at first."""

import time

from vlplat.gateway.routing.channel import ReplicaConnection
from vlplat.gateway.routing.route_table import RouteTable
from vlplat.protocol import settings

MAX_DEATHS = 3  # the last is met alone, so that it can only be this request's doing


class Losses:
    """Only a replica's worker can say that it died. Until then it is a suspect, unless it answers again."""

    def __init__(self, table: RouteTable, model: str) -> None:
        self._table, self._model = table, model
        self._suspects: dict[ReplicaConnection, int] = {}  # with their reconnections by then
        self._dead: set[ReplicaConnection] = set()

    def add(self, connection: ReplicaConnection) -> None:
        self._review()
        self._suspects[connection] = connection.reconnections

    @property
    def must_run_alone(self) -> bool:
        self._review()
        return len(self._suspects) >= MAX_DEATHS - 1

    async def is_to_blame(self, longest_wait: float) -> bool:
        """It waits for the workers' reports where the next attempt could be one death too many.

        A replica that the supervisor still lists after the stall timeout is taken to live.
        """
        began = time.monotonic()
        while self._review() >= MAX_DEATHS:
            if len(self._dead) >= MAX_DEATHS and next(reversed(self._suspects)) in self._dead:
                return True
            if time.monotonic() - began > (
                settings.stall_timeout() if self._table.is_current else longest_wait
            ):
                break
            await self._table.changed.wait(0.2)
        return False

    def _review(self) -> int:
        """Gives how many are dead, or may be."""
        route = self._table.routes.get(self._model)
        for connection, reconnections in list(self._suspects.items()):
            if connection in self._dead:
                continue
            if not route or connection.reconnections != reconnections:
                del self._suspects[connection]
            elif connection.replica_id in route.died:
                self._dead.add(connection)
            elif connection.replica_id not in route.replicas:  # it was stopped, or its worker is cut off
                del self._suspects[connection]
        return len(self._suspects)
