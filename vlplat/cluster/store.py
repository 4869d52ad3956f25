"""What should run, who may ask, and what has happened, in SQLite."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from pydantic import ValidationError

from vlplat.cluster.deployment import Deployment
from vlplat.protocol.cluster import ModelEvent
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import KeyInfo
from vlplat.protocol.models import Launch, LaunchOptions
from vlplat.protocol.overview import Crash

logger = logging.getLogger(__name__)

EVENTS_OF_A_MODEL, EVENTS_IN_ALL = 200, 5000

# Step n takes a database from version n to n + 1. A released step is never changed; add another.
MIGRATIONS = [
    """
    CREATE TABLE models (
        name TEXT PRIMARY KEY, launch_id TEXT NOT NULL, source TEXT NOT NULL, options TEXT NOT NULL,
        created INTEGER NOT NULL, wanted INTEGER NOT NULL, proven INTEGER NOT NULL, idle INTEGER NOT NULL
    );
    CREATE TABLE workers (name TEXT PRIMARY KEY);
    CREATE TABLE events (
        id INTEGER PRIMARY KEY, model TEXT NOT NULL, exit_of TEXT UNIQUE, event TEXT NOT NULL
    );
    CREATE INDEX events_of_model ON events (model, id);
    """,
    """
    CREATE TABLE keys (
        name TEXT PRIMARY KEY, sha256 TEXT NOT NULL UNIQUE, role TEXT NOT NULL, created INTEGER NOT NULL,
        ends_with TEXT NOT NULL
    );
    """,
    "ALTER TABLE models ADD COLUMN hub_commit TEXT;",
]


class Store:
    """Each change is on disk when its method returns."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._db = sqlite3.connect(path)
            self._migrate()
        except sqlite3.DatabaseError as error:
            raise self._unreadable(error) from error

    def models(self) -> list[Deployment]:
        query = (
            "SELECT name, launch_id, source, options, created, wanted, proven, idle, hub_commit FROM models"
        )
        try:
            return [
                Deployment(
                    Launch(name, source, LaunchOptions.model_validate_json(options), id_),
                    at,
                    wanted,
                    proven,
                    bool(idle),
                    commit,
                )
                for name, id_, source, options, at, wanted, proven, idle, commit in self._db.execute(query)
            ]
        except (sqlite3.DatabaseError, ValidationError) as error:
            raise self._unreadable(error) from error

    def save(self, model: Deployment) -> None:
        launch = model.launch
        options = launch.options.model_dump_json(exclude_defaults=True)
        row = (
            launch.name,
            launch.id,
            launch.source,
            options,
            model.created,
            model.wanted,
            model.proven,
            model.idle,
            model.commit,
        )
        with self._db:
            self._db.execute("REPLACE INTO models VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)

    def delete(self, name: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM models WHERE name = ?", (name,))

    def keys(self) -> dict[str, KeyInfo]:
        """By their hashes."""
        query = "SELECT sha256, name, role, created, ends_with FROM keys ORDER BY created, name"
        return {
            digest: KeyInfo(name=name, role=role, created=created, ends_with=ending)
            for digest, name, role, created, ending in self._db.execute(query)
        }

    def add_key(self, digest: str, info: KeyInfo) -> None:
        with self._db:
            row = info.name, digest, info.role, info.created, info.ends_with
            self._db.execute("INSERT INTO keys VALUES (?, ?, ?, ?, ?)", row)

    def delete_key(self, name: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM keys WHERE name = ?", (name,))

    def workers(self) -> set[str]:
        return {name for (name,) in self._db.execute("SELECT name FROM workers")}

    def set_worker(self, name: str, present: bool) -> None:
        with self._without_failing(f"the worker {name}"):
            statement = "REPLACE INTO workers VALUES (?)" if present else "DELETE FROM workers WHERE name = ?"
            self._db.execute(statement, (name,))

    def record(self, model: str, event: ModelEvent) -> None:
        """An exit that is reported again, as after our own restart, is kept once."""
        row = (model, event.replica_id if event.exit else None, event.model_dump_json())
        with self._without_failing(f"an event of {model}"):
            self._db.execute("INSERT OR IGNORE INTO events (model, exit_of, event) VALUES (?, ?, ?)", row)
            oldest = "SELECT id FROM events WHERE model = ? ORDER BY id DESC LIMIT -1 OFFSET ?"
            self._db.execute(f"DELETE FROM events WHERE id IN ({oldest})", (model, EVENTS_OF_A_MODEL))
            self._db.execute(
                "DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - ?", (EVENTS_IN_ALL,)
            )

    def events(self, model: str) -> list[ModelEvent]:
        rows = self._db.execute("SELECT event FROM events WHERE model = ? ORDER BY id", (model,))
        return [ModelEvent.model_validate_json(event) for (event,) in rows]

    def crashes(self, count: int) -> list[Crash]:
        """The newest first. A replica that was stopped, or refused a launch, did not crash."""
        rows = self._db.execute("SELECT model, event FROM events ORDER BY id DESC").fetchall()
        events = ((model, ModelEvent.model_validate_json(event)) for model, event in rows)
        found = (
            Crash(model=model, **event.model_dump())
            for model, event in events
            if event.replica_id and (event.exit or {}).get("cause") not in ("stopped", "refused")
        )
        return list(islice(found, count))

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _without_failing(self, what: str) -> Iterator[None]:
        """A full disk must not keep a dead replica from being replaced."""
        try:
            with self._db:
                yield
        except sqlite3.Error as error:
            logger.error("Cannot record %s in %s: %s", what, self._path, error)

    def _migrate(self) -> None:
        [(version,)] = self._db.execute("PRAGMA user_version")
        if version > len(MIGRATIONS):
            raise VlplatError(
                f"{self._path} has format {version}, from a later vlplat; this one reads up to "
                f"{len(MIGRATIONS)}. Upgrade, or set VLPLAT_HOME to another folder."
            )
        for number, step in enumerate(MIGRATIONS[version:], version + 1):
            with self._db:  # which rolls a failed step back
                self._db.executescript(f"BEGIN; {step} PRAGMA user_version = {number}; COMMIT;")

    def _unreadable(self, error: Exception) -> VlplatError:
        return VlplatError(
            f"{self._path} cannot be read ({error}). It is left as it is. Restore it from a backup, or "
            "move it away to start with no models and no keys."
        )
