"""What should run, who may ask, and what has happened, in SQLite."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vlplat.cluster.supervisor import history
from vlplat.cluster.supervisor.deployment import Deployment, PendingUpdate
from vlplat.protocol.cluster import ModelEvent
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import KeyInfo
from vlplat.protocol.models import Launch, LaunchOptions
from vlplat.protocol.settings import KEYS_MARKER

LOCK_SECONDS = 2.0  # that another program's lock is waited for
_MARKER_TEXT = "While this file exists, the server needs an API key, even if state.db has lost its keys.\n"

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
    """
    ALTER TABLE models ADD COLUMN part_commits TEXT NOT NULL DEFAULT '{}';
    -- No tp meant 1. It now leaves the choice to the plan, and ranks may need another context, or fail.
    UPDATE models SET options = json_insert(options, '$.tp', 1);
    """,
    "ALTER TABLE models ADD COLUMN task TEXT;",
    # There are more launch options. An earlier vlplat would take a file that has one for a damaged one.
    "",
    """
    ALTER TABLE keys ADD COLUMN limits TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE models ADD COLUMN pending_update TEXT;
    ALTER TABLE models ADD COLUMN update_error TEXT;
    CREATE TABLE drained_workers (name TEXT PRIMARY KEY);
    """,
]


@dataclass(frozen=True)
class Changes:
    models: dict[str, Deployment | None] = field(default_factory=dict)  # None is deleted
    workers: dict[str, bool] = field(default_factory=dict)  # whether each is present
    events: list[history.Entry] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.models or self.workers or self.events)


class Store:
    """Each change is on disk, whole, when its method returns. It blocks, and serves one thread at a time."""

    def __init__(self, path: Path, is_temporary: bool = False) -> None:
        self.path, self._marker, self.is_temporary = path, path.with_name(KEYS_MARKER), is_temporary
        with self._reading():
            if not path.exists():
                _create(path)
            self._db = sqlite3.connect(path, timeout=LOCK_SECONDS, check_same_thread=False)
            try:
                self._upgrade()
                if self.keys() and not self.requires_keys():
                    self._marker.write_text(_MARKER_TEXT)
            except BaseException:
                self._db.close()
                raise

    def models(self) -> list[Deployment]:
        with self._reading():
            return [_from_row(row) for row in self._db.execute("SELECT * FROM models")]

    def workers(self) -> set[str]:
        with self._reading():
            return {name for (name,) in self._db.execute("SELECT name FROM workers")}

    def drained_workers(self) -> set[str]:
        with self._reading():
            return {name for (name,) in self._db.execute("SELECT name FROM drained_workers")}

    def set_drained(self, worker: str, is_drained: bool) -> None:
        with self._writing():
            self._db.execute("DELETE FROM drained_workers WHERE name = ?", (worker,))
            if is_drained:
                self._db.execute("INSERT INTO drained_workers VALUES (?)", (worker,))

    def events(self) -> list[history.Entry]:
        with self._reading():
            rows = self._db.execute("SELECT model, event FROM events ORDER BY id")
            return [(model, ModelEvent.model_validate_json(event)) for model, event in rows]

    def write(self, changes: Changes) -> None:
        with self._writing():
            for name, model in changes.models.items():
                if model:
                    row = _row(model)
                    self._db.execute(f"REPLACE INTO models VALUES ({', '.join('?' * len(row))})", row)
                else:
                    self._db.execute("DELETE FROM models WHERE name = ?", (name,))
            for name, present in changes.workers.items():
                sql = "REPLACE INTO workers VALUES (?)" if present else "DELETE FROM workers WHERE name = ?"
                self._db.execute(sql, (name,))
            self._add_events(changes.events)

    def keys(self) -> dict[str, KeyInfo]:
        """By their hashes."""
        query = "SELECT sha256, name, role, created, ends_with, limits FROM keys ORDER BY created, name"
        with self._reading():
            return {
                digest: KeyInfo(name=name, role=role, created=created, ends_with=ending, **json.loads(limits))
                for digest, name, role, created, ending, limits in self._db.execute(query)
            }

    def requires_keys(self) -> bool:
        """It is kept outside the database, so that losing the keys does not open the server."""
        return self._marker.exists()

    def save_key(self, digest: str, info: KeyInfo) -> None:
        with self._writing():
            row = info.name, digest, info.role, info.created, info.ends_with
            limits = info.model_dump_json(
                exclude_defaults=True, exclude={"name", "role", "created", "ends_with"}
            )
            self._db.execute("REPLACE INTO keys VALUES (?, ?, ?, ?, ?, ?)", (*row, limits))
            self._marker.write_text(_MARKER_TEXT)

    def delete_key(self, name: str, is_last: bool) -> None:
        with self._writing():
            self._db.execute("DELETE FROM keys WHERE name = ?", (name,))
            if is_last:
                self._marker.unlink(missing_ok=True)

    def close(self) -> None:
        self._db.close()

    def busy(self) -> VlplatError:
        return _unavailable(
            f"{self.path} is locked by another program, such as a backup, or its disk does not answer. "
            "Nothing was changed. Try again once it is free."
        )

    def _add_events(self, entries: list[history.Entry]) -> None:
        rows = [(model, e.replica_id if e.exit else None, _as_json(e)) for model, e in entries]
        self._db.executemany("INSERT OR IGNORE INTO events (model, exit_of, event) VALUES (?, ?, ?)", rows)
        oldest = "SELECT id FROM events WHERE model = ? ORDER BY id DESC LIMIT -1 OFFSET ?"
        for model in {model for model, _ in entries}:
            self._db.execute(f"DELETE FROM events WHERE id IN ({oldest})", (model, history.EVENTS_OF_A_MODEL))
        self._db.execute(
            "DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - ?", (history.EVENTS_IN_ALL,)
        )

    def _upgrade(self) -> None:
        [(version,)] = self._db.execute("PRAGMA user_version")
        if version == 0:  # to SQLite, an emptied file is a new database
            raise self._unreadable("it is empty, or not vlplat's")
        if version > len(MIGRATIONS):
            raise VlplatError(
                f"{self.path} has format {version}, from a later vlplat; this one reads up to "
                f"{len(MIGRATIONS)}. Upgrade, or set VLPLAT_HOME to another folder."
            )
        _migrate(self._db, version)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, ValidationError) as error:
            raise self.busy() if _is_lock(error) else self._unreadable(error) from error
        except OSError as error:
            raise self._unwritable(error) from error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._db:
                self._db.execute("BEGIN EXCLUSIVE")  # so that a lock is waited for once, before any change
                yield
        except (sqlite3.Error, OSError) as error:
            raise self.busy() if _is_lock(error) else self._unwritable(error) from error

    def _unwritable(self, error: Exception) -> VlplatError:
        return _unavailable(
            f"{self.path} cannot be written ({error}). Nothing was changed. Check its disk's free space and "
            "its permissions. If it was damaged or moved, stop the server and restore it."
        )

    def _unreadable(self, why: object) -> VlplatError:
        return VlplatError(
            f"{self.path} cannot be read ({why}). It is left as it is. Restore it from a backup, or move it "
            "away to start with no models. If it had keys, then make one with `vlplat keys create NAME`."
        )


def read_models(path: Path) -> list[Deployment]:
    """Beside any server that has the file. A copy in memory is migrated, so nothing is written."""
    with (
        closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as original,
        closing(sqlite3.connect(":memory:")) as copy,
    ):
        # In a transaction, since `backup` would wait on a lock for ever.
        [(version,)] = original.execute("BEGIN").execute("PRAGMA user_version")
        if not 0 < version <= len(MIGRATIONS):
            raise sqlite3.DatabaseError(f"it has format {version}")
        original.backup(copy)
        _migrate(copy, version)
        return [_from_row(row) for row in copy.execute("SELECT * FROM models")]


def _create(path: Path) -> None:
    """It gets its name once it is whole, so an empty file under that name is always a damaged one."""
    draft = path.with_name(f"{path.name}.new")
    for leftover in (draft, Path(f"{draft}-journal"), Path(f"{path}-journal")):
        leftover.unlink(missing_ok=True)
    with closing(sqlite3.connect(draft)) as database:
        _migrate(database, 0)
    draft.replace(path)


def _migrate(database: sqlite3.Connection, version: int) -> None:
    for number, step in enumerate(MIGRATIONS[version:], version + 1):
        with database:  # which rolls a failed step back
            database.executescript(f"BEGIN; {step} PRAGMA user_version = {number}; COMMIT;")


def _row(model: Deployment) -> tuple[object, ...]:
    launch = model.launch
    asked = launch.name, launch.id, launch.source, launch.options.model_dump_json(exclude_defaults=True)
    commits = model.commit, json.dumps(model.part_commits)
    update = model.update and json.dumps(
        {
            "target": _row(model.update.target),
            "stop_first": model.update.stop_first,
            "failure": model.update.failure,
        }
    )
    error = model.update_error and model.update_error.encode(errors="replace").decode()
    return *asked, model.created, model.wanted, model.proven, model.idle, *commits, model.task, update, error


def _from_row(row: Sequence[Any]) -> Deployment:
    name, launch_id, source, options, created, wanted, proven, idle, commit, part_commits, task = row[:11]
    launch = Launch(name, source, LaunchOptions.model_validate_json(options), launch_id)
    model = Deployment(
        launch, created, wanted, proven, bool(idle), commit, json.loads(part_commits), task, restored=True
    )
    update, model.update_error = row[11:13]
    if fields := update and json.loads(update):
        model.update = PendingUpdate(_from_row(fields["target"]), fields["stop_first"], fields["failure"])
    return model


def _as_json(event: ModelEvent) -> str:
    """A path that is not UTF-8, in one event, must not hold up every later write."""
    return json.dumps(event.model_dump(), ensure_ascii=False).encode(errors="replace").decode()


def _is_lock(error: Exception) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


def _unavailable(message: str) -> VlplatError:
    return VlplatError(message, 503, "storage_unavailable")
