"""Attention over packed images or windows: one call on a GPU, and elsewhere one for those of a length."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from vlplat.backends.native.cpu.kernels import CpuKernels
from vlplat.backends.native.cuda.kernels import CudaKernels
from vlplat.backends.native.layers.kernels import Kernels
from vlplat.backends.native.upload import upload
from vlplat.models.vision.operations import PackedAttention, PackedLengths

_FLASH_CAPABILITY = (8, 0)
_RUN_TOKENS = 512  # of the short sequences that share a call, so that their keys stay in a CPU's cache
_CHECKED_LENGTHS = (64, 4, 197, 48, 64, 1, 300)

# From [sequences, heads, tokens, head_dim] to [sequences, tokens, heads, head_dim].
_Dense = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def choose_attention(kernels: Kernels, head_dim: int) -> PackedAttention:
    if isinstance(kernels, CudaKernels):
        make = partial(checked_attention, head_dim, kernels.device, kernels.dtype)
        return kernels.checked("variable-length attention", make) or attend_in_runs
    if isinstance(kernels, CpuKernels):
        return partial(attend_in_runs, dense=partial(kernels.full_attention.if_suited, _sdpa))
    return attend_in_runs


def flash_attention(
    queries: Tensor, keys: Tensor, values: Tensor, lengths: PackedLengths, scale: float
) -> Tensor:
    """Not `torch.nn.attention.varlen`, which on an H100 takes cuDNN, and that plans for each new shape."""
    edges, longest = lengths.cu_seqlens, lengths.longest
    output: Tensor = torch.ops.aten._flash_attention_forward.default(
        queries, keys, values, edges, edges, longest, longest, 0.0, False, False, scale=scale
    )[0]
    return output


def efficient_attention(
    queries: Tensor, keys: Tensor, values: Tensor, lengths: PackedLengths, scale: float
) -> Tensor:
    """For float32, and for GPUs that are too old for the other."""
    edges, longest = lengths.cu_seqlens, lengths.longest
    output: Tensor = torch.ops.aten._efficient_attention_forward.default(
        queries[None], keys[None], values[None], None, edges, edges, longest, longest, 0.0, 0, scale=scale
    )[0]
    return output[0]


def checked_attention(head_dim: int, device: torch.device, dtype: torch.dtype) -> PackedAttention:
    has_flash = dtype.itemsize == 2 and torch.cuda.get_device_capability(device) >= _FLASH_CAPABILITY
    attend = flash_attention if has_flash else efficient_attention
    check(attend, head_dim, device, dtype)
    return attend


def check(attend: PackedAttention, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
    """On views of one tensor, as a fused projection gives them."""
    shape = sum(_CHECKED_LENGTHS), 3, 2, head_dim
    qkv = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    lengths, scale = PackedLengths.of(_CHECKED_LENGTHS, partial(upload, device=device)), 1.5 * head_dim**-0.5
    queries, keys, values = qkv.float().unbind(1)
    expected = attend_in_runs(queries, keys, values, lengths, scale)
    queries, keys, values = qkv.to(device).unbind(1)
    output = attend(queries, keys, values, lengths, scale).cpu().float()
    torch.testing.assert_close(output, expected, atol=0.04 if dtype == torch.bfloat16 else 0.005, rtol=0)


def _sdpa(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    return functional.scaled_dot_product_attention(queries, keys, values, scale=scale).transpose(1, 2)


def attend_in_runs(
    queries: Tensor, keys: Tensor, values: Tensor, lengths: PackedLengths, scale: float, dense: _Dense = _sdpa
) -> Tensor:
    outputs, start = [], 0
    for length, alike in groupby(lengths.lengths):
        end, step = start + length * len(list(alike)), max(1, _RUN_TOKENS // length) * length
        for at in range(start, end, step):
            run = slice(at, min(at + step, end))
            q, k, v = (
                part[run].unflatten(0, (-1, length)).transpose(1, 2) for part in (queries, keys, values)
            )
            outputs.append(dense(q, k, v, scale).flatten(0, 1))
        start = end
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
