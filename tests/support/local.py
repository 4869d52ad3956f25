"""A backend in the test's own process, and transformers' `generate` to hold it against."""

import asyncio
import functools
import gc
import io
import itertools
import queue
import types
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from vlplat.backends import ModelConfig
from vlplat.backends.selection import create_backend
from vlplat.cluster.worker.devices import survey_devices
from vlplat.models.checkpoint import Checkpoint
from vlplat.models.registry import load_registry
from vlplat.placement.planner import make_plan
from vlplat.protocol.chat import ChatRequest, Delta, Failed, Message, Sampling
from vlplat.protocol.errors import launch_error
from vlplat.protocol.media import ImagePart
from vlplat.protocol.models import LaunchOptions

_ids = itertools.count()


@functools.cache
def prompt_builder_of(folder, template=None):
    checkpoint = Checkpoint(folder)
    return load_registry().family_of(checkpoint.config).prompt_builder(checkpoint, template)


def says(*parts, role="user", low_detail=False):
    def image(data):
        return ImagePart.of(data, low_detail, f"image {next(_ids)}")

    return Message(role, tuple(image(part) if isinstance(part, bytes) else part for part in parts))


def request(*messages, **fields):
    defaults = {"sampling": Sampling(temperature=0), "max_tokens": 12, "ignore_eos": True, "top_logprobs": 0}
    return ChatRequest(f"request-{next(_ids)}", messages, **defaults | fields)


def rendered(prompt_builder, *messages, **fields):
    return prompt_builder.render(request(*messages, **fields))[0]


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    end: object = None

    def take(self, event):
        if isinstance(event, Delta):
            self.tokens += event.tokens
            self.text += event.text
            self.reasoning += event.reasoning
            self.calls += event.calls
        else:
            self.end = event

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def logprobs(self):
        return [token.logprob for token in self.tokens]


class LocalModel:
    def __init__(self, folder, parts=None, **options):
        self.events = queue.SimpleQueue()
        options = {"devices": "cpu"} | options
        exact = {"dtype": "float32"} if options["devices"] == "cpu" else {}  # as the oracle is
        options = LaunchOptions(**exact | options)
        self.backend = create_backend(ModelConfig(folder, options, parts=parts))
        self.plan = make_plan(self.backend.footprint, survey_devices().devices, options)
        if self.plan.refusal:
            raise launch_error(self.plan.refusal)
        self.loaded = self.backend.start(self.plan, self.events.put)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.backend.close()
        self.backend.inputs.close()

    def prepare(self, chat):
        self.backend.check(chat)
        return asyncio.run(self.backend.prepare(chat))

    def submit(self, chat):
        self.backend.submit(chat.id, self.prepare(chat))

    def collect(self, *requests):
        results = defaultdict(Result)
        while not all(results[chat.id].end for chat in requests):
            for request_id, event in self.events.get(timeout=300):
                results[request_id].take(event)
        return [results[chat.id] for chat in requests]

    def together(self, *requests):
        for job in [self.prepare(chat) for chat in requests]:
            self.backend.submit(job.id, job)
        return self.collect(*requests)

    def run(self, chat):
        """Its events, as they came."""

        async def events(job):
            return [event async for event in self.backend.generate(job)]

        return asyncio.run(events(self.prepare(chat)))

    def ask(self, *messages, **fields):
        [result] = self.together(request(*messages, **fields))
        if isinstance(result.end, Failed):
            raise result.end.error
        return result


@dataclass
class Expected:
    prompt_tokens: int
    ids: list
    logprobs: list


class Oracle:
    """Nothing of vlplat's: the checkpoint's processor and `generate`, as its model card shows them."""

    def __init__(self, folder):
        self.processor = AutoProcessor.from_pretrained(folder)
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.model.generation_config.eos_token_id = None

    def generate(self, messages, max_tokens=12, **options):
        def part(value):
            if isinstance(value, str):
                return {"type": "text", "text": value}
            return {"type": "image", "image": Image.open(io.BytesIO(value.data)).convert("RGB")}

        conversation = [
            {"role": message.role, "content": list(map(part, message.parts))} for message in messages
        ]
        inputs = self.processor.apply_chat_template(
            conversation, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        return self.continue_from(inputs, max_tokens, **options)

    def continue_from(self, inputs, max_tokens=12, **options):
        output = self.model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        length = inputs["input_ids"].shape[1]
        ids = output.sequences[0, length:].tolist()
        logprobs = [float(row[0].log_softmax(-1)[id_]) for row, id_ in zip(output.logits, ids, strict=True)]
        return Expected(length, ids, logprobs)


def assert_same(result, expected):
    """`expected` comes from the oracle, or from another model."""
    if isinstance(expected, Result):
        expected = Expected(expected.end.prompt_tokens, expected.ids, expected.logprobs)
    assert not isinstance(result.end, Failed), result.end
    assert result.end.prompt_tokens == expected.prompt_tokens
    assert result.ids == expected.ids
    torch.testing.assert_close(result.logprobs, expected.logprobs, atol=2e-3, rtol=0)


def bytes_held(root):
    """Of every tensor that can be reached from `root`."""
    storages, seen, pending = {}, set(), [root]
    while pending:
        item = pending.pop()
        if torch.is_tensor(item):
            storage = item.untyped_storage()
            storages[storage.data_ptr() or storage._cdata] = storage.nbytes()  # a meta tensor has no address
        elif id(item) not in seen and not isinstance(item, type | types.ModuleType):
            seen.add(id(item))
            pending += gc.get_referents(item.__closure__ if isinstance(item, types.FunctionType) else item)
    return sum(storages.values())
