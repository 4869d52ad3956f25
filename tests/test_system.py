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
