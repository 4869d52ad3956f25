"""Updates, drains and spreading, against simulated workers that have a few slots and take their time."""

import random
from collections import Counter

import pytest

from tests.cluster.supervisor.test_reconciler import LAUNCH, LOADED, World
from vlplat.cluster.supervisor.deployment import Deployment, PendingUpdate
from vlplat.cluster.supervisor.reconciler import Stop
from vlplat.cluster.supervisor.rollout.updates import update_progress
from vlplat.cluster.supervisor.rollouts import updated_launch
from vlplat.gateway.routes.rollout import UpdateBody
from vlplat.protocol.api.validation import validate
from vlplat.protocol.cluster import Heartbeat, UpdateRequest
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import Exit, Launch, LaunchOptions, ReplicaInfo
from vlplat.protocol.placement import Plan

OLD, NEW = LAUNCH.source, "acme/new"


class Fleet(World):
    """A worker's name begins with its machine's. A replica loads for one step, and drains for one."""

    def __init__(self, path, replicas, **slots):
        self.slots, self.starts, self.fewest, self.away = slots, [], replicas, set()
        self.started = {}
        self.breaks = lambda start: False
        self.changes = lambda start: {}
        super().__init__(path, *slots)
        self.store._db.execute("PRAGMA synchronous = OFF")
        self.step()
        self.reconciler.want(LAUNCH, replicas)
        self.run()
        self.fewest, self.starts = replicas, []

    @property
    def model(self):
        return self.reconciler.find("model")

    def step(self):
        self.now += 1
        for worker in self.running.keys() - self.away:
            for info in list(self.running[worker].values()):
                self._advance(worker, info)
        for worker in sorted(self.running.keys() - self.away):
            infos = list(self.running[worker].values())
            self.reconciler.observe(Heartbeat(worker, "address", infos, machine=worker[0]))
            self.running[worker] = {info.replica_id: info for info in infos if not info.exit}
        for action in (own for own in self.reconciler.actions() if own.worker not in self.away):
            if isinstance(action, Stop):
                self.change(action.replica_id, status="TERMINATING", has_grace=bool(action.grace))
            elif action.replica_id not in self.running[action.worker]:
                self.starts.append(action)
                self.started[action.replica_id] = action
                self.running[action.worker][action.replica_id] = ReplicaInfo(
                    replica_id=action.replica_id, model_uid=action.launch.name, launch_id=action.launch.id
                )
        self.fewest = min(self.fewest, sum(self.serving().values()))

    def _advance(self, worker, info):
        id_, start, here = info.replica_id, self.started[info.replica_id], self.running[worker]
        holders = [own for own in here.values() if own.plan and not own.exit]
        old = [own.replica_id for own in holders if own.launch_id != info.launch_id]
        if info.exit:
            return
        if info.status == "TERMINATING":
            self.end(id_, "stopped")
        elif info.status == "LOADING" and info.plan:
            if self.breaks(start):
                self.end(id_)
            else:
                self.change(id_, **{"status": "READY", "loaded": LOADED} | self.changes(start))
        elif info.status != "READY":
            if start.replacing == "in_place" and old and not info.replaces:
                self.change(id_, status="LOADING", replaces=old[:1])
            elif set(info.replaces) & set(old):
                return
            elif len(holders) < self.slots[worker]:
                plan = Plan.model_construct(context_length=4096, device_map={"head": "cuda:0"})
                self.change(id_, status="LOADING", plan=plan, commit="c0ffee")
            elif not any(own.status == "TERMINATING" for own in holders):
                self.change(id_, exit=Exit(cause="refused", message="No room."))

    def run(self, steps=60):
        for _ in range(steps):
            self.step()
        return self.serving()

    def until(self, condition):
        assert any(self.step() or condition() for _ in range(200))

    def ready(self):
        found = ((w, own) for w in self.running.keys() - self.away for own in self.running[w].values())
        return [(worker, own) for worker, own in found if own.status == "READY" and not own.exit]

    def serving(self):
        return Counter(self.started[own.replica_id].launch.source for _, own in self.ready())

    def placed(self):
        return Counter(worker for worker, _ in self.ready())

    def update(self, source=NEW, stop_first=False, **options):
        target = Deployment(self.model.launch.updated(source, LaunchOptions(**options)), 0, self.model.wanted)
        if update := self.reconciler.check_update(self.model, PendingUpdate(target, stop_first)):
            self.reconciler.updater.begin(self.model, update)

    def drain(self, worker, is_drained=True):
        self.store.set_drained(worker, is_drained)
        self.reconciler.mover.set_drained(worker, is_drained)

    def join(self, worker, slots):
        self.slots[worker], self.running[worker] = slots, {}


