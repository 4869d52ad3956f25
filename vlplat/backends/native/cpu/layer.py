"""A layer of the decoder, as one call; or as two, where ranks add up each half's results."""

from ctypes import byref, pointer

import torch

from vlplat.backends.devices.collectives import ALONE, RankGroup
from vlplat.backends.native.cpu.feed_forward import Pack, Packer
from vlplat.backends.native.cpu.library import (
    CacheFields,
    DeltaNetFields,
    LayerFields,
    Library,
    MixerFields,
    MlpFields,
    address,
)
from vlplat.backends.native.cpu.step import CompiledStep
from vlplat.backends.native.layers.attention import paired_qk_norm, paired_qkv
from vlplat.backends.native.layers.delta_net import DeltaNetConstants
from vlplat.models.specs import AttentionSpec, DeltaNetSpec, FeedForwardSpec, LayerSpec, MlpSpec
from vlplat.models.weights.layers import LayerWeights

_MIXER, _FEED_FORWARD = 1, 2


class CompiledLayer(Packer):
    def __init__(
        self, library: Library, spec: LayerSpec, weights: LayerWeights, pack: Pack, group: RankGroup = ALONE
    ) -> None:
        super().__init__(library, pack)
        self._run, self._spec, self._group = library.run_layer, spec, group
        self._work_width = 0
        self._fields = LayerFields(
            self._attention(spec.mixer, weights)
            if isinstance(spec.mixer, AttentionSpec)
            else self._delta_net(spec.mixer, weights),
            *self._feed_forward(spec.feed_forward, weights),
            *(self._vector(spec.norm_weight(stored)) for stored in weights.tensors(*spec.norms)),
            spec.hidden,
            spec.norm_eps,
        )

    def __call__(
        self, hidden: torch.Tensor, rotation: torch.Tensor | None, step: CompiledStep, cache: torch.Tensor
    ) -> None:
        if step.slots > cache.shape[0]:
            raise ValueError("a sequence has a block that the cache lacks")
        cached = CacheFields.of(cache, isinstance(self._spec.mixer, AttentionSpec))
        arguments = byref(self._fields), cached, *step.arguments(hidden, rotation, self._work_width)
        if self._group.shard.count == 1:
            self._run(*arguments, _MIXER | _FEED_FORWARD, hidden.data_ptr())
            return
        for half in (_MIXER, _FEED_FORWARD):
            term = torch.zeros_like(hidden)
            self._run(*arguments, half, address(term))
            hidden += self._group.all_reduce(term)

    def _attention(self, spec: AttentionSpec, weights: LayerWeights) -> MixerFields:
        self._work_width = sum(spec.widths) + spec.widths[0] * (1 + spec.gated)
        norm = paired_qk_norm(spec, weights)
        return MixerFields(
            self._projection(paired_qkv(spec, weights)),
            self._projection(weights.projections(spec.output)),
            None if norm is None else self._vector(self._spec.norm_weight(norm)),
            *(spec.heads, spec.kv_heads, spec.head_dim, spec.heads * spec.gated, spec.window or 2**31),
        )

    def _delta_net(self, spec: DeltaNetSpec, weights: LayerWeights) -> MixerFields:
        self._work_width = sum(spec.widths) + sum(spec.widths[:2])
        own = DeltaNetConstants.read(spec, self._spec.norm_eps, weights, torch.device("cpu"))
        fields = DeltaNetFields(
            *map(self._vector, (own.convolution, own.decay_rates, own.decay_bias, own.norm)),
            *(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.taps),
        )
        inputs = self._projection(weights.projections(*spec.inputs))
        return MixerFields(
            inputs, self._projection(weights.projections(spec.output)), delta_net=pointer(fields)
        )

    def _feed_forward(self, spec: FeedForwardSpec, weights: LayerWeights) -> tuple[object, object]:
        """An MLP's fields and a mixture's, of which one is empty."""
        if isinstance(spec, MlpSpec):
            self._work_width = max(self._work_width, 2 * spec.inner)
            return self._mlp(spec, weights), None
        routing = spec.count + 1 + 2 * (spec.active + 1)
        self._work_width = max(self._work_width, routing + spec.activations(self._spec.hidden))
        return MlpFields(), pointer(self._mixture(spec, weights))
