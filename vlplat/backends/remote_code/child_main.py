"""The child's side. It runs in the other environment: without vlplat, and on Python 3.9 or later.

It is told what to load, and reports. Then, for each request, it sends logits and is sent a token, until it
is told to abort or the checkpoint's code returns; its last message says which.
"""

from __future__ import annotations

import base64
import faulthandler
import json
import os
import queue
import runpy
import sys
import threading
import time
import traceback
from itertools import chain
from typing import Any


class Aborted(BaseException):
    """Not an Exception, which bundled code may catch."""


class Pipe:
    def __init__(self) -> None:
        # Bundled code prints, and may even ask questions, so the real pipes are moved out of its way.
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.launch = json.loads(self._input.readline())
        self.inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.aborted: str | None = None
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, **message: object) -> None:
        self._output.write(json.dumps(message).encode() + b"\n")
        self._output.flush()

    def _read(self) -> None:
        try:
            for line in self._input:
                message = json.loads(line)
                self.aborted = message.get("abort", self.aborted)
                self.inbox.put(message)
        finally:
            os._exit(0)


class Session:
    def __init__(self, pipe: Pipe) -> None:
        import torch
        import transformers.dynamic_module_utils

        # Asked whether to trust some code, old versions set an alarm that can go off in a later request.
        transformers.dynamic_module_utils.TIME_OUT_REMOTE_CODE = 0
        self._pipe, launch = pipe, pipe.launch
        self._told_at = 0.0
        self._driver = runpy.run_path(launch["driver"])
        self._request_id, self._steps, self._prompt_tokens = "", 0, 0
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(
            launch["folder"], trust_remote_code=True, use_fast=False
        )
        self._model, report = getattr(transformers, self._driver["AUTO_CLASS"]).from_pretrained(
            launch["folder"],
            trust_remote_code=True,
            device_map=launch["device_map"],
            torch_dtype=getattr(torch, launch["dtype"]),
            output_loading_info=True,
            **self._driver["load_options"](launch["dtype"]),
        )
        self._model.eval()
        for module in self._model.modules():
            for block in module if isinstance(module, torch.nn.ModuleList) else ():
                block.register_forward_pre_hook(self._stop_if_aborted)
        embedding = self._driver["language_model"](self._model).get_input_embeddings()
        embedding.register_forward_pre_hook(self._count_prompt)
        [device] = launch["device_map"].values()
        tensors = chain(self._model.named_parameters(), self._model.named_buffers())
        pipe.send(
            missing=sorted(report["missing_keys"]),
            unexpected=sorted(name for name in report["unexpected_keys"] if not name.endswith("inv_freq")),
            meta=[name for name, tensor in tensors if str(tensor.device) not in (device, f"{device}:0")],
            sample=self._tokenizer.decode(launch["sample"]),
            transformers=transformers.__version__,
        )

    def answer(self, request: dict[str, Any]) -> None:
        import torch
        from transformers import LogitsProcessorList

        self._request_id, self._steps, self._prompt_tokens = request["id"], 0, 0
        options = {
            "logits_processor": LogitsProcessorList([self._choose]),
            "max_new_tokens": request["max_tokens"] + 1,  # the replica ends it
            "repetition_penalty": 1.0,
            "do_sample": True,  # transformers-stream-generator has no greedy loop; one token is left anyway
            "num_beams": 1,
        }
        try:
            with torch.no_grad():
                self._driver["chat"](self._model, self._tokenizer, request, options)
        except Aborted:
            pass
        except Exception as error:  # noqa: BLE001 (the replica raises it)
            description = describe(error)
            if self._model.device.type == "cuda":  # after a sticky error this raises, and ends the replica
                torch.cuda.synchronize(self._model.device)
            self._pipe.send(error=description)
            return
        self._pipe.send(steps=self._steps)

    def _choose(self, _: Any, scores: Any) -> Any:
        logits = base64.b64encode(scores[0].float().cpu().numpy().tobytes()).decode()
        self._pipe.send(logits=logits, prompt_tokens=0 if self._steps else self._prompt_tokens)
        self._steps += 1
        while "token" not in (message := self._pipe.inbox.get()):
            if message.get("abort") == self._request_id:
                raise Aborted
        forced = scores.new_full(scores.shape, float("-inf"))
        forced[0, message["token"]] = 0
        return forced

    def _count_prompt(self, _: Any, inputs: Any) -> None:
        self._prompt_tokens = self._prompt_tokens or inputs[0].numel()

    def _stop_if_aborted(self, *_: Any) -> None:
        if time.monotonic() - self._told_at > 1:  # a long prompt is no hang
            self._told_at = time.monotonic()
            self._pipe.send(working=True)
        if self._pipe.aborted == self._request_id:
            raise Aborted


def describe(error: Exception) -> str:
    traceback.print_exc()
    return f"{type(error).__name__}: {error}"


def main() -> None:
    faulthandler.enable()
    pipe = Pipe()
    try:
        session = Session(pipe)
    except Exception as error:  # noqa: BLE001 (the replica raises it)
        pipe.send(error=describe(error))
        sys.exit(1)
    while True:
        if "question" in (message := pipe.inbox.get()):  # anything else is an abort that came late
            session.answer(message)


if __name__ == "__main__":
    main()
