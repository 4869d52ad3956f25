"""The compiled attention of a vision encoder, and the way into transformers' towers."""

from collections.abc import Callable
from ctypes import byref
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from vlplat.backends.native.cpu.library import FullAttentionFields, Library, StridedFields

_CHUNK = 128  # as in formats.h


@dataclass(frozen=True)
class FullAttention:
    """From [images, heads, tokens, size], for tensors that `_suits`, to [images, tokens, heads, size]."""

    library: Library
    rounds: bool  # both products, to 16 bits

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> torch.Tensor:
        (images, heads, count, size), key_count = queries.shape, keys.shape[2]
        output = queries.new_empty(images, count, heads, size)
        packed = queries.new_empty(
            images * heads, key_count + -key_count % _CHUNK, 2 * size + -size % self.library.panel
        )
        tensors = (
            StridedFields(t.data_ptr(), *t.stride()[:3])
            for t in (queries, keys, values, output.transpose(1, 2))
        )
        sizes = images, heads, count, key_count, size
        rounds = self.rounds and min(count, key_count) >= _CHUNK  # for fewer, rounding takes what it saves
        fields = FullAttentionFields(*tensors, *sizes, rounds, scale, packed.data_ptr())
        self.library.attend_fully(byref(fields), torch.get_num_threads())
        return output

    def if_suited(
        self,
        otherwise: Callable[[torch.Tensor, torch.Tensor, torch.Tensor, float], torch.Tensor],
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        return (self if _suits(queries, keys, values) else otherwise)(queries, keys, values, scale)

    def install(self, encoder: torch.nn.Module) -> None:
        name = f"vlplat_{self.library.variant.replace('-', '_')}_{'rounding' if self.rounds else 'exact'}"
        AttentionInterface.register(name, partial(_attention, self))
        AttentionMaskInterface.register(name, sdpa_mask)  # or transformers would drop the masks
        for module in encoder.modules():
            config = getattr(module, "config", None)
            is_attention = hasattr(module, "is_causal") and isinstance(config, PreTrainedConfig)
            if is_attention and config is not None and config._attn_implementation == "sdpa":
                config._attn_implementation = name


def _attention(
    attend: FullAttention,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> Any:
    is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    if (
        attention_mask is not None
        or is_causal
        or options.get("position_bias") is not None
        or not _suits(query, key, value)
    ):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return attend(query, key, value, options.get("scaling") or query.shape[-1] ** -0.5), None


def _suits(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    plain = all(
        t.is_cpu and t.dtype == torch.float32 and t.stride(-1) == 1 and t.numel() for t in (query, key, value)
    )
    alike = key.shape == value.shape and query.shape[:2] + query.shape[3:] == key.shape[:2] + key.shape[3:]
    return plain and alike and query.shape[3] % 4 == 0 and query.shape[3] <= _CHUNK
