"""The sums, in a database of their own: it can grow, be locked or be lost with no harm to models and keys."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path

from vlplat.cluster.usage.counts import UsageFilter, UsageReport
from vlplat.protocol.errors import VlplatError

FORMAT = 1
KEPT_DAYS, KEPT_ROWS, KEPT_JOURNALS = 400, 100_000, 10_000
_LOCK_SECONDS = 2.0

_TABLES = f"""
    BEGIN;
    CREATE TABLE usage (
        day TEXT NOT NULL, key_id TEXT NOT NULL, key TEXT NOT NULL, model TEXT NOT NULL,
        requests INTEGER NOT NULL, prompt_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL,
        cached_tokens INTEGER NOT NULL, images INTEGER NOT NULL, PRIMARY KEY (day, key, model, key_id)
    ) WITHOUT ROWID;
    CREATE TABLE journals (
        id TEXT PRIMARY KEY, last_batch INTEGER NOT NULL, written REAL NOT NULL, is_open INTEGER NOT NULL
    ) WITHOUT ROWID;
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_ADD = """
    INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (day, key, model, key_id) DO UPDATE SET
        requests = requests + excluded.requests, prompt_tokens = prompt_tokens + excluded.prompt_tokens,
        completion_tokens = completion_tokens + excluded.completion_tokens,
        cached_tokens = cached_tokens + excluded.cached_tokens, images = images + excluded.images
"""
_READ = """
    SELECT day, key, model, sum(requests) AS requests, sum(prompt_tokens) AS prompt_tokens,
        sum(completion_tokens) AS completion_tokens, sum(cached_tokens) AS cached_tokens,
        sum(images) AS images
    FROM usage
    WHERE day BETWEEN coalesce(:since, '0') AND coalesce(:until, 'z') AND key_id = coalesce(:key_id, key_id)
        AND key = coalesce(:key, key) AND model = coalesce(:model, model)
    GROUP BY day, key, model ORDER BY day, key, model
"""


class UsageStore:
    """It blocks. Each call opens the file, so one that was repaired or moved away needs no restart."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, report: UsageReport) -> bool:
        """Returns whether all of the report is now counted."""
        with self._opened() as db, db:
            db.execute("BEGIN IMMEDIATE")
            known = db.execute("SELECT last_batch FROM journals WHERE id = ?", [report.journal_id]).fetchone()
            if report.must_be_known and not known:
                return False
            last = known[0] if known else 0
            new = (sums for number, sums in report.batches.items() if number > last)
            db.executemany(_ADD, ((*group, *counts) for sums in new for group, counts in sums.items()))
            row = report.journal_id, max([last, *report.batches]), time.time(), not report.is_last
            db.execute("REPLACE INTO journals VALUES (?, ?, ?, ?)", row)
            _prune(db)
        return True

    def read_json(self, wanted: UsageFilter) -> str:
        """A list of `DailyUsage`. As objects, so many rows would hold up the event loops that they pass."""
        with self._opened() as db:
            db.row_factory = sqlite3.Row
            return f"[{','.join(json.dumps(dict(row)) for row in db.execute(_READ, asdict(wanted)))}]"

    def open_journals(self) -> list[str]:
        with self._opened() as db:
            return [id_ for (id_,) in db.execute("SELECT id FROM journals WHERE is_open")]

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=_LOCK_SECONDS)) as db:
                [(version,)] = db.execute("PRAGMA user_version")
                if version > FORMAT:
                    raise _unavailable(
                        f"{self._path} has format {version}, from a later vlplat. Upgrade, or move it away "
                        "to count anew."
                    )
                if not version:
                    db.executescript(_TABLES)
                yield db
        except sqlite3.Error as error:
            raise _unavailable(
                f"{self._path} cannot be used ({error}). Check its disk's free space, its permissions, and "
                "that no program has locked it. If it is damaged, restore it, or move it away to count anew."
            ) from error


def _prune(db: sqlite3.Connection) -> None:
    """Days go whole, but for the newest. They are counted, not dated, so a wrong clock deletes nothing."""
    days = db.execute("SELECT day, count(*) FROM usage GROUP BY day ORDER BY day DESC").fetchall()
    totals = accumulate(rows for _, rows in days)
    kept = max(1, min(KEPT_DAYS, sum(total <= KEPT_ROWS for total in totals)))
    if kept < len(days):
        db.execute("DELETE FROM usage WHERE day <= ?", [days[kept][0]])
    surplus = "SELECT id FROM journals ORDER BY written DESC LIMIT -1 OFFSET ?"
    db.execute(f"DELETE FROM journals WHERE id IN ({surplus})", [KEPT_JOURNALS])


def _unavailable(message: str) -> VlplatError:
    return VlplatError(message, 503, "storage_unavailable")
