"""A stand-in for a checkpoint that is not downloaded, so that it is planned by the code that would load it.

It has the small files, and of each weight file the header alone.
"""

import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from vlplat.models import gguf
from vlplat.models.checkpoint import LONGEST_HEADER, PREVIEW_SIZES
from vlplat.models.hub.repository import RemoteFile
from vlplat.protocol import settings

_KEPT_SECONDS = 3600


def read_header(file: RemoteFile, read_start: Callable[[int], bytes]) -> bytes:
    """A pickle's table of contents is at its end, so it has none."""
    if file.name.endswith(".safetensors") and file.size >= 8:
        length = 8 + int.from_bytes(start := read_start(8), "little")
        return read_start(length) if length <= min(file.size, LONGEST_HEADER) else start
    if not gguf.has_suffix(file.name) or not file.size:
        return b""
    count = 2**16  # GGUF does not state its header's length
    while gguf.header_goes_on(data := read_start(min(count, file.size))):
        if count >= min(file.size, LONGEST_HEADER):
            break
        count *= 4
    return data


def write_preview(
    source: str, metadata: Iterable[Path], root: Path, headers: Mapping[RemoteFile, bytes]
) -> Path:
    """`metadata` are files under `root`. Each preview has a folder of its own, as another may be in use."""
    (previews := settings.previews()).mkdir(parents=True, exist_ok=True)
    for old in (old for old in previews.iterdir() if old.stat().st_mtime < time.time() - _KEPT_SECONDS):
        shutil.rmtree(old, ignore_errors=True)
    hint = source.partition("/")[2].partition(":")[0][:60]  # the planner reads the folder's name
    folder = Path(tempfile.mkdtemp(prefix=f"{hint}-", dir=previews))
    contents = {path.relative_to(root).as_posix(): path.read_bytes() for path in metadata}
    contents |= {file.name: header for file, header in headers.items()}
    contents[PREVIEW_SIZES] = json.dumps({file.name: file.size for file in headers}).encode()
    contents[settings.MADE_FROM] = json.dumps([str(root.resolve())]).encode()
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
