"""Writing a checkpoint in AWQ or GPTQ, beside a twin with the same weights in floating point."""

import re
import shutil

import numpy as np
import torch
from safetensors.torch import save_file

from tests.support.original import change_json, save_pickles
from vlplat.models.checkpoint import Checkpoint
from vlplat.models.weights.files import WeightFiles

DECODER_LINEARS = r"^(?!.*(vision|visual)).*\.(layers|h)\.\d+\..*weight$"


def read_tensors(folder):
    files = WeightFiles(Checkpoint(folder))
    return {name: files.read(name) for name in files.shapes}


def copy_with(source, folder, tensors, pickled=False):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.bin*", "*.safetensors*"))
    if pickled:
        save_pickles(folder, tensors, 2)
    else:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _pack(values, order=range(8)):
    """Along the last axis: nibble i of a word takes value `order[i]` of its eight."""
    eights = values.numpy().astype(np.uint32).reshape(len(values), -1, 8)
    words = sum(eights[..., source] << np.uint32(4 * nibble) for nibble, source in enumerate(order))
    return torch.from_numpy(words.view(np.int32)).contiguous()


def _quantize(weight, layout, group_size, act_order, seed):
    matrix = weight.float().T
    size = len(matrix) if group_size < 0 else group_size
    group_of = torch.arange(len(matrix)) // size
    if act_order:
        group_of = group_of[torch.randperm(len(matrix), generator=torch.Generator().manual_seed(seed))]
    groups = [matrix[group_of == group] for group in range(int(group_of.max()) + 1)]
    scales = torch.stack([(rows.amax(0) - rows.amin(0)) / 15 for rows in groups]).half()
    zeros = (torch.stack([-rows.amin(0) for rows in groups]) / scales).round().clamp(0, 15).long()
    codes = (matrix / scales[group_of] + zeros[group_of]).round().clamp(0, 15).long()
    twin = ((codes - zeros[group_of]) * scales[group_of].float()).T.contiguous()
    if layout == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return twin, {"qweight": _pack(codes, order), "qzeros": _pack(zeros, order), "scales": scales}
    packed = {"qweight": _pack(codes.T).T.contiguous(), "qzeros": _pack((zeros - int(layout == "gptq")) % 16)}
    return twin, packed | {"scales": scales, "g_idx": group_of.int()}


def quantize(source, root, layout, group_size=32, act_order=False, linears=DECODER_LINEARS, pickled=False):
    """Returns the quantised folder, whose config says nothing of it yet, and the twin's."""
    packed, twin = {}, read_tensors(source)
    for seed, (name, tensor) in enumerate(list(twin.items())):
        if tensor.dim() != 2 or not re.search(linears, name):
            packed[name] = tensor
            continue
        seed = seed if act_order == "each its own" else 0
        twin[name], parts = _quantize(tensor, layout, group_size, act_order, seed)
        packed |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
        if layout == "gptq":  # as AutoGPTQ does
            packed.setdefault(
                name.removesuffix("weight") + "bias", torch.zeros(len(tensor), dtype=torch.half)
            )
    return copy_with(source, root / "packed", packed, pickled), copy_with(source, root / "twin", twin)


def state_scheme(folder, section=None, **stated):
    change_json(
        folder / "config.json", lambda c: (c[section] if section else c).update(quantization_config=stated)
    )