def test_replicas_roll_one_at_a_time_through_a_single_free_slot(tmp_path):
    fleet = Fleet(tmp_path, 3, a=1, b=1, c=1, d=1)
    fleet.update()
    assert (fleet.run(), fleet.fewest, len(fleet.starts)) == ({NEW: 3}, 3, 3)
    assert (update_progress(fleet.model).stage, fleet.model.launch.source) == ("ready", NEW)
    assert fleet.model.restarts == 0


@pytest.mark.parametrize("count", [1, 3])
def test_with_no_free_slot_it_needs_stop_first_and_then_lacks_one_replica_at_most(tmp_path, count):
    fleet = Fleet(tmp_path, count, **dict.fromkeys("abc"[:count], 1))
    fleet.update()
    assert (fleet.run(), fleet.fewest) == ({OLD: count}, count)
    assert "No room." in update_progress(fleet.model).error
    fleet.update(stop_first=True)
    refusals = {fleet.step() or fleet.model.route(True).refusal for _ in range(60)}
    assert (fleet.serving(), fleet.fewest, refusals) == ({NEW: count}, count - 1, {None})


@pytest.mark.parametrize("stop_first", [False, True])
@pytest.mark.parametrize("good", [0, 2])
def test_failure_at_any_replica_brings_all_the_old_ones_back(tmp_path, stop_first, good):
    fleet = Fleet(tmp_path, 3, a=1, b=1, c=1, **({} if stop_first else {"d": 1}))
    fleet.breaks = lambda start: start.launch.source == NEW and fleet.serving()[NEW] >= good
    fleet.update(stop_first=stop_first)
    fleet.until(lambda: update_progress(fleet.model).error)
    assert (fleet.serving(), fleet.fewest) == ({OLD: 3}, 3 - stop_first)
    fleet.restart()
    fleet.run(2)
    assert update_progress(fleet.model).error.startswith(f"model was not updated, and keeps {OLD}.")


def test_both_serve_while_the_old_cannot_return_and_the_same_update_then_goes_forward(tmp_path):
    fleet = Fleet(tmp_path, 2, a=1, b=1, c=1)
    fleet.update()
    fleet.until(lambda: fleet.serving() == {OLD: 1, NEW: 1})
    fleet.breaks = lambda start: start.launch.source == OLD
    fleet.reconciler.updater.revert(fleet.model, "It was cancelled.")
    assert fleet.run() == {OLD: 1, NEW: 1}
    assert "The old replicas cannot return yet." in update_progress(fleet.model).error
    fleet.update()
    assert (fleet.run(), fleet.fewest) == ({NEW: 2}, 2)


def test_restart_at_any_step_of_an_update_finishes_it(tmp_path):
    for steps in range(14):
        (home := tmp_path / str(steps)).mkdir()
        fleet = Fleet(home, 2, a=1, b=1, c=1)
        fleet.update()
        fleet.run(steps)
        fleet.restart()
        assert (fleet.run(25), fleet.fewest, len(fleet.starts)) == ({NEW: 2}, 2, 2)


def test_other_changes_are_refused_during_an_update_and_terminating_ends_both_launches(tmp_path):
    fleet = Fleet(tmp_path, 2, a=2, b=2)
    fleet.update(aliases=["next"])
    fleet.until(lambda: NEW in fleet.serving())
    fleet.update(aliases=["next"])  # the same one again
    reconciler = fleet.reconciler
    for change in (fleet.update, lambda: reconciler.scale("model", 3), lambda: reconciler.want(LAUNCH, None)):
        with pytest.raises(VlplatError, match="is being updated"):
            change()
    with pytest.raises(VlplatError, match="already answers to next"):
        reconciler.want(Launch("next", OLD, LaunchOptions()), None)
    reconciler.terminate(fleet.model)
    fleet.run(5)
    assert (reconciler.models, fleet.running) == ({}, {"a": {}, "b": {}})


