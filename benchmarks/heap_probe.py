"""The soak installs this as `sitecustomize`. At a signal, a process notes how much of its memory is in use.

Resident memory also rises as a heap fragments. These two figures rise only while something is kept.
"""

import ctypes
import gc
import os
import signal
import sys
from pathlib import Path

SIGNAL = signal.SIGRTMIN + 3


class MallocInfo(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


def note_heap(*_):
    gc.collect()
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = MallocInfo
    info, draft = mallinfo(), Path(__file__).with_name(f"{os.getpid()}.new")
    draft.write_text(f"{sys.getallocatedblocks()} {info.uordblks + info.hblkhd}")
    draft.replace(draft.with_suffix(".heap"))


if __name__ == "sitecustomize":
    signal.signal(SIGNAL, note_heap)
