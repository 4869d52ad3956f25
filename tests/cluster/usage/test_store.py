"""The supervisor's sums, their bounds, and the formats that have been released."""

import json
import shutil
import sqlite3
from contextlib import closing
from datetime import date, timedelta
from pathlib import Path

import pytest

from vlplat.cluster.usage import journal_file, store
from vlplat.cluster.usage.counts import UsageCounts, UsageFilter, UsageGroup, UsageReport
from vlplat.cluster.usage.journal_file import JournalFile
from vlplat.cluster.usage.store import UsageStore
from vlplat.protocol.errors import VlplatError

RELEASED = Path(__file__).with_name("released")
ONE = UsageCounts(1, 10, 5, 4, 2)


def rows(opened, **wanted):
    return [tuple(row.values()) for row in json.loads(opened.read_json(UsageFilter(**wanted)))]


def on_days(days, keys=1):
    dates = [str(date(2025, 1, 1) + timedelta(day)) for day in days]
    return {UsageGroup(day, f"id{key}", f"key{key}", "m"): ONE for day in dates for key in range(keys)}


def test_every_format_has_a_sample():
    formats = {f"usage-{n + 1}.sql" for n in range(store.FORMAT)}
    formats |= {f"journal-{n + 1}.jsonl" for n in range(journal_file.FORMAT)}
    assert {path.name for path in RELEASED.iterdir()} == formats


@pytest.mark.parametrize("dump", sorted(RELEASED.glob("usage-*.sql")), ids=lambda path: path.stem)
@pytest.mark.parametrize("journal", sorted(RELEASED.glob("journal-*.jsonl")), ids=lambda path: path.stem)
def test_released_formats_open_whole(tmp_path, dump, journal):
    """The database has the journal's batch 7, and lacks batch 8, whose last line is unfinished."""
    with closing(sqlite3.connect(tmp_path / "usage.db")) as db:
        db.executescript(dump.read_text("utf-8"))
    opened, file = (
        UsageStore(tmp_path / "usage.db"),
        JournalFile(shutil.copy(journal, tmp_path / "abc.jsonl")),
    )
    assert rows(opened, key_id="1111") == [("2026-12-31", "猫", "m", 3, 30, 15, 12, 6)]
    assert opened.add(file.take_over())
    file.delete()
    assert rows(opened) == [
        ("2026-12-31", "猫", "m", 5, 50, 25, 20, 10),
        ("2027-01-01", "(none)", "org/model", 2, 5_000_000_001, 2, 0, 0),
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["usage.db"]


def test_oldest_days_go_whole_past_either_bound(tmp_path, monkeypatch):
    opened = UsageStore(tmp_path / "usage.db")
    opened.add(UsageReport("b", {1: on_days(range(3)), 2: on_days([-5000])}))
    assert len(rows(opened)) == 4
    opened.add(UsageReport("a", {1: on_days(range(store.KEPT_DAYS + 5))}))
    assert len(kept := rows(opened)) == store.KEPT_DAYS and kept[0][0] == "2025-01-06"
    monkeypatch.setattr(store, "KEPT_ROWS", 10)
    opened.add(UsageReport("a", {2: on_days(range(500, 503), keys=4)}))
    assert [row[0] for row in rows(opened)] == ["2026-05-17"] * 4 + ["2026-05-18"] * 4
    opened.add(UsageReport("a", {3: on_days([600], keys=12)}))
    assert len(rows(opened)) == 12


def test_journal_that_was_forgotten_is_not_counted_again(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "KEPT_JOURNALS", 2)
    opened = UsageStore(tmp_path / "usage.db")
    for name in "abc":
        opened.add(UsageReport(name, {1: on_days([0])}))
    assert opened.open_journals() == ["b", "c"]
    assert not opened.add(UsageReport("a", {1: on_days([0])}, must_be_known=True))
    assert rows(opened)[0][3] == 3


@pytest.mark.parametrize("fault", ["damaged", "later", "locked"])
def test_unusable_file_is_left_as_it_is_and_can_be_moved_away(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(store, "_LOCK_SECONDS", 0.01)
    opened, report = UsageStore(path := tmp_path / "usage.db"), UsageReport("a", {1: on_days([0])})
    with closing(sqlite3.connect(path)) as other:
        other.executescript({"later": "PRAGMA user_version = 99", "locked": "BEGIN EXCLUSIVE"}.get(fault, ""))
        if fault == "damaged":
            path.write_text("not a database" * 100)
        before = path.read_bytes()
        with pytest.raises(VlplatError, match=r"usage\.db .* move it away"):
            opened.add(report)
    assert path.rename(tmp_path / "moved").read_bytes() == before
    assert opened.add(report) and len(rows(opened)) == 1