@pytest.mark.parametrize("status", ["IDLE", "ERROR"])
def test_model_with_no_replica_is_updated_without_starting_the_old(tmp_path, status):
    fleet = Fleet(tmp_path, 1, a=1)
    if status == "IDLE":
        fleet.change(*fleet.running["a"], idle=True)
    else:
        fleet.breaks = lambda start: start.launch.source == OLD
        fleet.end(*fleet.running["a"])
    fleet.run(80)
    assert fleet.model.status == status
    fleet.starts = []
    fleet.update()
    assert (fleet.run(), len(fleet.starts), fleet.model.status) == ({NEW: 1}, 1, "READY")


def test_another_task_gets_no_request_and_must_be_asked_for(tmp_path):
    fleet = Fleet(tmp_path, 1, a=2)
    old = set(fleet.running["a"])
    fleet.changes = lambda _: {"loaded": LOADED.model_copy(update={"task": "embed"})}
    fleet.update()
    assert all(fleet.step() or fleet.model.route(True).replicas.keys() == old for _ in range(10))
    assert "give --task embed" in update_progress(fleet.model).error
    fleet.update(task="embed")
    assert (fleet.run(), fleet.model.describe().task) == ({NEW: 1}, "embed")


def test_old_replica_that_dies_while_the_new_one_downloads_is_replaced(tmp_path):
    fleet = Fleet(tmp_path, 1, a=2)
    [old] = fleet.running["a"]
    fleet.changes = lambda start: {"status": "LOADING"} if start.launch.source == NEW else {}
    fleet.update()
    fleet.run(5)
    fleet.end(old)
    assert fleet.run(10) == {OLD: 1}


def test_options_are_kept_except_those_of_the_old_checkpoint():
    running = Launch("m", OLD, LaunchOptions(context=99, revision="v1", lora="a/b", trust_remote_code=True))

    def after(source, **request):
        launch, dropped = updated_launch(running, source, UpdateRequest(**request))
        return launch.options.given(), dropped

    assert after(None) == after(OLD) == (running.options.given(), [])
    assert after(NEW, options={"lora": "a/c"}) == (
        {"context": 99, "lora": "a/c"},
        ["revision", "trust_remote_code"],
    )
    assert "lora" not in after(None, options={"lora": None})[0]
    assert after(NEW, options={"top_k": 3}, replace=True) == ({"top_k": 3}, [])
    with pytest.raises(VlplatError, match="colour"):
        after(None, options={"colour": None})


def test_drain_keeps_the_capacity_and_outlasts_a_restart_and_undoing_it_spreads_again(tmp_path):
    fleet = Fleet(tmp_path, 4, a=4, b=4)
    fleet.drain("a")
    fleet.run(3)
    fleet.restart()
    fleet.run()
    assert (fleet.placed(), fleet.fewest) == ({"b": 4}, 4)
    fleet.drain("a", False)
    fleet.run()
    assert (fleet.placed(), fleet.fewest) == ({"a": 2, "b": 2}, 4)


def test_drain_with_no_room_says_why_and_goes_on_when_a_worker_joins(tmp_path):
    fleet = Fleet(tmp_path, 2, a=1, b=1)
    fleet.drain("a")
    fleet.run(200)
    assert (fleet.reconciler.mover.obstacle("a"), len(fleet.starts)) == ("model cannot move. b: No room.", 1)
    fleet.join("c", 1)
    fleet.run()
    assert (fleet.placed(), fleet.fewest) == ({"b": 1, "c": 1}, 2)


def test_launch_with_every_worker_drained_says_so(tmp_path):
    fleet = Fleet(tmp_path, 1, a=2)
    fleet.drain("a")
    fleet.reconciler.want(Launch("other", OLD, LaunchOptions()), None)
    fleet.step()
    assert "a: It is drained" in fleet.reconciler.progress("other").error


def test_replicas_spread_to_another_machine_and_not_to_another_worker_of_their_own(tmp_path):
    fleet = Fleet(tmp_path, 3, a1=3)
    fleet.join("a2", 3)
    fleet.run()
    assert fleet.starts == []
    fleet.join("b", 3)
    fleet.run(200)
    assert (fleet.placed(), fleet.fewest, len(fleet.starts)) == ({"a1": 2, "b": 1}, 3, 1)


