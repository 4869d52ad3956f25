"""The options of a launch. The API's validation, the CLI's flags and the dashboard's form come from here.

It does not import pydantic, which would slow `vlplat --help`. `LaunchOptions` inherits these fields.
"""

from dataclasses import Field, field
from pathlib import Path
from typing import Any, Literal

from vlplat.protocol.limits import ENLARGED_PIXELS, FRAMES

Quantize = Literal["int8", "int4"]
Task = Literal["chat", "embed", "rerank"]

# The sampling settings that a launch can give defaults for, at the values that leave the logits as they are.
NEUTRAL_SAMPLING = {
    **{"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0},
    **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
}
# Those that only a model which writes answers has a use for.
OF_ANSWERS = ("system", *NEUTRAL_SAMPLING, "max_tokens")
# Those that say something of one checkpoint, and so do not pass to another in an update.
OF_A_CHECKPOINT = ("revision", "lora", "processor", "chat_template", "device_map", "trust_remote_code")
_DEFAULT = "For requests that do not say."


def _option(default: object, description: str, **settings: object) -> Any:
    """Settings are those of pydantic's `Field`, and the CLI's `flag`, `metavar` and `cli_type`."""
    return field(default=default, metadata={"description": description, **settings})


class LaunchFields:
    revision: str | None = _option(
        None, "A branch, a tag or a commit of the model's repository.", max_length=200
    )
    lora: str | None = _option(
        None, "A LoRA adapter to apply.", min_length=1, max_length=4096, metavar="PATH_OR_HUB_ID"
    )
    processor: str | None = _option(
        None,
        "A model whose tokenizer, image processor and template stand in for any that are missing.",
        min_length=1,
        max_length=4096,
        metavar="REF",
    )
    task: Literal["auto", "chat", "embed", "rerank"] = _option(
        "auto", "auto, chat, embed or rerank: what the model was trained for."
    )
    backend: str = _option("auto", "auto, native, transformers, remote-code, vllm or llamacpp.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _option(
        "auto", "auto, float32, bfloat16 or float16. On a CPU, auto rounds for speed, and float32 does not."
    )
    quantize: Quantize | None = _option(None, "Round the weights as they load: int8 or int4.")
    devices: str = _option("auto", "auto, cpu, mps, or the GPUs that it may use: cuda:0,cuda:1.")
    device_map: dict[str, str | int] | None = _option(
        None, "JSON that gives each module a device.", max_length=10_000, metavar="FILE", cli_type=Path
    )
    cpu_spill: bool = _option(False, "Run on the CPU the layers that no GPU holds.")
    context: int | None = _option(None, "The most tokens in a prompt and its answer.", ge=16)
    kv_cache: int | None = _option(None, "The KV pool's size, like 4GiB.", gt=0, metavar="SIZE", cli_type=str)
    gpu_fraction: float | None = _option(
        None,
        "The share of each GPU's memory to take, like 0.9. The KV pool fills it.",
        gt=0,
        le=1,
        metavar="SHARE",
    )
    max_running: int | None = _option(None, "The most requests that a replica runs at once.", ge=1)
    max_image_tokens: int | None = _option(None, "Tokens shared by a request's images.", gt=0)
    speculate: Literal["auto", "off"] = _option(
        "auto", "auto or off: whether the native backend checks several drafted tokens in one step."
    )
    max_queue: int = _option(512, "Requests that a replica takes, running and waiting.", ge=1)
    idle_timeout: float | None = _option(
        None, "Unload it when idle this long.", gt=0, allow_inf_nan=False, metavar="SECONDS"
    )
    aliases: tuple[str, ...] = _option(
        (), "Another name that requests may use; repeatable.", max_length=64, flag="--alias", metavar="NAME"
    )
    system: str | None = _option(
        None, "A system prompt for chats that have none.", min_length=1, max_length=1_000_000, metavar="TEXT"
    )
    temperature: float | None = _option(None, _DEFAULT, ge=0, le=2)
    top_p: float | None = _option(None, _DEFAULT, ge=0, le=1)
    top_k: int | None = _option(None, _DEFAULT, ge=-1, lt=2**31)
    min_p: float | None = _option(None, _DEFAULT, ge=0, le=1)
    repetition_penalty: float | None = _option(None, _DEFAULT, ge=0.01, le=100)
    presence_penalty: float | None = _option(None, _DEFAULT, ge=-2, le=2)
    frequency_penalty: float | None = _option(None, _DEFAULT, ge=-2, le=2)
    max_tokens: int | None = _option(None, "The most tokens in any answer.", ge=1, lt=2**31)
    min_pixels: int | None = _option(
        None, "Enlarge smaller images that set no bound.", ge=0, le=ENLARGED_PIXELS
    )
    max_pixels: int | None = _option(None, "Shrink larger images that set no bound.", ge=1)
    fps: float | None = _option(None, "Frames a second, for videos that do not say.", ge=0.001, le=1000)
    nframes: int | None = _option(None, "The most frames, for videos that do not say.", ge=1, le=FRAMES)
    max_images: int | None = _option(None, "The most images and documents in a request.", ge=0)
    max_videos: int | None = _option(None, "The most videos in a request.", ge=0)
    chat_template: str | None = _option(
        None,
        "A Jinja template to replace the model's.",
        min_length=1,
        max_length=1_000_000,
        metavar="FILE",
        cli_type=Path,  # the API takes its text
    )
    trust_remote_code: bool = _option(False, "Let the checkpoint's own Python run.")
    pins: tuple[str, ...] = _option(
        (), "A package for that code, or for vLLM.", flag="--pin", metavar="REQUIREMENT"
    )
    remote_python: str | None = _option(None, "The Python for that code, like 3.10.", metavar="VERSION")
    tp: int | None = _option(
        None, "GPUs that share each layer. 1 splits a model by whole layers only.", ge=1, le=64, metavar="N"
    )
    engine_python: str | None = _option(
        None, "A Python that already has vLLM.", min_length=1, max_length=4096, metavar="PATH"
    )
    engine_args: tuple[str, ...] = _option(
        (),
        "An option for vLLM or llama.cpp; repeatable.",
        max_length=256,
        flag="--engine-arg",
        metavar="--NAME[=VALUE]",
    )


OPTIONS: dict[str, Field[Any]] = {name: vars(LaunchFields)[name] for name in LaunchFields.__annotations__}


def flag_of(name: str) -> str:
    return str(OPTIONS[name].metadata.get("flag") or f"--{name.replace('_', '-')}")
