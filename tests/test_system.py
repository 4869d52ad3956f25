import subprocess
import sys


def test_process_ends_with_its_dead_threads_traceback():
    code = (
        "import threading, time; from vlplat import system; system.exit_when_a_thread_dies();"
        "threading.Thread(target=lambda: 1 / 0).start(); time.sleep(30)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 70
    assert "ZeroDivisionError" in result.stderr