@pytest.mark.parametrize(
    "change",
    [
        {"digest": "of other files"},
        {"plan": Plan.model_construct(context_length=4096, device_map={"head": "cpu"})},
        {"plan": Plan.model_construct(context_length=1024, device_map={"head": "cuda:0"})},
        {"exit": Exit(cause="crash", message="It broke.")},
    ],
)
def test_replica_that_would_be_worse_there_is_tried_once_and_gets_no_request(tmp_path, change):
    fleet = Fleet(tmp_path, 2, a=2)
    fleet.changes = lambda _: change
    fleet.join("b", 2)
    assert all(
        fleet.step() or fleet.model.route(True).replicas.keys() == fleet.running["a"].keys()
        for _ in range(200)
    )
    assert (fleet.placed(), len(fleet.starts), fleet.model.restarts) == ({"a": 2}, 1, 0)


def disturb(fleet, choose, with_faults):
    worker, model = choose.choice(sorted(fleet.running)), fleet.model
    match choose.choice(
        ["update"] * 3 + ["cancel", "drain", "undrain", "restart"] + ["kill", "away", "scale"] * with_faults
    ):
        case "update" if not model.update and (model.proven == model.wanted or model.failure):
            kind = choose.choice(["good", "good", "bad"])
            fleet.update(f"{kind}/{fleet.now}", with_faults and choose.random() < 0.4)
        case "cancel" if model.update and not model.update.failure:
            fleet.reconciler.updater.revert(model, "It was cancelled.")
        case "drain" | "undrain" as kind:
            fleet.drain(worker, kind == "drain")
        case "restart":
            fleet.restart()
        case "kill" if fleet.running[worker]:
            fleet.end(choose.choice(list(fleet.running[worker])))
        case "away":
            fleet.away ^= {worker}
        case "scale" if not (model.update or model.failure):
            fleet.reconciler.scale("model", choose.randint(1, 4))


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 100), marks=pytest.mark.slow)])
def test_random_events_cost_no_capacity_and_end_at_rest_with_what_was_asked_for(tmp_path, seeds):
    for seed in seeds:
        choose, with_faults = random.Random(seed), seed % 2 == 1
        (home := tmp_path / str(seed)).mkdir()
        slots = {name: choose.randint(1, 3) for name in ("a1", "a2", "b", "c")}
        fleet = Fleet(home, count := choose.randint(1, 4), **slots)
        fleet.breaks = lambda start: start.launch.source.startswith("bad")
        for _ in range(30):
            disturb(fleet, choose, with_faults)
            fleet.run(choose.choice([0, 1, 2, 3, 8, 20]))
        fleet.away = set()
        for worker in slots:
            fleet.drain(worker, False)
        fleet.run(150)
        fleet.starts, model = [], fleet.model
        assert fleet.run(70) == {model.launch.source: model.wanted}, seed
        assert (fleet.starts, model.update, len(model.replicas)) == ([], None, model.wanted), seed
        assert update_progress(model).stage in ("ready", "failed"), seed
        assert with_faults or fleet.fewest == count, seed
        fleet.store.close()


def test_null_option_in_a_body_reaches_the_supervisor():
    body = validate({"lora": None, "stop_first": None, "model": None}, UpdateBody)
    assert (body.model_extra, body.stop_first) == ({"lora": None}, False)


def test_worker_with_no_gpu_does_not_hold_up_an_update_for_ever(tmp_path):
    fleet = Fleet(tmp_path, 2, a=2, b=2)
    fleet.join("c", 2)
    on_cpu = {"status": "LOADING", "plan": Plan.model_construct(device_map={"head": "cpu"})}
    fleet.changes = lambda start: on_cpu if start.worker == "c" else {}
    fleet.update()
    assert (fleet.run(), fleet.fewest, fleet.placed()) == ({NEW: 2}, 2, {"a": 1, "b": 1})


def test_undoing_a_drain_calls_off_the_move_that_is_under_way(tmp_path):
    fleet = Fleet(tmp_path, 1, a=1)
    fleet.join("b", 1)
    fleet.drain("a")
    fleet.until(lambda: fleet.running["b"])
    fleet.drain("a", False)
    fleet.run()
    assert (fleet.placed(), fleet.fewest, fleet.running["b"]) == ({"a": 1}, 1, {})
