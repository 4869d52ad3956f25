"""The routing table on the supervisor's side. A gateway is sent only what changed since it last asked."""

import uuid

from vlplat.cluster.supervisor.reconciler import Reconciler
from vlplat.protocol.cluster import Route, RouteUpdate
from vlplat.protocol.keys import KeyInfo


class RoutePublisher:
    def __init__(self) -> None:
        self.incarnation, self.version = uuid.uuid4().hex, 1
        self._routes: dict[str, tuple[int, Route]] = {}
        self._last_removal = 0
        self._keys: tuple[int, dict[str, KeyInfo]] = 0, {}
        self._has_lost_keys = False

    def set_keys(self, keys: dict[str, KeyInfo], are_lost: bool) -> None:
        self.version += 1
        self._keys, self._has_lost_keys = (self.version, keys), are_lost

    def update(self, reconciler: Reconciler) -> None:
        routes = {n: model.route(reconciler.is_settled(model)) for n, model in reconciler.models.items()}
        changed = {n: r for n, r in routes.items() if n not in self._routes or self._routes[n][1] != r}
        gone = self._routes.keys() - routes.keys()
        if changed or gone:
            self.version += 1
            self._routes |= {name: (self.version, route) for name, route in changed.items()}
            for name in gone:
                del self._routes[name]
                self._last_removal = self.version

    def since(self, incarnation: str, version: int) -> RouteUpdate:
        known = version if incarnation == self.incarnation else -1
        changed = {name: route for name, (stamp, route) in self._routes.items() if stamp > known}
        names = list(self._routes) if self._last_removal > known else None
        stamp, keys = self._keys
        news = keys if stamp > known else None
        return RouteUpdate(self.incarnation, self.version, changed, names, news, self._has_lost_keys)
