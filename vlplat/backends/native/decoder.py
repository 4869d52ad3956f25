"""The one decoder: Llama's block, with optional biases, QK norm and multimodal RoPE, over packed tokens."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch.nn.functional import rms_norm, silu

from vlplat.backends import hardware
from vlplat.backends.native.attention import PagedAttention
from vlplat.backends.native.linear import Kernels, Linear
from vlplat.models.native_model import DecoderSpec, NativeModel

Rotation = tuple[torch.Tensor, torch.Tensor]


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
        def fused(*names: str) -> Linear:
            weight = torch.cat([tensors.pop(f"{name}.weight") for name in names])
            biases = [tensors[f"{name}.bias"] for name in names if f"{name}.bias" in tensors]
            return kernels.linear(weight, torch.cat(biases) if biases else None)

        self._spec = spec
        self._attention_norm = tensors["input_layernorm.weight"]
        self._qkv = fused("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self._output = fused("self_attn.o_proj")
        self._mlp_norm = tensors["post_attention_layernorm.weight"]
        self._gate_up = fused("mlp.gate_proj", "mlp.up_proj")
        self._down = fused("mlp.down_proj")
        self._qk_norm = None
        if "self_attn.q_norm.weight" in tensors:  # a row for each head, so that one call norms them all
            query, key = tensors["self_attn.q_norm.weight"], tensors["self_attn.k_norm.weight"]
            self._qk_norm = torch.stack([query] * spec.heads + [key] * spec.kv_heads)

    def __call__(
        self, hidden: torch.Tensor, rotation: Rotation, attention: PagedAttention, cache: torch.Tensor
    ) -> None:
        """Updates `hidden` in place."""
        spec, width = self._spec, hidden.shape[1:]
        qkv = self._qkv(rms_norm(hidden, width, self._attention_norm, spec.norm_eps))
        qkv = qkv.view(hidden.shape[0], -1, spec.head_dim)
        rotated = queries_keys = qkv[:, : spec.heads + spec.kv_heads]
        if self._qk_norm is not None:
            queries_keys = rms_norm(queries_keys, (spec.head_dim,), None, spec.norm_eps) * self._qk_norm
        cos, signed_sin = rotation
        torch.addcmul(queries_keys * cos, queries_keys.roll(spec.head_dim // 2, -1), signed_sin, out=rotated)
        hidden += self._output(attention(qkv[:, : spec.heads], qkv[:, spec.heads :], cache))

        gate, up = self._gate_up(rms_norm(hidden, width, self._mlp_norm, spec.norm_eps)).chunk(2, -1)
        hidden += self._down(silu(gate).mul_(up))


class Decoder:
    def __init__(self, model: NativeModel, kernels: Kernels) -> None:
        self.spec = spec = model.spec
        self.device, self.dtype = model.embedding.device, model.embedding.dtype
        self._embedding, self._final_norm = model.embedding, model.final_norm
        self._frequencies = spec.rope_frequencies.to(self.device, torch.float32)
        self._axes = torch.tensor(spec.rope_axes, device=self.device)
        # Packing a matrix uses one core, so a few are packed at once.
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1), "load", hardware.use_one_core) as pool:
            head = pool.submit(kernels.linear, model.head)
            self._layers = list(pool.map(lambda i: Layer(spec, model.read_layer(i), kernels), range(spec.layers)))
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
        last = hidden[batch.logit_rows]
        return self._head(rms_norm(last, last.shape[1:], self._final_norm, self.spec.norm_eps))

    def _rotation(self, positions: torch.Tensor) -> Rotation:
        angles = (positions[:, self._axes].float() * self._frequencies)[:, None]
        cos, sin = angles.cos() * self.spec.rope_scale, angles.sin() * self.spec.rope_scale
        return torch.cat([cos, cos], -1).to(self.dtype), torch.cat([-sin, sin], -1).to(self.dtype)
