"""The one decoder: Llama's block, with optional biases, QK norm and multimodal RoPE, over packed tokens."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from vlplat import system
from vlplat.backends import hardware, pulse
from vlplat.backends.audit import Placed, held_tensors
from vlplat.backends.native.batch import Batch
from vlplat.backends.native.kernels import Kernels
from vlplat.backends.native.layer import LayerFunction
from vlplat.backends.native.rope import Rope
from vlplat.backends.native.scheduler import Chunk
from vlplat.backends.native.upload import upload
from vlplat.models.blueprint import NativeModel
from vlplat.models.sites import Site, Sites
from vlplat.models.weights.layers import LayerWeights
from vlplat.placement.limits import LOADERS
from vlplat.protocol.placement import EMBEDDINGS, HEAD
from vlplat.protocol.placement import layer as layer_name


class Decoder:
    """Each part lives and runs on its own site, and the hidden states follow."""

    def __init__(self, model: NativeModel, sites: Sites, kernels: Mapping[Site, Kernels]) -> None:
        self.spec = spec = model.spec
        self.sites, self.head_kernels = sites, kernels[sites.head]
        self._attention = {site: kernels[site].attention for site in sites.layers}
        self._embedding = model.ends.embedding
        self._final_norm = kernels[sites.head].rms_norm(model.ends.final_norm, spec.norm_eps)
        self._ropes = {site: Rope(spec, site.device) for site in sites.layers}
        # The largest matrix goes first, while there is room for its copies.
        self._head = kernels[sites.head].head(model.ends.take_head())

        def load(weights: LayerWeights, site: Site) -> LayerFunction:
            layer = kernels[site].layer(spec, weights)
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

    def attention(self, chunks: Sequence[Chunk], block_size: int) -> dict[Site, object]:
        return {site: lay_out(chunks, block_size) for site, lay_out in self._attention.items()}

    def __call__(self, batch: Batch, caches: list[torch.Tensor]) -> torch.Tensor:
        site = self.sites.embeddings
        hidden = self._embedding[upload(batch.token_ids, site.device)].to(site.dtype)
        later_features: list[torch.Tensor] = []
        image_rows: dict[Site, torch.Tensor] = {}
        if batch.image_features is not None and batch.image_rows is not None:
            first, *later_features = batch.image_features.split(hidden.shape[1], dim=-1)
            homes = {site, *self.sites.layers[: len(later_features)]}
            image_rows = {home: upload(batch.image_rows, home.device) for home in homes}
            hidden[image_rows[site]] = site.take(first)
        for index, (layer, cache, home) in enumerate(
            zip(self._layers, caches, self.sites.layers, strict=True)
        ):
            if home is not site or not index:
                hidden, site = home.take(hidden), home
                rotation, attention = self._ropes[site](batch), batch.attention[site]
            layer(hidden, rotation, attention, cache)
            pulse.beat()
            if index < len(later_features):
                hidden[image_rows[site]] += site.take(later_features[index])
        if not len(batch.logit_rows):
            return hidden[:0]
        last = hidden[upload(batch.logit_rows, site.device)]
        return self._head(self._final_norm(self.sites.head.take(last)))
