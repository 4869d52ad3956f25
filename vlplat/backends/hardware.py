"""A replica's threads, and what it does when a device's memory runs out."""

import torch

from vlplat.protocol.errors import VlplatError, as_error

_COMPUTE_THREADS = torch.get_num_threads()
_EXHAUSTED = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception of its own."""
    said = isinstance(error, RuntimeError) and any(words in str(error) for words in _EXHAUSTED)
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


def use_all_cores() -> None:
    """For the one thread that runs the model."""
    _set_threads(_COMPUTE_THREADS)


def use_one_core() -> None:
    """For every other thread: a second OpenMP team makes the model's own sleep between operators."""
    _set_threads(1)


def _set_threads(count: int) -> None:
    torch.get_num_threads()  # or torch would later reset this thread to the count last set by any other
    torch.set_num_threads(count)
