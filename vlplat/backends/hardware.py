"""The device that a replica runs on: which, in what dtype, with how much memory and how many threads."""

import logging

import torch

from vlplat import system
from vlplat.protocol.errors import launch_error

logger = logging.getLogger(__name__)

_COMPUTE_THREADS = torch.get_num_threads()


def choose_device(asked: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if asked == "auto":
        cards = [torch.device(name) for name in present if name.startswith("cuda")]
        return max(cards, key=_room_on) if cards else torch.device(present[0])
    if asked not in present:
        raise launch_error(f"This machine has no {asked}. Give --devices one of: {', '.join(present)}.")
    return torch.device(asked)


def _room_on(card: torch.device) -> int:
    try:
        return free_memory(card)
    except RuntimeError as error:  # full, or held exclusively: another card may do
        logger.warning("%s cannot be used: %s", card, error)
        return 0


def choose_dtype(asked: str, device: torch.device) -> torch.dtype:
    if asked != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[asked]
    if device.type == "cpu":  # most processors emulate 16-bit arithmetic, several times slower
        return torch.float32
    old_card = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if old_card else torch.bfloat16


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return system.free_host_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def use_all_cores() -> None:
    """For the one thread that runs the model."""
    _set_threads(_COMPUTE_THREADS)


def use_one_core() -> None:
    """For every other thread: a second OpenMP team makes the model's own sleep between operators."""
    _set_threads(1)


def _set_threads(count: int) -> None:
    torch.get_num_threads()  # or torch would later reset this thread to the count last set by any other
    torch.set_num_threads(count)
