import json
import shutil
from pathlib import Path

import pytest

from vlplat.cli.batch.answers import Answers, sole_writer
from vlplat.cli.batch.rows import Row
from vlplat.protocol.errors import VlplatError

RELEASED = Path(__file__).parent / "released"
ROWS = [Row(1, "Why?", ("a.png",)), Row("b", "猫?"), Row("b", "猫?"), Row(4, "Lost?", ("gone.png",))]
OPTIONS = {"max_tokens": 8, "detail": "low"}


@pytest.fixture
def out(tmp_path):
    return Path(shutil.copy(RELEASED / "answers-1.jsonl", tmp_path))


def pending(out, rows=ROWS, model="m", options=OPTIONS):
    return [row for _, row in Answers(out, rows, model, options).pending()]


def test_released_output_resumes_and_keeps_its_answers_as_they_are(out):
    before = out.read_bytes().splitlines()
    answers = Answers(out, ROWS, "m", OPTIONS)
    assert [row for _, row in answers.pending()] == ROWS[
        2:
    ]  # the second of two equal rows, and the failed one
    for key, _ in reversed(answers.pending()):
        answers.add(key, {"text": "Odd \u2028 \ud800", "error": None})
    answers.settle()
    assert out.read_bytes().splitlines()[:2] == before[:2]
    lines = [json.loads(line) for line in out.read_text(encoding="utf-8").splitlines()]
    assert [line["question_id"] for line in lines] == [1, "b", "b", 4]
    assert lines[-1]["text"] == "Odd \u2028 \ud800"


def test_output_that_was_cut_anywhere_resumes_from_its_whole_lines(out):
    whole = b"".join(out.read_bytes().splitlines(keepends=True)[:2])
    for length in range(len(whole) + 1):
        out.write_bytes(whole[:length] + b"\0" * (length % 2))
        assert pending(out) == ROWS[whole[: length + 1].count(b"\n") :]


def test_output_that_windows_saved_resumes(out):
    out.write_bytes(b"\xef\xbb\xbf" + out.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert pending(out) == ROWS[2:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "other"}, "answer of m"),
        ({"options": {}}, "other options"),
        ({"rows": ROWS[:1]}, "Line 2 .* not in this job"),
    ],
)
def test_output_of_another_job_is_refused(out, change, message):
    with pytest.raises(VlplatError, match=message):
        pending(out, **change)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("My notes", "not an answer"),
        ('{"question_id": 1, "text": "Why?"}', "not an answer"),
        ('{"format": 1, "question\n{}', "Line 1 .* not an answer"),
        ('{"format": 2}', "later vlplat"),
    ],
)
def test_other_file_is_refused(out, content, message):
    out.write_text(content)
    with pytest.raises(VlplatError, match=message):
        pending(out)


def test_output_is_a_plain_file_with_one_writer(out):
    with sole_writer(out), pytest.raises(VlplatError, match="Another"), sole_writer(out):
        pass
    with pytest.raises(VlplatError, match="not a plain file"), sole_writer(out.parent):
        pass
