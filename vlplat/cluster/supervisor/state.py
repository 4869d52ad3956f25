"""The supervisor's copy of what is stored, and which parts of it the store has yet to be told."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

from vlplat.cluster.supervisor.history import History
from vlplat.cluster.supervisor.store import Changes, Store


class ClusterState:
    def __init__(self, store: Store) -> None:
        """It reads the store here, and never again."""
        self.models = {model.launch.name: model for model in store.models()}
        self.stored_workers = store.workers()
        self.drained = store.drained_workers()
        self.history = History(store.events())
        self._changed_models: set[str] = set()
        self._changed_workers: dict[str, bool] = {}

    def note_changed(self, model: str) -> None:
        self._changed_models.add(model)

    def note_worker(self, name: str, present: bool) -> None:
        self._changed_workers[name] = present

    @contextmanager
    def saving(self) -> Iterator[Changes]:
        """What is unsaved, as it is now. If the block fails, it stays unsaved."""
        names, workers, events = self._changed_models, self._changed_workers, self.history.unsaved()
        self._changed_models, self._changed_workers = set(), {}
        models = {
            name: copy(model) if (model := self.models.get(name)) and not model.terminating else None
            for name in names
        }
        try:
            yield Changes(models, workers, list(events.values()))
        except BaseException:
            self._changed_models |= names
            self._changed_workers = workers | self._changed_workers
            raise
        self.history.mark_saved(events)
