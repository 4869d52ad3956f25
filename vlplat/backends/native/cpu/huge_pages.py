"""Weights side by side in huge pages, from which a core reads about 4% faster."""

import math
import mmap
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import torch

_STRETCH = 64 * 2**20  # its pages are committed as they are filled
_LINE = 64
_KERNEL_HAS_THEM = Path("/sys/kernel/mm/transparent_hugepage").is_dir()


class HugePages:
    """A stretch of memory is freed with the last tensor in it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # layers are packed on several threads
        self._rest = memoryview(b"")

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if not _KERNEL_HAS_THEM:
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(self._take(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)

    def contiguous(self, values: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.empty(values.shape, dtype or values.dtype).copy_(values)

    def _take(self, size: int) -> memoryview:
        if size > _STRETCH // 8:
            return _map(size)
        with self._lock:
            if size > len(self._rest):
                self._rest = _map(_STRETCH)
            taken, self._rest = self._rest[:size], self._rest[size + -size % _LINE :]
        return taken


def _map(size: int) -> memoryview:
    assert sys.platform == "linux"
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
