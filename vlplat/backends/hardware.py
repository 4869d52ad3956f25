"""A replica's threads, and what it does when a device's memory runs out."""

import os
import threading

import torch

from vlplat import system
from vlplat.protocol.errors import VlplatError, as_error

_IS_COUNT_FIXED = bool(os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"))
# torch reads those variables, but no cgroup.
_COMPUTE_THREADS = (
    torch.get_num_threads() if _IS_COUNT_FIXED else min(torch.get_num_threads(), system.usable_cores())
)
_EXHAUSTED = (
    "out of memory",
    "can't allocate memory",
    "Cannot allocate memory",
    "not enough memory",
    "ALLOC_FAILED",
)

_share = _COMPUTE_THREADS
_this_thread = threading.local()


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception of its own."""
    said = isinstance(error, RuntimeError | OSError) and any(words in str(error) for words in _EXHAUSTED)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def describe_failure(error: Exception, doing: str) -> VlplatError:
    if not is_out_of_memory(error):
        return as_error(error, doing)
    cause = f"{type(error).__name__}: {str(error).partition('. Of the')[0][:200]}"
    return VlplatError(
        f"{doing} ran out of memory ({cause}). Send smaller images or less text. If it recurs, another "
        "program may be using the device; or launch with a smaller --kv-cache.",
        500,
        "out_of_memory",
    )


def share_cores(count: int) -> None:
    """From any thread: the next `use_all_cores` takes so many, unless the operator has set a count."""
    global _share
    if not _IS_COUNT_FIXED:
        _share = max(1, min(count, _COMPUTE_THREADS))


def use_all_cores() -> None:
    """For the one thread that runs the model: all of this replica's share. Cheap enough for every step."""
    if getattr(_this_thread, "count", None) != _share:
        _set_threads(_share)


def use_one_core() -> None:
    """For every other thread: a second OpenMP team makes the model's own sleep between operators."""
    _set_threads(1)


def _set_threads(count: int) -> None:
    torch.get_num_threads()  # or torch would later reset this thread to the count last set by any other
    torch.set_num_threads(count)
    _this_thread.count = count
