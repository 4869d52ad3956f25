import pytest

from vlplat.cluster.supervisor.reconciler import MAX_RESTARTS, Reconciler, Start, Stop
from vlplat.cluster.supervisor.state import ClusterState
from vlplat.cluster.supervisor.store import Store
from vlplat.protocol.cluster import Heartbeat
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import Exit, Launch, LaunchOptions, Loaded, ReplicaInfo
from vlplat.protocol.placement import Plan

LAUNCH = Launch("model", "acme/model", LaunchOptions())
LOADED = Loaded(family="f", backend="b", dtype="d", device_map={}, context_length=1, kernels="k", notices=[])
READY = {"status": "READY", "loaded": LOADED, "commit": "c0ffee"}


class World:
    """Workers that do at once what they are told."""

    def __init__(self, path, *workers):
        self.now, self.store = 0.0, Store(path / "state.db")
        self.state = ClusterState(self.store)
        self.running = {worker: {} for worker in workers}
        self.restart()

    def restart(self):
        with self.state.saving() as changes:
            self.store.write(changes)
        self.state = ClusterState(self.store)
        self.reconciler = Reconciler(self.state, lambda: self.now, 15)

    def step(self, seconds=1, silent=(), refusing=()):
        self.now += seconds
        for worker, replicas in self.running.items():
            if worker not in silent:
                self.reconciler.observe(Heartbeat(worker, "address", list(replicas.values())))
                self.running[worker] = {id_: info for id_, info in replicas.items() if not info.exit}
        actions = self.reconciler.actions()
        for action in actions:
            if isinstance(action, Stop):
                self.end(action.replica_id, "stopped")
            else:
                info = ReplicaInfo(
                    replica_id=action.replica_id, model_uid=action.launch.name, launch_id=action.launch.id
                )
                fields = {"exit": Exit(cause="refused", message="No room.")}
                fields = fields if action.worker in refusing else READY
                self.running[action.worker][action.replica_id] = info.model_copy(update=fields)
        return actions

    def change(self, replica_id, **fields):
        for replicas in (replicas for replicas in self.running.values() if replica_id in replicas):
            replicas[replica_id] = replicas[replica_id].model_copy(update=fields)

    def end(self, replica_id, cause="crash"):
        self.change(replica_id, exit=Exit(cause=cause, message="It broke."))

    def settle(self, **options):
        for _ in range(5):
            self.step(**options)
        return {worker: len(replicas) for worker, replicas in self.running.items()}


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path, "a", "b")
    world.step()
    return world


def test_same_launch_changes_nothing_and_another_is_refused(world):
    world.reconciler.want(LAUNCH, 2)
    assert world.settle() == {"a": 1, "b": 1}
    world.reconciler.want(Launch("model", "acme/model", LaunchOptions()), None)
    assert world.step() == []
    others = [
        Launch("model", "acme/other", LaunchOptions()),
        Launch("model", "acme/model", LaunchOptions(context=99)),
    ]
    for other, replicas in zip([*others, LAUNCH], [2, 2, 3], strict=True):
        with pytest.raises(VlplatError, match="already running"):
            world.reconciler.want(other, replicas)


@pytest.mark.parametrize(("first", "second"), [(None, 1), (1, None)])
def test_tp_1_and_no_tp_are_the_same_launch_unless_it_has_ranks(world, first, second):
    launches = [Launch("model", "acme/model", LaunchOptions(tp=tp)) for tp in (first, second, 2)]
    world.reconciler.want(launches[0], 1)
    world.settle()
    assert world.reconciler.check_launch(launches[1], None) is None
    with pytest.raises(VlplatError, match="--tp is"):
        world.reconciler.check_launch(launches[2], None)
    world.reconciler.find("model").loaded = LOADED.model_copy(update={"ranks": ["cuda:0", "cuda:1"]})
    with pytest.raises(VlplatError, match="--tp is"):
        world.reconciler.check_launch(launches[1], None)


