"""Devices, and the plan that puts a model on them."""

import re
from typing import Any, Literal

from pydantic import BaseModel

from vlplat.protocol.errors import VlplatError
from vlplat.protocol.sizes import parse_size

Dtype = Literal["float32", "bfloat16", "float16"]

HOST = "cpu"
DEVICE_NAME = r"cpu|mps|cuda:(0|[1-9][0-9]{0,3})"

# The modules of a device map, with one `layer(index)` for each of the decoder's layers.
VISION = "vision"  # the encoder and its projector
EMBEDDINGS = "embeddings"
HEAD = "head"  # with the final norm


def layer(index: int) -> str:
    return f"layers.{index}"


def devices_in(*places: str) -> list[str]:
    """Of a device map's values. Under tensor parallelism, each is a list like `cuda:0,cuda:1`."""
    return list(dict.fromkeys(device for place in places for device in place.split(",")))


class Device(BaseModel):
    name: str
    label: str = ""
    total_bytes: int
    free_bytes: int  # what a new model could have: other models' reservations are taken off
    has_bfloat16: bool = True
    has_float8: bool = True
    capability: tuple[int, int] | None = None  # CUDA's compute capability
    uuid: str | None = None
    cores: int = 0  # of the host, that this process may use
    models: dict[str, int] = {}  # the bytes that each has reserved


class DeviceUse(BaseModel):
    """One device's part in a plan."""

    name: str
    dtype: Dtype
    exact: bool = True  # if not, products may be taken in 16 or 8 bits, with float32 between them
    kv_cache_dtype: Dtype | None = None  # where our own engine keeps one here
    total_bytes: int
    free_bytes: int
    weights_bytes: int
    kv_cache_bytes: int
    vision_peak_bytes: int  # one image at the budget, in the encoder
    working_bytes: int  # a full step of the decoder, the image caches, and the process itself
    used_bytes: int
    headroom_bytes: int  # negative where it does not fit


class Remedy(BaseModel):
    """A change with which the planner has found that the launch fits."""

    text: str
    model: str | None = None
    options: dict[str, Any] = {}
    assume: str | None = None


class Plan(BaseModel):
    fits: bool
    family: str
    backend: str
    dtype: Dtype
    vision_dtype: Dtype | None = None  # None is that of its device
    weights_bytes: int
    device_map: dict[str, str]
    devices: list[DeviceUse]
    context_length: int
    kv_cache_tokens: int
    image_tokens: int  # of the largest image at the budget
    request_tokens: int  # of a request with one such image
    concurrent_requests: int
    # What the replica keeps to. The defaults stand for a server that does not say.
    max_running_requests: int = 256
    max_step_tokens: int = 256
    default_image_tokens: int = 4096  # one image's limit, where no budget is given
    feature_cache_bytes: int = 0
    pixel_cache_bytes: int = 256 * 2**20  # for preprocessed images that wait for the encoder
    preprocessed_images: int = 6  # at once, in the replica's own threads
    image_workers: int = 0  # processes that preprocess images; with none, the replica's own threads do
    encoder_patches: int = 0  # in one pass of the encoder; with 0 it takes one image, or one tile, at a time
    window_cache_tokens: int = 0  # for layers that see only their latest tokens
    state_slots: int = 0  # for recurrent layers: two for each running request, and the rest for snapshots
    ranks: list[str] = []  # each one's device, under tensor parallelism
    fitting_replicas: int = 1  # of those that were asked for; the rest of the plan is the first one's
    short_bytes: int = 0  # of memory, for one replica
    refusal: str | None = None
    remedies: list[Remedy] = []
    notices: list[str] = []


def parse_assumed(text: str) -> list[Device]:
    """Such as `cuda:0=24GiB,cuda:1=24GiB`."""
    devices: dict[str, Device] = {}
    for item in text.split(","):
        name, _, size = (part.strip() for part in item.partition("="))
        try:
            if not re.fullmatch(DEVICE_NAME, name) or name in devices:
                raise ValueError(f"{name[:40]!r} is not cpu, mps or cuda:N, or is given twice")
            devices[name] = Device(name=name, total_bytes=parse_size(size), free_bytes=parse_size(size))
        except ValueError as error:
            raise VlplatError(
                f"--assume cannot be read: {error}. An example is cuda:0=24GiB,cuda:1=24GiB.", param="assume"
            ) from None
    if len(devices) > 64:
        raise VlplatError("--assume names more than 64 devices. Give one machine's.", param="assume")
    return list(devices.values())
