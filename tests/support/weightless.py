"""A backend with no weights and no torch, so that a replica starts in a second.

Its answer is a word for each position, drawn from the prompt's text. Some prompts make it misbehave.
With `step_seconds` in its config it is an engine instead, for benchmarks: see `Stepper`.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

from vlplat.backends import Backend, Delta, Finished, Token, TokenCount, fixed_footprint, heartbeat
from vlplat.protocol import features


def expected_text(prompt, count):
    return "".join(f"{zlib.crc32(f'{prompt}{index}'.encode()) % 1000} " for index in range(count))


def install(folder, **settings):
    """Gives a folder for PYTHONPATH, which is a checkpoint too."""

    (info := folder / "weightless-1.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: weightless\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vlplat.backends]\nweightless = weightless:Weightless\n")
    shutil.copy(__file__, folder)
    for name in ("model.safetensors", "tokenizer.json", "preprocessor_config.json"):
        (folder / name).touch()
    (folder / "config.json").write_text(json.dumps({"model_type": "weightless"} | settings))
    return folder


class Weightless(Backend):
    kernels, resumes = "none", True
    supports = features.USUAL  # until it has loaded, so that a launch may have any usual option

    def measure(self, config):
        self._settings = json.loads((config.path / "config.json").read_text())
        if os.environ.get("WEIGHTLESS_BYTES"):  # as if this worker were a smaller machine
            self._settings["weights"] = int(os.environ["WEIGHTLESS_BYTES"])
        if (config.path / "no-room").exists():  # as if another program had taken the memory
            self._settings["weights"] = 2**50
        footprint = fixed_footprint("weightless", 0, 4096)
        return footprint.model_copy(update={"vision": self._settings.get("weights", 0)})

    def load(self, plan):
        if self._settings.get("crash"):
            os.abort()
        self._taken, self._hoard, self._cores, self._stepper = 0, [], 0, None
        if "step_seconds" in self._settings:
            self._stepper = Stepper(self._emit, self._settings["step_seconds"])
            self.submit, self.abort, self.stats = (
                self._stepper.submit,
                self._stepper.abort,
                self._stepper.stats,
            )
        resumes = self._settings.get("resumes", self.resumes) and not self._stepper
        self.supports = frozenset([features.RESUMING] * resumes)

    async def warm_up(self):
        while Path(self._settings.get("wait_while", "")).is_file():
            heartbeat.beat()
            await asyncio.sleep(0.05)

    def check(self, request):
        """It refuses nothing."""

    async def count(self, request):
        if request.messages[-1].parts[-1] == "Poison.":
            os.abort()
        return TokenCount(1)

    async def prepare(self, request):
        return request

    def submit(self, request_id, request):
        self._taken += 1
        super().submit(request_id, request)

    def stats(self):
        return super().stats() | {"taken": self._taken, "cores": self._cores}

    def share_cores(self, count):
        self._cores = count

    async def generate(self, request):
        prompt = request.messages[-1].parts[-1]
        salt = self._settings.get("salt", "")  # which stands for other weights
        words = expected_text(salt + prompt, request.max_tokens or 10).split()
        if prompt == "By the seed.":  # so that each choice has its own text and length
            seed = request.sampling.seed
            words = expected_text(f"{salt}{seed}", 1 + seed * request.max_tokens).split()
        for _ in range(70 * (prompt == "Leak.")):
            self._hoard.append(b"x" * 20 * 2**20)
            heartbeat.beat()
            await asyncio.sleep(0)
        if prompt == "Lose a thread.":
            threading.Thread(target=lambda: {}["the cause"]).start()
        if prompt == "Fork.":
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
        for _ in range(30 * (prompt == "Slowly.")):  # six seconds of work before the first token
            await asyncio.sleep(0.2)
            heartbeat.beat()
        for index in range(len(request.generated), len(words)):
            await asyncio.sleep(0.02)
            if index == 3 and prompt == "Poison.":
                print("Last words.", flush=True)
                os.abort()
            if index == 3 and prompt == "Deadlock." and not request.generated:
                await asyncio.to_thread(threading.Event().wait)
            token = Token(int(words[index]))
            yield Delta(f"{token.id} ", (token,), (token,))
        yield Finished("length", 1, 0, 0, len(words))


class Stepper:
    """A first token at once, and then one for every request at each step, from a thread of its own.

    A token reads `position@time`, so that a client on this machine can tell how long it was on its way.
    """

    def __init__(self, emit, step_seconds):
        self._emit, self._step_seconds, self._answers = emit, step_seconds, {}
        threading.Thread(target=self._keep_stepping, daemon=True).start()

    def submit(self, request_id, request):
        answer = self._events(request.id, request.max_tokens)
        self._emit(next(answer))
        self._answers[request.id] = answer

    def abort(self, request_id):
        self._answers.pop(request_id, None)

    def stats(self):
        return {"requests": len(self._answers)}

    def _events(self, request_id, count):
        for index in range(count):
            token = Token(index)
            events = [(request_id, Delta(f"{index}@{time.monotonic():.5f} ", (token,), (token,)))]
            if index == count - 1:
                events.append((request_id, Finished("length", 1, 0, 0, count)))
            yield events
        self.abort(request_id)

    def _keep_stepping(self):
        due = time.monotonic()
        while True:
            due += self._step_seconds
            time.sleep(max(0, due - time.monotonic()))
            heartbeat.beat()
            if events := [event for answer in list(self._answers.values()) for event in next(answer, ())]:
                self._emit(events)
