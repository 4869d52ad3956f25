"""The one decoder: Llama's block, with optional biases, QK norm and multimodal RoPE, over packed tokens."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch.nn.functional import silu

from vlplat.backends import hardware
from vlplat.backends.native.attention import PagedAttention
from vlplat.backends.native.kernels import Function, Kernels
from vlplat.models.native_model import DecoderSpec, NativeModel


@dataclass(frozen=True)
class Batch:
    token_ids: torch.Tensor
    positions: torch.Tensor  # [tokens, 3]: time, row and column, all equal for text
    attention: PagedAttention
    logit_rows: torch.Tensor
    image_rows: torch.Tensor | None = None
    image_features: torch.Tensor | None = None


class Layer:
    def __init__(self, spec: DecoderSpec, tensors: dict[str, torch.Tensor], kernels: Kernels) -> None:
        def fused(*names: str) -> Function:
            weight = torch.cat([tensors.pop(f"{name}.weight") for name in names])
            biases = [tensors[f"{name}.bias"] for name in names if f"{name}.bias" in tensors]
            return kernels.linear(weight, torch.cat(biases) if biases else None)

        # RoPE turns element i of a head with element i + head_dim / 2. Side by side, the two are one complex
        # number and the turn is one multiplication; queries and keys are reordered alike, so scores are kept.
        for name in [name for name in tensors if name.startswith(("self_attn.q_", "self_attn.k_"))]:
            halves = tensors[name].unflatten(0, (-1, 2, spec.head_dim // 2))
            tensors[name] = halves.transpose(1, 2).flatten(0, 2)

        self._spec = spec
        self._attention_norm = kernels.rms_norm(tensors["input_layernorm.weight"], spec.norm_eps)
        self._qkv = fused("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self._output = fused("self_attn.o_proj")
        self._mlp_norm = kernels.rms_norm(tensors["post_attention_layernorm.weight"], spec.norm_eps)
        self._gate_up = fused("mlp.gate_proj", "mlp.up_proj")
        self._down = fused("mlp.down_proj")
        self._qk_norm = None
        if "self_attn.q_norm.weight" in tensors:  # a row for each head, so that one call norms them all
            query, key = tensors["self_attn.q_norm.weight"], tensors["self_attn.k_norm.weight"]
            weight = torch.stack([query] * spec.heads + [key] * spec.kv_heads)
            self._qk_norm = kernels.rms_norm(weight, spec.norm_eps)

    def __call__(
        self, hidden: torch.Tensor, rotation: torch.Tensor, attention: PagedAttention, cache: torch.Tensor
    ) -> None:
        """Updates `hidden` in place."""
        spec = self._spec
        qkv = self._qkv(self._attention_norm(hidden)).view(hidden.shape[0], -1, spec.head_dim)
        queries_keys = qkv[:, : spec.heads + spec.kv_heads]
        turned = (self._qk_norm(queries_keys) if self._qk_norm else queries_keys).float()
        turned.view(torch.complex64).mul_(rotation)
        if turned is not queries_keys:
            queries_keys.copy_(turned)
        queries, keys_values = qkv.split_with_sizes((spec.heads, 2 * spec.kv_heads), 1)
        hidden += self._output(attention(queries, keys_values, cache))

        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, -1)
        hidden += self._down(silu(gate).mul_(up))


class Decoder:
    def __init__(self, model: NativeModel, kernels: Kernels) -> None:
        self.spec = spec = model.spec
        self.device, self.dtype = model.embedding.device, model.embedding.dtype
        self._embedding = model.embedding
        self._final_norm = kernels.rms_norm(model.final_norm, spec.norm_eps)
        self._frequencies = spec.rope_frequencies.to(self.device, torch.float32)
        self._axes = torch.tensor(spec.rope_axes, device=self.device)
        # Packing a matrix uses one core, so a few are packed at once.
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1), "load", hardware.use_one_core) as pool:
            head = pool.submit(kernels.linear, model.head)
            self._layers = list(
                pool.map(lambda i: Layer(spec, model.read_layer(i), kernels), range(spec.layers))
            )
            self._head = head.result()

    @property
    def token_bytes(self) -> int:
        """What one token takes in the KV cache."""
        return self.spec.layers * 2 * self.spec.kv_heads * self.spec.head_dim * self.dtype.itemsize

    def new_cache(self, slots: int) -> list[torch.Tensor]:
        """Left unwritten, so that the host commits a page only when it is first used."""
        shape = (slots, 2 * self.spec.kv_heads, self.spec.head_dim)
        return [torch.empty(shape, device=self.device, dtype=self.dtype) for _ in self._layers]

    def __call__(self, batch: Batch, caches: list[torch.Tensor]) -> torch.Tensor:
        hidden = self._embedding[batch.token_ids]
        later_features: list[torch.Tensor] = []
        if batch.image_features is not None:
            hidden[batch.image_rows], *later_features = batch.image_features.split(hidden.shape[1], dim=-1)
        rotation = self._rotation(batch.positions)
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            layer(hidden, rotation, batch.attention, cache)
            if index < len(later_features):
                hidden[batch.image_rows] += later_features[index]
        if not len(batch.logit_rows):
            return hidden[:0]
        return self._head(self._final_norm(hidden[batch.logit_rows]))

    def _rotation(self, positions: torch.Tensor) -> torch.Tensor:
        angles = (positions[:, self._axes].float() * self._frequencies)[:, None]
        return torch.complex(angles.cos(), angles.sin()) * self.spec.rope_scale
