import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from vlplat.cluster import store
from vlplat.cluster.keyring import Keyring
from vlplat.protocol.cluster import ModelEvent
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import KeyInfo, hash_key


@pytest.mark.parametrize(
    "dump", sorted(Path(__file__).with_name("released").glob("*.sql")), ids=lambda p: p.stem
)
def test_released_format_opens_whole(tmp_path, dump):
    with closing(sqlite3.connect(tmp_path / "state.db")) as database:
        database.executescript(dump.read_text())
    opened = store.Store(tmp_path / "state.db")
    [model] = opened.models()
    assert (model.launch.name, model.launch.source, model.wanted, model.proven, model.idle) == (
        "猫",
        "acme/m",
        3,
        2,
        True,
    )
    assert (model.launch.options.kv_cache, model.launch.options.pins) == (2**30, ("timm",))
    pinned = ("v2", "c" * 40) if dump.stem >= "state-3" else (None, None)
    assert (model.launch.options.revision, model.commit) == pinned
    assert opened.workers() == {"host-0"}
    if dump.stem != "state-1":
        assert Keyring(opened).roles() == {hash_key(b"vlplat-key-" + b"a" * 43): "admin"}
        assert Keyring(opened).describe() == [KeyInfo(name="猫", role="admin", created=9, ends_with="aaaa")]
    Keyring(opened).create("new", "chat")
    assert opened.events("猫")[0].exit["signal"] == "SIGABRT"


def test_migration_that_fails_changes_nothing(tmp_path, monkeypatch):
    store.Store(tmp_path / "state.db").set_worker("one", True)
    with monkeypatch.context() as patch:
        patch.setattr(store, "MIGRATIONS", [*store.MIGRATIONS, "DELETE FROM workers; NOT SQL;"])
        with pytest.raises(VlplatError, match="left as it is"):
            store.Store(tmp_path / "state.db")
    assert store.Store(tmp_path / "state.db").workers() == {"one"}


def test_later_format_and_damaged_file_are_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "later.db")) as database:
        database.execute("PRAGMA user_version = 99")
    (tmp_path / "damaged.db").write_bytes(b"not a database" * 99)
    for name, message in (("later.db", "format 99, from a later vlplat"), ("damaged.db", "move it away")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(VlplatError, match=message):
            store.Store(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_events_are_bounded_and_an_exit_is_kept_once(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "EVENTS_OF_A_MODEL", 3)
    opened = store.Store(tmp_path / "state.db")
    for number in (0, 1, 2, 3, 3):
        fields = {"event_type": "ERROR", "event_ts": 0, "event_content": "", "exit": {"code": number}}
        opened.record("m", ModelEvent(**fields, replica_id=str(number)))
    assert [event.replica_id for event in opened.events("m")] == ["1", "2", "3"]