def test_replicas_of_a_local_adapter_take_one_commit_of_its_base(world):
    world.reconciler.want(Launch("model", "/saves/lora", LaunchOptions()), 2)
    [first] = world.step()
    world.change(first.replica_id, status="CREATING", loaded=None, commit=None)
    assert world.step() == []
    world.change(first.replica_id, part_commits={"acme/base": "c0ffee"})
    [second] = world.step()
    assert second.part_commits == {"acme/base": "c0ffee"}


@pytest.mark.parametrize("asked", ["auto", "embed"])
def test_idle_embedding_model_is_still_one_after_a_restart(world, asked):
    world.reconciler.want(Launch("model", "acme/model", LaunchOptions(task=asked)), 1)
    [start] = world.step()
    world.change(start.replica_id, loaded=LOADED.model_copy(update={"task": "embed"}), idle=True)
    world.settle()
    world.restart()
    model = world.reconciler.find("model")
    info = model.describe()
    assert (info.status, info.task, info.model_type) == ("IDLE", "embed", "embedding")
    assert model.launch.options.task == asked


def test_launch_that_every_worker_refuses_frees_its_name_and_keeps_its_cause(world):
    world.reconciler.want(LAUNCH, None)
    assert world.settle(refusing="ab") == {"a": 0, "b": 0}
    assert "None of 2 workers can run it" in world.reconciler.progress("model").error
    world.reconciler.want(LAUNCH, None)
    assert world.settle(refusing="a") == {"a": 0, "b": 1}
    assert world.reconciler.progress("model").stage == "ready"


def crash_and_wait(world):
    """Gives the seconds until the next start, or None if there is none."""
    [replica_id] = world.reconciler.models["model"].replicas
    world.end(replica_id)
    waited = next((step / 4 for step in range(300) if world.step(0.25)), None)
    world.step()
    return waited


def test_restarts_back_off_and_a_completed_request_resets_the_count(world):
    world.reconciler.want(LAUNCH, None)
    world.settle()
    assert [crash_and_wait(world) for _ in range(MAX_RESTARTS)] == [0, 0.5, 1, 2, 4, 8]
    world.change(*world.reconciler.models["model"].replicas, answered=True)
    assert [crash_and_wait(world) for _ in range(MAX_RESTARTS + 1)] == [0, 0.5, 1, 2, 4, 8, None]
    model = world.reconciler.find("model").describe()
    assert (model.status, "It broke." in model.error) == ("ERROR", True)


def test_rare_crashes_of_an_unused_model_are_no_loop(world):
    world.reconciler.want(LAUNCH, None)
    for _ in range(20):
        world.settle(seconds=200)
        assert crash_and_wait(world) == 0


def test_restarted_supervisor_waits_for_its_workers_but_not_for_ever(world):
    world.reconciler.want(LAUNCH, 2)
    world.settle()
    world.restart()
    assert not any(world.step(silent="b") for _ in range(14))
    assert world.settle(silent="b") == {"a": 2, "b": 1}
    assert world.settle() == {"a": 1, "b": 1}


def test_replica_of_an_earlier_launch_under_the_same_name_is_stopped(world):
    world.reconciler.want(LAUNCH, 2)
    world.settle()
    [old] = world.running["b"]
    world.settle(seconds=5, silent="b")
    world.reconciler.terminate(world.reconciler.find("model"))
    world.settle(silent="b")
    world.reconciler.want(Launch("model", "acme/model", LaunchOptions()), None)
    assert Stop("b", old) in world.step()
    assert sum(world.settle().values()) == 1


def test_worker_that_cannot_be_called_is_passed_over(world):
    world.reconciler.want(LAUNCH, None)
    asked = []
    while len(set(asked)) < 2:
        world.now += 4
        for worker in "ab":
            world.reconciler.observe(Heartbeat(worker, "address", None))
        for action in world.reconciler.actions():
            assert isinstance(action, Start) and len(asked) < 20
            asked.append(action.worker)
            world.reconciler.start_failed(action, "It cannot be reached.")


