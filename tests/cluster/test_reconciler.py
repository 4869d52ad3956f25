import pytest

from vlplat.cluster.reconciler import MAX_RESTARTS, Reconciler, Start, Stop
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import Launch, LaunchOptions, Loaded, Progress, ReplicaInfo

LAUNCH = Launch("model", "acme/model", LaunchOptions())
LOADED = Loaded(family="f", backend="b", dtype="d", device_map={}, context_length=1, kernels="k", notices=[])


def started(clock=lambda: 0):
    reconciler = Reconciler(clock)
    reconciler.observe("worker", [])
    reconciler.want(LAUNCH)
    return reconciler


def report(reconciler, status, loaded=None):
    [start] = [action for action in reconciler.actions() if isinstance(action, Start)]
    progress = Progress(error="It broke." if status == "ERROR" else None)
    replica = ReplicaInfo(
        replica_id=start.replica_id, model_uid="model", status=status, progress=progress, loaded=loaded
    )
    reconciler.observe("worker", [replica])
    return start.replica_id


def test_same_launch_changes_nothing_and_another_is_refused():
    reconciler = started()
    report(reconciler, "READY")
    reconciler.want(LAUNCH)
    assert reconciler.actions() == []
    for other in (
        Launch("model", "acme/other", LaunchOptions()),
        Launch("model", "acme/model", LaunchOptions(context=99)),
    ):
        with pytest.raises(VlplatError, match="already running"):
            reconciler.want(other)


def test_failed_launch_frees_its_name_and_keeps_its_cause():
    reconciler = started()
    replica_id = report(reconciler, "ERROR")
    assert reconciler.actions() == [Stop("worker", replica_id)]
    assert reconciler.progress("model").error == "It broke."
    reconciler.want(LAUNCH)
    assert reconciler.progress("model").error is None


def test_crash_loop_ends_and_rare_crashes_do_not():
    now = 0
    reconciler = started(lambda: now)
    for _ in range(10):
        now += 3600
        report(reconciler, "ERROR", LOADED)
    for _ in range(MAX_RESTARTS):
        report(reconciler, "ERROR")
    with pytest.raises(VlplatError, match=r"not running\. It broke"):
        reconciler.find("model")


def test_replica_that_nobody_wants_is_stopped():
    reconciler = started()
    replica_id = report(reconciler, "READY")
    reconciler.forget(reconciler.find("model"))
    assert reconciler.actions() == [Stop("worker", replica_id)]
