"""The one decoder: Llama's block, with optional biases, QK norm and multimodal RoPE, over packed tokens."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch.nn.functional import silu

from vlplat import system
from vlplat.backends import hardware
from vlplat.backends.native.attention import PagedAttention
from vlplat.backends.native.kernels import Kernels
from vlplat.models.blueprint import NativeModel
from vlplat.models.decoder_spec import DecoderSpec
from vlplat.models.weights.layers import LayerWeights

_LOADERS = 2


@dataclass(frozen=True)
class Batch:
    token_ids: torch.Tensor
    positions: torch.Tensor  # [tokens, 3]: time, row and column, all equal for text
    attention: PagedAttention
    logit_rows: torch.Tensor
    image_rows: torch.Tensor | None = None
    image_features: torch.Tensor | None = None
    base_stretch: torch.Tensor | None = None  # for each token, where any is not 1
    longest: int = 0  # of the sequences, in tokens


def _in_pairs(rows: int, head_dim: int) -> torch.Tensor:
    """RoPE turns element i of a head with element i + head_dim / 2. Side by side, the two are one complex
    number and the turn is one multiplication. Queries and keys are reordered alike, so scores are kept.
    """
    return torch.arange(rows).view(-1, 2, head_dim // 2).transpose(1, 2).flatten()


class Layer:
    def __init__(self, spec: DecoderSpec, weights: LayerWeights, kernels: Kernels) -> None:
        self._spec = spec
        self._attention_norm, self._mlp_norm = (kernels.rms_norm(w, spec.norm_eps) for w in weights.norms())
        *turned, values = weights.qkv()
        paired = [part.select(_in_pairs(part.outputs, spec.head_dim)) for part in turned]
        self._qkv = kernels.fused([*paired, values])
        del turned, paired, values
        self._output = kernels.fused(weights.output())
        self._gate_up = kernels.fused(weights.gate_up())
        self._down = kernels.fused(weights.down())
        self._qk_norm = None
        if spec.qk_norm:  # a row for each head, so that one call norms them all
            query, key = (weight[_in_pairs(spec.head_dim, spec.head_dim)] for weight in weights.qk_norms())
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
        self.device, self.dtype = kernels.device, kernels.dtype
        self._embedding = model.ends.embedding
        self._final_norm = kernels.rms_norm(model.ends.final_norm, spec.norm_eps)
        self._frequencies = spec.rope_frequencies.to(self.device, torch.float32)
        self._axes = torch.tensor(spec.rope_axes, device=self.device)
        # The largest matrix goes first, while there is room for its copies.
        self._head = kernels.linear(model.ends.take_head())

        def load(weights: LayerWeights) -> Layer:
            layer = Layer(spec, weights, kernels)
            system.release_freed_memory()
            return layer

        # Packing a matrix uses one core, so a few are packed at once.
        with ThreadPoolExecutor(_LOADERS, "load", hardware.use_one_core) as pool:
            self._layers = list(pool.map(load, model.layers))

    @property
    def token_bytes(self) -> int:
        """What one token takes in the KV cache."""
        return self.spec.layers * 2 * self.spec.kv_heads * self.spec.head_dim * self.dtype.itemsize

    def new_cache(self, slots: int) -> list[torch.Tensor]:
        """Left unwritten, so that the host commits a page only when it is first used."""
        shape = (slots, 2 * self.spec.kv_heads, self.spec.head_dim)
        return [torch.empty(shape, device=self.device, dtype=self.dtype) for _ in self._layers]

    def __call__(self, batch: Batch, caches: list[torch.Tensor]) -> torch.Tensor:
        hidden = self._embedding[batch.token_ids].to(self.dtype)
        later_features: list[torch.Tensor] = []
        if batch.image_features is not None:
            hidden[batch.image_rows], *later_features = batch.image_features.split(hidden.shape[1], dim=-1)
        rotation = self._rotation(batch)
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            layer(hidden, rotation, batch.attention, cache)
            if index < len(later_features):
                hidden[batch.image_rows] += later_features[index]
        if not len(batch.logit_rows):
            return hidden[:0]
        return self._head(self._final_norm(hidden[batch.logit_rows]))

    def _rotation(self, batch: Batch) -> torch.Tensor:
        """For each token, and for each query and key head where they differ."""
        spec, frequencies = self.spec, self._frequencies
        if batch.base_stretch is not None:
            exponents = torch.arange(0, spec.head_dim, 2, device=self.device) / spec.head_dim
            frequencies = frequencies / batch.base_stretch[:, None] ** exponents
        angles = (batch.positions[:, self._axes].float() * frequencies)[:, None]
        rotation = torch.complex(angles.cos(), angles.sin()) * spec.rope_scale
        if spec.log_n_from and batch.longest > spec.log_n_from:
            scale = ((batch.positions[:, :1, None] + 1).log() / math.log(spec.log_n_from)).clamp_(min=1)
            heads = (rotation * scale).expand(-1, spec.heads, -1), rotation.expand(-1, spec.kv_heads, -1)
            return torch.cat(heads, 1)
        return rotation
