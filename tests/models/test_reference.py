"""Checkpoints in the real formats, through the real server, against answers from their makers' code."""

import subprocess
import sys

import pytest

from tests.support.server import check_forms

ORIGINAL = ["qwen-vl-chat", "internvl-qwen2", "internvl-internlm2"]

FAMILIES = ["qwen-vl-chat", "internvl-internlm2", "llava-1.5"]  # Qwen-VL's forms are checked in test_chat.py


@pytest.mark.parametrize("case", [*ORIGINAL, "qwen2.5-vl", "qwen3-vl", "llava-1.5", "llava-next"])
def test_recorded_answers(site, shared, reference, case):
    site.launch(reference(case), case, backend="native", dtype="float32")
    try:
        expected = shared / "reference" / case / "expected.json"
        command = [sys.executable, shared / "reference" / "check.py", site.url, case, expected]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.stdout.endswith("8 of 8 match\n"), result.stdout + result.stderr
        if case in FAMILIES:
            check_forms(site, shared, case)
    finally:
        site.http.delete(f"/v1/models/{case}")
