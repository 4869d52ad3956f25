import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from vlplat.cluster.supervisor import history, store
from vlplat.cluster.supervisor.keyring import Keyring
from vlplat.cluster.supervisor.state import ClusterState
from vlplat.protocol.cluster import ModelEvent
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import KeyInfo, hash_key
from vlplat.protocol.launch import OPTIONS


@pytest.mark.parametrize(
    "dump", sorted(Path(__file__).with_name("released").glob("*.sql")), ids=lambda p: p.stem
)
def test_released_format_opens_whole(tmp_path, dump):
    with closing(sqlite3.connect(tmp_path / "state.db")) as database:
        database.executescript(dump.read_text())
    opened = store.Store(tmp_path / "state.db")
    model, *later = opened.models()
    assert len(later) == (dump.stem >= "state-6")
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
    parts = (model.launch.options.lora, model.launch.options.processor, model.part_commits)
    tuned = ("acme/lora", "acme/processor", {"acme/lora": "d" * 40, "acme/processor": "e" * 40})
    assert parts == (tuned if dump.stem >= "state-4" else (None, None, {}))
    assert model.launch.options.tp == (None if dump.stem >= "state-4" else 1)  # so it keeps its layout
    assert (model.launch.options.task, model.task) == (
        ("embed", "embed") if dump.stem >= "state-5" else ("auto", None)
    )
    assert opened.requires_keys() == (dump.stem != "state-1")
    assert opened.workers() == {"host-0"}
    if dump.stem != "state-1":
        keys = {"a": KeyInfo(name="猫", role="admin", created=9, ends_with="aaaa")}
        if dump.stem >= "state-7":
            limits = {"rpm": 6, "tpm": 7000, "concurrency": 8, "models": ["猫"], "expires_at": 1900000000}
            keys["b"] = KeyInfo(name="limited", role="chat", created=10, ends_with="bbbb", **limits)
        assert opened.keys() == {hash_key(f"vlplat-key-{c * 43}".encode()): own for c, own in keys.items()}
    if dump.stem >= "state-7":
        update, target = later[0].update, later[0].update.target
        assert (update.stop_first, update.failure) == (True, "It crashed.")
        assert (target.launch.source, target.launch.options.context) == ("acme/next", 512)
        assert (target.wanted, target.commit, model.update_error) == (2, "f" * 40, "It did not load.")
    assert opened.drained_workers() == ({"host-0"} if dump.stem >= "state-7" else set())
    Keyring(opened).create("new", "chat")
    assert dict(opened.events())["猫"].exit["signal"] == "SIGABRT"


def test_latest_format_has_a_sample_with_its_options_and_is_the_one_that_the_manual_names(tmp_path):
    """A new option needs a new format, or an earlier vlplat would call a file that has it damaged."""
    latest = len(store.MIGRATIONS)
    with closing(sqlite3.connect(tmp_path / "state.db")) as database:
        database.executescript((Path(__file__).with_name("released") / f"state-{latest}.sql").read_text())
        written = [json.loads(options) for (options,) in database.execute("SELECT options FROM models")]
    unsampled = {"quantize", "device_map", "tp", "engine_python", "engine_args"}  # all older than format 5
    assert OPTIONS.keys() - unsampled == set().union(*written)
    opened = store.Store(tmp_path / "state.db")
    opened.write(store.Changes({model.launch.name: model for model in opened.models()}))
    assert [model.launch.options.given() for model in store.Store(opened.path).models()] == written
    assert f"format is {latest}:" in (Path(__file__).parents[3] / "docs/operations.md").read_text("utf-8")


def test_migration_that_fails_changes_nothing(tmp_path, monkeypatch):
    store.Store(tmp_path / "state.db").write(store.Changes(workers={"one": True}))
    with monkeypatch.context() as patch:
        patch.setattr(store, "MIGRATIONS", [*store.MIGRATIONS, "DELETE FROM workers; NOT SQL;"])
        with pytest.raises(VlplatError, match="left as it is"):
            store.Store(tmp_path / "state.db")
    assert store.Store(tmp_path / "state.db").workers() == {"one"}


def test_later_format_and_damaged_file_are_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "later.db")) as database:
        database.execute("PRAGMA user_version = 99")
    (tmp_path / "damaged.db").write_bytes(b"not a database" * 99)
    (tmp_path / "emptied.db").touch()
    messages = {"later.db": "format 99, from a later", "damaged.db": "move it away", "emptied.db": "is empty"}
    for name, message in messages.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(VlplatError, match=message):
            store.Store(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_events_are_bounded_alike_in_memory_and_on_disk_and_an_exit_is_kept_once(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "EVENTS_OF_A_MODEL", 3)
    monkeypatch.setattr(history, "EVENTS_IN_ALL", 4)
    state = ClusterState(opened := store.Store(tmp_path / "state.db"))
    for model, number in zip("oommmmm", (8, 9, 0, 1, 2, 3, 3), strict=True):
        fields = {"event_type": "ERROR", "event_ts": 0, "event_content": "\udcff", "exit": {"code": number}}
        state.history.record(model, ModelEvent(**fields, replica_id=str(number)))
        with state.saving() as changes:
            opened.write(changes)
    for kept in (state.history, ClusterState(opened).history):
        assert [event.replica_id for event in kept.of("m")] == ["1", "2", "3"]
    assert [event.replica_id for event in state.history.of("o")] == ["9"]


def test_only_revoking_the_last_key_lets_a_store_do_without_keys(tmp_path):
    def reopened():
        return Keyring(store.Store(tmp_path / "state.db"))

    keyring = reopened()
    assert not keyring.has_lost_keys
    for name in ("one", "two"):
        keyring.create(name, "admin")
    keyring.revoke("one", allow_keyless=True)
    (tmp_path / "state.db").unlink()
    assert reopened().has_lost_keys
    reopened().create("three", "admin")
    reopened().revoke("three", allow_keyless=True)
    assert not reopened().has_lost_keys


@pytest.mark.parametrize(
    ("fault", "message"),
    [("BEGIN; SELECT * FROM keys", "is locked"), ("DROP TABLE keys", "cannot be written")],
)
def test_key_that_cannot_be_saved_does_not_exist(tmp_path, monkeypatch, fault, message):
    monkeypatch.setattr(store, "LOCK_SECONDS", 0.01)
    keyring = Keyring(opened := store.Store(tmp_path / "state.db"))
    with closing(sqlite3.connect(opened.path)) as other:
        other.executescript(fault)
        with pytest.raises(VlplatError, match=rf"state\.db {message}"):
            keyring.create("one", "admin")
    assert (keyring.by_hash(), opened.requires_keys()) == ({}, False)
