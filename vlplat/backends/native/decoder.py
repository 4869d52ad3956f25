"""The one decoder: Llama's block, with optional biases, QK norm and multimodal RoPE, over packed tokens."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.functional import silu

from vlplat import system
from vlplat.backends import hardware, pulse
from vlplat.backends.audit import Placed, held_tensors
from vlplat.backends.native.attention import PagedAttention
from vlplat.backends.native.batch import Batch
from vlplat.backends.native.kernels import Kernels
from vlplat.backends.native.rope import Rope
from vlplat.models.blueprint import NativeModel
from vlplat.models.decoder_spec import DecoderSpec
from vlplat.models.sites import Site, Sites
from vlplat.models.weights.layers import LayerWeights
from vlplat.placement.limits import LOADERS
from vlplat.protocol.placement import EMBEDDINGS, HEAD
from vlplat.protocol.placement import layer as layer_name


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
    """Each part lives and runs on its own site, and the hidden states follow."""

    def __init__(self, model: NativeModel, sites: Sites, kernels: Mapping[Site, Kernels]) -> None:
        self.spec = spec = model.spec
        self.sites = sites
        self._embedding = model.ends.embedding
        self._final_norm = kernels[sites.head].rms_norm(model.ends.final_norm, spec.norm_eps)
        self._ropes = {site: Rope(spec, site.device) for site in sites.layers}
        # The largest matrix goes first, while there is room for its copies.
        self._head = kernels[sites.head].linear(model.ends.take_head())

        def load(weights: LayerWeights, site: Site) -> Layer:
            layer = Layer(spec, weights, kernels[site])
            system.release_freed_memory()
            return layer

        # Packing a matrix uses one core, so a few are packed at once.
        with ThreadPoolExecutor(LOADERS, "load", hardware.use_one_core) as pool:
            self._layers = list(pool.map(load, model.layers, sites.layers))

    def tensors(self) -> Iterator[Placed]:
        yield EMBEDDINGS, self._embedding, self.sites.embeddings.device
        for index, (held, site) in enumerate(zip(self._layers, self.sites.layers, strict=True)):
            yield from held_tensors(layer_name(index), held, site.device)
        for site, rope in self._ropes.items():
            yield from held_tensors("rope", rope, site.device)
        yield from held_tensors(HEAD, [self._final_norm, self._head], self.sites.head.device)

    def new_cache(self, slots: int) -> list[torch.Tensor]:
        """Left unwritten, so that the host commits a page only when it is first used."""
        shape = (slots, 2 * self.spec.kv_heads, self.spec.head_dim)
        return [torch.empty(shape, device=site.device, dtype=site.dtype) for site in self.sites.layers]

    def __call__(self, batch: Batch, caches: list[torch.Tensor]) -> torch.Tensor:
        site = self.sites.embeddings
        hidden = self._embedding[batch.token_ids.to(site.device)].to(site.dtype)
        later_features: list[torch.Tensor] = []
        if batch.image_features is not None:
            first, *later_features = batch.image_features.split(hidden.shape[1], dim=-1)
            hidden[batch.image_rows] = site.take(first)
        rotations = {site: rope(batch) for site, rope in self._ropes.items()}
        for index, (layer, cache, home) in enumerate(
            zip(self._layers, caches, self.sites.layers, strict=True)
        ):
            if home is not site:
                hidden, site = home.take(hidden), home
            layer(hidden, rotations[site], batch.attention[site], cache)
            pulse.beat()
            if index < len(later_features):
                hidden[batch.image_rows] += site.take(later_features[index])
        if not len(batch.logit_rows):
            return hidden[:0]
        return self._head(self._final_norm(self.sites.head.take(hidden[batch.logit_rows])))
