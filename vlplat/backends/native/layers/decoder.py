"""The decoder over packed tokens: the embeddings, the layers that its spec lists, and the head."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from vlplat import system
from vlplat.backends import heartbeat
from vlplat.backends.devices import hardware
from vlplat.backends.devices.audit import Placed, held_tensors
from vlplat.backends.native.layers.attention import WithAttention
from vlplat.backends.native.layers.kernels import Kernels
from vlplat.backends.native.layers.layer import Layer, LayerFunction
from vlplat.backends.native.layers.linear import Function
from vlplat.backends.native.layers.rope import Rope
from vlplat.backends.native.layers.vocabulary import GatheredHead
from vlplat.backends.native.step import Batch, StepChunk
from vlplat.backends.native.upload import upload
from vlplat.models.loader.base import Ends, NativeModel
from vlplat.models.loader.device_spec import DeviceSpec, DeviceSpecs
from vlplat.models.specs import AttentionSpec, LayerSpec
from vlplat.models.weights.layers import LayerWeights
from vlplat.models.weights.stored_matrix import StoredMatrix
from vlplat.placement.footprint import CacheSpec
from vlplat.placement.limits import LOADERS
from vlplat.placement.memory import PoolSizes
from vlplat.protocol.placement import EMBEDDINGS, HEAD
from vlplat.protocol.placement import layer as layer_name


class Decoder:
    """Each part lives and runs on its own device, and the hidden states follow."""

    def __init__(
        self,
        model: NativeModel,
        device_specs: DeviceSpecs,
        kernels: Mapping[DeviceSpec, Kernels],
        has_head: bool = True,
    ) -> None:
        """With no head, it gives the normalised hidden states in place of logits."""
        self.spec = spec = model.spec
        self.device_specs, self.head_kernels = device_specs, kernels[device_specs.head]
        self._kernels = kernels
        self._final_norm = self.head_kernels.layer_norm(spec.layers[-1], model.ends.final_norm)
        # Layers with one mixer on one device are a group, which shares a step's rotation and layout.
        placed = [(layer.mixer, home) for layer, home in zip(spec.layers, device_specs.layers, strict=True)]
        self.groups = list(dict.fromkeys(placed))
        self._group_of = list(map(self.groups.index, placed))
        self._ropes = [
            Rope(mixer, home.device) if isinstance(mixer, AttentionSpec) else None
            for mixer, home in self.groups
        ]
        # The largest matrices go first, while there is room for their copies.
        self._embedding, self._head = self._load_tables(model.ends, has_head)
        system.release_freed_memory()
        if has_head and self.head_kernels.group.shard.count > 1:
            self._head = GatheredHead(self._head, spec.vocabulary, self.head_kernels.group)
        load_inputs = model.ends.load_layer_inputs
        self._layer_inputs = load_inputs(kernels[device_specs.embeddings]) if load_inputs else None
        # Rounded to the dtype, as it was in training.
        self._embedding_scale = float(torch.tensor(spec.embedding_scale, dtype=device_specs.embeddings.dtype))

        def load(layer_spec: LayerSpec, weights: LayerWeights, device_spec: DeviceSpec) -> LayerFunction:
            layer = kernels[device_spec].layer(layer_spec, kernels[device_spec].reading(weights))
            system.release_freed_memory()
            return layer

        # Packing a matrix uses one core, so a few are packed at once.
        with ThreadPoolExecutor(LOADERS, "load", hardware.use_one_core) as pool:
            self._layers = list(pool.map(load, spec.layers, model.layers, device_specs.layers))
        for device in device_specs.devices:
            hardware.release_cached_memory(device)

    def _load_tables(self, ends: Ends, has_head: bool) -> tuple[Function, Function]:
        head, own = ends.take_head(), self._kernels[self.device_specs.embeddings]
        if (
            has_head
            and head is ends.embedding
            and isinstance(head, StoredMatrix)
            and own is self.head_kernels
        ):
            return own.tied(head, self.spec.vocabulary)
        packed = self.head_kernels.head(head) if has_head else torch.nn.Identity()
        return own.embedding(ends.embedding, self.spec.vocabulary), packed

    def tensors(self) -> Iterator[Placed]:
        for table in (self._embedding, self._layer_inputs):
            yield from held_tensors(EMBEDDINGS, table, self.device_specs.embeddings.device)
        for index, (held, device_spec) in enumerate(zip(self._layers, self.device_specs.layers, strict=True)):
            yield from held_tensors(layer_name(index), held, device_spec.device)
        for (_, device_spec), rope in zip(self.groups, self._ropes, strict=True):
            yield from held_tensors("rope", rope, device_spec.device)
        yield from held_tensors(HEAD, [self._final_norm, self._head], self.device_specs.head.device)

    def new_caches(self, pools: PoolSizes) -> list[torch.Tensor]:
        """Left unwritten, so that the host commits a page only when it is first used."""

        def new(cache: CacheSpec, home: DeviceSpec) -> torch.Tensor:
            if cache.state_width:
                return torch.empty(pools.states, cache.state_width, device=home.device, dtype=torch.float32)
            tokens = pools.window_tokens if cache.window else pools.tokens
            return torch.empty(tokens, cache.token_width, device=home.device, dtype=home.kv_dtype)

        caches: list[torch.Tensor] = []
        for layer, home in zip(self.spec.layers, self.device_specs.layers, strict=True):
            caches.append(
                new(layer.cache, home) if layer.cache_source is None else caches[layer.cache_source]
            )
        return caches

    def lay_out(self, chunks: Sequence[StepChunk]) -> list[object]:
        return [self._kernels[home].lay_out(mixer, chunks) for mixer, home in self.groups]

    def __call__(self, batch: Batch, layouts: Sequence[object], caches: list[torch.Tensor]) -> torch.Tensor:
        return self.logits(self.hidden_states(batch, layouts, caches), batch.logit_rows)

    def hidden_states(
        self, batch: Batch, layouts: Sequence[object], caches: list[torch.Tensor]
    ) -> torch.Tensor:
        """After the last layer, and on its device."""
        device_spec = self.device_specs.embeddings
        token_ids = upload(batch.token_ids, device_spec.device)
        if batch.pending_ids is not None:
            token_ids = torch.cat([device_spec.take(batch.pending_ids), token_ids[len(batch.pending_ids) :]])
        hidden = self._embedding(token_ids)
        if self._embedding_scale != 1:
            hidden *= self._embedding_scale
        later_features: list[torch.Tensor] = []
        image_rows: dict[DeviceSpec, torch.Tensor] = {}
        if batch.image_features is not None and batch.image_rows is not None:
            first, *later_features = batch.image_features.split(hidden.shape[1], dim=-1)
            homes = {device_spec, *self.device_specs.layers[: len(later_features)]}
            image_rows = {home: upload(batch.image_rows, home.device) for home in homes}
            hidden[image_rows[device_spec]] = device_spec.take(first)
            token_ids = token_ids.index_fill(0, image_rows[device_spec], self.spec.image_row_id)
        layer_inputs = self._layer_inputs(token_ids, hidden) if self._layer_inputs else None
        rotations = [rope(batch) if rope else None for rope in self._ropes]
        update = None  # that the layer before has left to be added
        for index, (layer, cache, group) in enumerate(zip(self._layers, caches, self._group_of, strict=True)):
            home = self.groups[group][1]
            if update is not None and (home != device_spec or not isinstance(layer, Layer)):
                hidden, update = hidden.add_(update), None
            if home != device_spec:
                hidden, device_spec = home.take(hidden), home
            if isinstance(layer, Layer):
                update = layer.deferred(hidden, update, rotations[group], layouts[group], cache)
            elif layer_inputs is not None and isinstance(layer, WithAttention):
                layer(hidden, rotations[group], layouts[group], cache, home.take(layer_inputs[:, index]))
            else:
                layer(hidden, rotations[group], layouts[group], cache)
            heartbeat.beat()
            if index < len(later_features):
                hidden[image_rows[device_spec]] += device_spec.take(later_features[index])
        return hidden if update is None else hidden.add_(update)

    def logits(self, hidden: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Of those rows, which are in order."""
        if not len(rows):
            return hidden[:0]
        last = hidden if len(rows) == len(hidden) else hidden[upload(rows, hidden.device)]
        logits, cap = self._head(self._final_norm(self.device_specs.head.take(last))), self.spec.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