def test_launch_that_a_restart_interrupted_is_kept_through_a_refusal(world):
    world.reconciler.want(LAUNCH, None)
    world.restart()
    world.settle(refusing="ab")
    assert "No room." in world.reconciler.find("model").describe().error
    assert sum(world.settle(seconds=10).values()) == 1


def test_any_replicas_completed_request_resets_the_count_and_one_incident_has_no_delay(world):
    world.reconciler.want(LAUNCH, 8)
    world.settle()
    model = world.reconciler.models["model"]
    for replica_id in list(model.replicas):
        world.end(replica_id)
    assert len(world.step()) == model.crashes == 8
    world.step()
    world.reconciler.observe(
        Heartbeat("a", "address", None, stats={id_: {"completed": 9} for id_ in world.running["a"]})
    )
    assert model.crashes == 0


def test_options_and_having_been_ready_are_read_back_after_a_restart(world):
    world.reconciler.want(Launch("model", "acme/model", LaunchOptions(context=99, dtype="auto")), None)
    assert not world.reconciler.find("model").describe().was_ready
    world.settle()
    world.restart()
    info = world.reconciler.find("model").describe()
    assert (info.options, info.was_ready, info.ready_replicas) == ({"context": 99}, True, 0)


def test_other_options_are_named_with_both_values(world):
    running = LaunchOptions(context=99, max_queue=3, chat_template="{{ a }}\n", cpu_spill=True)
    world.reconciler.want(Launch("model", "acme/model", running), None)
    asked = LaunchOptions(context=128, max_queue=3, chat_template="{{ b }}\n", engine_args=["--key"])
    with pytest.raises(VlplatError) as refusal:
        world.reconciler.want(Launch("model", "acme/model", asked), None)
    assert (
        ": --cpu-spill is given there, and left out here; --context is 99 there, and 128 here; "
        "--chat-template differs; --engine-arg is left out there, and given here. "
    ) in refusal.value.message


def recoveries(world):
    return sum("recovered" in event.event_content for event in world.state.history.of("model"))


def test_each_recovery_is_an_event_and_a_launch_a_scaling_or_a_waking_is_none(world):
    world.reconciler.want(LAUNCH, None)
    world.settle()
    world.reconciler.scale("model", 2)
    world.settle()
    for replica_id in world.reconciler.find("model").replicas:
        world.change(replica_id, idle=True)
    assert world.settle() == {"a": 0, "b": 0}
    world.reconciler.wake("model")
    world.settle()
    world.restart()
    world.settle()
    assert recoveries(world) == 0

    world.end(*world.running["a"])
    world.settle()
    assert recoveries(world) == 1
    world.settle(seconds=8, silent="b")
    assert recoveries(world) == 2
    world.running = {"a": {}, "b": {}}
    world.restart()
    world.settle()
    assert recoveries(world) == 3
    assert len(world.state.history.crashes(50)) == 2


def test_shortfall_of_a_launch_is_not_the_error_of_a_later_reload(world):
    world.reconciler.want(LAUNCH, 2)
    world.step()
    world.settle(refusing="ab")
    assert world.reconciler.progress("model").error.startswith("Only 1 of its replicas run.")
    assert world.reconciler.find("model").describe().error is None
    world.end(*world.reconciler.find("model").replicas)
    world.step()
    assert world.reconciler.progress("model").error is None


def test_refusal_is_forgotten_once_a_worker_has_reserved_memory_for_the_replacement(world):
    world.reconciler.want(LAUNCH, None)
    world.settle()
    model = world.reconciler.find("model")
    world.end(*model.replicas)
    world.settle(seconds=0.1, refusing="ab")
    assert "No room." in model.describe().error
    [start] = world.step(10)
    world.change(start.replica_id, status="LOADING", loaded=None, plan=Plan.model_construct())
    world.step()
    assert (model.describe().error, model.route(True).refusal) == (None, None)
