import subprocess
import sys

import pytest

from vlplat import system


def test_process_ends_with_its_dead_threads_traceback():
    code = (
        "import threading, time; from vlplat import system; system.exit_when_a_thread_dies();"
        "threading.Thread(target=lambda: 1 / 0).start(); time.sleep(30)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 70
    assert "ZeroDivisionError" in result.stderr


@pytest.mark.parametrize(
    ("membership", "folder", "files", "prefix"),
    [
        ("0::/jobs/one", "jobs", ("memory.max", "memory.current"), ""),  # the limit is its parent's
        ("0::/", "", ("memory.max", "memory.current"), ""),
        (
            "4:memory:/docker/abc\n0::/",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_",
        ),
    ],
)
def test_host_memory_keeps_within_the_cgroups_limit(tmp_path, membership, folder, files, prefix):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    (group / files[1]).write_text("700\n")
    (group / "memory.stat").write_text(f"{prefix}inactive_file 200\n{prefix}active_file 100\nanon 400\n")
    (group / files[0]).write_text("1000\n")
    assert system.host_memory(tmp_path) == (1000, 600)
    (group / files[0]).write_text("max\n")
    assert system.host_memory(tmp_path)[0] > 2**30


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")
@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 6),
        ("0::/jobs/one", {"jobs/cpu.max": "250000 100000", "jobs/one/cpu.max": "400000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 6),
        (
            "2:cpu,cpuacct:/docker/abc",
            {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "50000"},
            3,
        ),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
    ],
)
def test_usable_cores_keep_within_the_affinity_and_the_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(7)))
    twins = {f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": "0-1" for cpu in (0, 1)}
    quotas = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in ({"proc/self/cgroup": membership} | twins | quotas).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert system.usable_cores(tmp_path) == cores


def test_on_windows_a_venvs_launcher_is_gone_round(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(sys, "_base_executable", "base.exe")
    assert system.python_module("m")[0] == "base.exe"
    assert system.python_environment()["__PYVENV_LAUNCHER__"] == sys.executable
