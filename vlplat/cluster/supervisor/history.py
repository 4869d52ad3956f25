"""What has happened to each model, in memory, so that reading it never waits for the disk."""

import time
from collections import deque
from collections.abc import Iterable
from itertools import count, islice
from typing import Any

from vlplat.protocol.api.views import Crash
from vlplat.protocol.cluster import ModelEvent

EVENTS_OF_A_MODEL, EVENTS_IN_ALL = 200, 5000

Entry = tuple[str, ModelEvent]  # beside its model's name


class History:
    def __init__(self, stored: Iterable[Entry]) -> None:
        self._entries: dict[int, Entry] = {}
        self._of_model: dict[str, deque[int]] = {}
        self._numbers = count()
        self._saved = -1
        for model, event in stored:
            self.record(model, event)
        self.mark_saved(self.unsaved())

    def record(self, model: str, event: ModelEvent) -> None:
        """An exit that is reported again, as after our own restart, is kept once."""
        if event.exit and any(old.exit and old.replica_id == event.replica_id for old in self.of(model)):
            return
        self._entries[number := next(self._numbers)] = model, event
        self._of_model.setdefault(model, deque()).append(number)
        if len(self._of_model[model]) > EVENTS_OF_A_MODEL:
            self._drop_oldest(model)
        if len(self._entries) > EVENTS_IN_ALL:
            self._drop_oldest(next(iter(self._entries.values()))[0])

    def note(self, model: str, kind: Any, text: str, **fields: Any) -> None:
        self.record(model, ModelEvent(event_type=kind, event_ts=time.time(), event_content=text, **fields))

    def of(self, model: str) -> list[ModelEvent]:
        return [self._entries[number][1] for number in self._of_model.get(model, ())]

    def crashes(self, most: int) -> list[Crash]:
        """The newest first. A replica that was stopped, or refused a launch, did not crash."""
        found = (
            Crash(model=model, **event.model_dump())
            for model, event in reversed(self._entries.values())
            if event.replica_id and (event.exit or {}).get("cause") not in ("stopped", "refused")
        )
        return list(islice(found, most))

    def unsaved(self) -> dict[int, Entry]:
        return {number: entry for number, entry in self._entries.items() if number > self._saved}

    def mark_saved(self, entries: dict[int, Entry]) -> None:
        self._saved = max(entries, default=self._saved)

    def _drop_oldest(self, model: str) -> None:
        del self._entries[self._of_model[model].popleft()]
        if not self._of_model[model]:
            del self._of_model[model]
