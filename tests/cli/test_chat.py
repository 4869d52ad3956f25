import os
import pty
import select
import signal
import subprocess

import pytest

from tests.support.photos import photo, user
from tests.support.server import VLPLAT, eventually
from vlplat.cli.terminal import printable

CAT = photo("chelsea", (200, 120))


@pytest.fixture
def cat_file(tmp_path):
    (tmp_path / "a cat.png").write_bytes(CAT)
    return tmp_path / "a cat.png"


def answer(site, *messages):
    return site.chat("tiny", *messages, max_tokens=10).json()["choices"][0]["message"]["content"]


def test_one_question(site, cat_file):
    result = site.run("chat", "tiny", "--image", cat_file, "--max-tokens", 10, "Describe.")
    assert result.stdout == printable(answer(site, user(CAT, "Describe."))) + "\n"


def test_conversation_keeps_history_resets_and_survives_a_bad_image(site, cat_file):
    lines = [f"/image '{cat_file}'", "Describe.", "More.", "/reset", f"/image {__file__}", "Lost.", "More."]
    result = site.run("chat", "tiny", "--max-tokens", 10, input="\n".join(lines), ok=False)
    first = answer(site, user(CAT, "Describe."))
    second = answer(site, user(CAT, "Describe."), {"role": "assistant", "content": first}, user("More."))
    assert result.stdout == printable(f"{first}\n{second}\n{answer(site, user('More.'))}\n")
    assert "not in a known format" in result.stderr


def test_interrupt_stops_the_answer_and_not_the_conversation(site):
    ours, theirs = pty.openpty()
    # A test run that was started in the background ignores SIGINT, and the child would inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    chat = subprocess.Popen(
        [VLPLAT, "chat", "tiny"], env=site.environment, stdin=theirs, stdout=theirs, stderr=theirs
    )
    signal.signal(signal.SIGINT, inherited)
    screen = bytearray()

    def shows(text, times=1):
        if select.select([ours], [], [], 0.05)[0]:
            screen.extend(os.read(ours, 65536))
        return screen.count(text) >= times

    try:
        eventually(lambda: shows(b">>> "))
        os.write(ours, b"Go on.\n")
        eventually(lambda: site.replica("tiny")["stats"]["requests"])
        chat.send_signal(signal.SIGINT)
        eventually(lambda: shows(b"Stopped.") and shows(b">>> ", 2))
        eventually(lambda: site.replica("tiny")["stats"]["requests"] == 0)
        os.write(ours, b"/exit\n")
        assert chat.wait(30) == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)


def test_missing_model_and_missing_image_are_named(site):
    assert "No model is named 'absent'" in site.run("chat", "absent", ok=False, input="").stderr
    assert "~absent.png" in site.run("chat", "tiny", "--image", "~absent.png", "Hi", ok=False).stderr
