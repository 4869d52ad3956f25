"""A checkpoint's weight files, safetensors or pickle: every tensor's shape at once, its data when asked."""

import json
import pickle
import threading
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from vlplat.models.checkpoint import Checkpoint, missing_weights, name_some, preview_size
from vlplat.models.weights.low_rank import ReadLowRank
from vlplat.protocol.errors import VlplatError, launch_error

Shape = tuple[int, ...]

# Buffers that older versions of transformers saved, and that follow from the config.
_DERIVED = (".inv_freq", ".masked_bias")

# Some releases of transformers saved Qwen3.5 with these prefixes, and many fine-tunes have them.
MISTAKEN_PREFIXES = {
    "model.language_model.language_model.language_model.": "model.language_model.",
    "model.language_model.visual.": "model.visual.",
}

_MAPPED_BYTES = 128 * 2**20  # pages that were read stay resident until their shard is unmapped
_LONG_HEADER = 1000  # tensors


class WeightFiles:
    """Thread-safe. At most one pickle shard is open, and no tensor that `read` returns keeps it alive.

    It has no tensors where a file is absent, as in a folder that is only planned for, or a pickle's preview.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.shapes: dict[str, Shape] = {}
        self.in_float32: set[str] = set()
        self.computed: set[str] = set()  # as they are read, by an adapter
        self.low_ranks: dict[str, ReadLowRank] = {}  # an adapter's, by the quantised layer's name
        self._places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        self._lock = threading.Lock()
        self._open: tuple[Path, dict[str, torch.Tensor]] | None = None
        self._bytes_read = 0
        self._mapped: dict[int, tuple[dict[Path, Any], int]] = {}  # each thread's shards, and the bytes read
        self._long_headers: set[Path] = set()
        paths = checkpoint.weight_files()
        present = all(p.is_file() and (p.suffix == ".safetensors" or preview_size(p) is None) for p in paths)
        self.sixteen_bit = present or "float32" not in map(checkpoint.config.get, ("dtype", "torch_dtype"))
        for path in paths if present else ():
            if len(headers := _read_headers(path)) >= _LONG_HEADER:
                self._long_headers.add(path)
            for stored, (shape, is_float32) in headers.items():
                name = _corrected(stored)
                self.sixteen_bit &= not (is_float32 and len(shape) == 2 and name.endswith("weight"))
                self.in_float32 |= {name} if is_float32 else set()
                if not name.endswith(_DERIVED):
                    self.shapes[name], self._places[name] = shape, (path, stored)

    def read(self, name: str, part: tuple[int | slice, ...] = ()) -> torch.Tensor:
        """`part` indexes the tensor, and the rest of it is not read."""
        path, name = self._places[name]
        if path.suffix == ".safetensors":
            return self._read_safetensors(path, name, part)
        with self._lock:
            if self._open is None or self._open[0] != path:
                self._open = None  # freed before the next is read
                self._open, self._bytes_read = (path, _unpickle(path, "cpu")), 0
            tensor = self._open[1][name][part].clone(memory_format=torch.contiguous_format)
            self._bytes_read += tensor.nbytes
            if self._bytes_read > _MAPPED_BYTES and zipfile.is_zipfile(path):
                self._open = None
            return tensor

    def close(self) -> None:
        self._open = None
        self._mapped.clear()

    def _read_safetensors(self, path: Path, name: str, part: tuple[int | slice, ...]) -> torch.Tensor:
        """A mixture has tens of thousands of small tensors: to parse a header for each would take minutes.

        An expert's matrices can lie in different shards, so those with long headers stay open side by side.
        """
        files, done = self._mapped.pop(threading.get_ident(), ({}, 0))
        if path not in files:
            files = {own: file for own, file in files.items() if own in self._long_headers}
            files[path] = safe_open(path, framework="pt")
        mapped: torch.Tensor = files[path].get_tensor(name)[part]
        if (done := done + _bytes_spanned(mapped)) < _MAPPED_BYTES // (2 if self._long_headers else 8):
            self._mapped[threading.get_ident()] = files, done
        return mapped.clone(memory_format=torch.contiguous_format)


def _bytes_spanned(view: torch.Tensor) -> int:
    """Some columns of a matrix lie on all of its pages."""
    return max(view.nbytes, len(view) * view.stride(0) * view.itemsize if view.dim() else 0)


def _corrected(name: str) -> str:
    for mistaken, usual in MISTAKEN_PREFIXES.items():
        if name.startswith(mistaken):
            return usual + name.removeprefix(mistaken)
    return name


def check_shapes(stored: Mapping[str, Shape], expected: Mapping[str, Shape]) -> None:
    """A tensor left over means a different model, whose answers would be wrong without any error."""
    if missing := [name for name in expected if name not in stored]:
        raise missing_weights(missing)
    if wrong := [name for name, shape in expected.items() if stored[name] != shape]:
        raise launch_error(
            f"The weights {name_some(wrong)} differ in shape from what config.json describes: the first is "
            f"{list(stored[wrong[0]])}, not {list(expected[wrong[0]])}. Check that the two belong together."
        )
    if unknown := [name for name in stored if name not in expected]:
        raise launch_error(
            f"The weights {name_some(unknown)} are no part of the model that config.json describes. Merge "
            "any adapter into it; if its own Python adds them, launch it with --backend remote-code."
        )


def _read_headers(path: Path) -> dict[str, tuple[Shape, bool]]:
    """Each tensor's shape, and whether it is in float32."""
    if path.suffix != ".safetensors":
        return {
            name: (tuple(t.shape), t.dtype == torch.float32) for name, t in _unpickle(path, "meta").items()
        }
    if (size := preview_size(path)) is not None:
        return _read_preview(path, size)
    try:
        with safe_open(path, framework="pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            return {
                name: (tuple(part.get_shape()), part.get_dtype() == "F32") for name, part in slices.items()
            }
    except SafetensorError as error:
        raise _damaged(path, error) from error


def _read_preview(path: Path, size: int) -> dict[str, tuple[Shape, bool]]:
    """safetensors' own reader refuses a header that has no data behind it."""
    try:
        tensors = json.loads((header := path.read_bytes())[8:])
        tensors.pop("__metadata__", None)
        if len(header) + max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0) != size:
            raise ValueError("its size is not what its header says")
        return {name: (tuple(tensor["shape"]), tensor["dtype"] == "F32") for name, tensor in tensors.items()}
    except (ValueError, LookupError) as error:
        raise _damaged(path, error) from error


def _unpickle(path: Path, device: str) -> dict[str, torch.Tensor]:
    try:
        mapped = device != "meta" and zipfile.is_zipfile(path)  # torch's oldest format cannot be mapped
        content = torch.load(path, map_location=device, weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        raise launch_error(
            f"{path} is damaged, older than PyTorch 1.6, or holds more than tensors: loading it in full "
            "could run any code. Fetch it again, or convert it to safetensors on a machine where you "
            "trust it."
        ) from error
    except (RuntimeError, EOFError, OSError, ValueError, LookupError) as error:
        raise _damaged(path, error) from error
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise launch_error(f"{path} is not a mapping of names to tensors. Save the model's state dict there.")
    return content


def _damaged(path: Path, error: Exception) -> VlplatError:
    return launch_error(
        f"{path} cannot be read ({type(error).__name__}: {error}). It may be cut short, or a Git LFS "
        "pointer. Fetch it again."
    )
