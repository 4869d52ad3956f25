"""The sample text's way through the unrounded decoder, a layer at a time, and what each matrix sees of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from vlplat.backends import heartbeat
from vlplat.backends.native.layers.attention import WithAttention
from vlplat.backends.native.layers.feed_forward import ExpertsFunction, Mlp
from vlplat.backends.native.layers.int4 import multiply_in_slices
from vlplat.backends.native.layers.kernels import Kernels
from vlplat.backends.native.layers.linear import Function
from vlplat.backends.native.layers.rope import Rope
from vlplat.backends.native.step import Batch, StepChunk
from vlplat.models.loader.base import NativeModel
from vlplat.models.loader.device_spec import DeviceSpec
from vlplat.models.specs import AttentionSpec, ExpertsSpec
from vlplat.models.weights.gptq import Hessian, round_with
from vlplat.models.weights.layers import LayerWeights
from vlplat.models.weights.projection import CPU, Projection
from vlplat.models.weights.rounding import pack_int4
from vlplat.models.weights.stored_matrix import Matrix
from vlplat.placement.limits import BLOCK_SIZE, ROUNDED_WEIGHTS


@dataclass(frozen=True)
class _Sample:
    names: list[str]  # of the matrices that multiply it
    inputs: torch.Tensor
    is_routed: bool  # to one expert, and so too few tokens to tell how its inputs go together


class _RecordingKernels(Kernels):
    """Plain torch in float32, whatever the launch's dtype. Weights stay on the host, as they are stored."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(DeviceSpec(device, torch.float32))
        self.samples: list[_Sample] = []
        self._is_routed = False

    def embedding(self, rows: Matrix, vocabulary: int) -> Function:
        return lambda ids: rows[ids].float() if isinstance(rows, torch.Tensor) else rows.select(ids)

    def unreduced(self, parts: Sequence[Projection]) -> Function:
        names = list(dict.fromkeys(part.name for part in parts if part.name))

        def recorded(x: torch.Tensor) -> torch.Tensor:
            self.samples.append(_Sample(names, x.flatten(0, -2).clone(), self._is_routed))
            return torch.cat([_multiply(x, part) for part in parts], -1)

        return recorded

    def _grouped_experts(self, spec: ExpertsSpec, weights: LayerWeights) -> ExpertsFunction:
        def one_at_a_time(x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
            output, self._is_routed = torch.zeros_like(x), True
            for index in chosen.unique().tolist():
                rows, places = (chosen == index).nonzero(as_tuple=True)
                output[rows] += Mlp(spec.expert(index), weights, self)(x[rows]) * shares[rows, places, None]
            self._is_routed = False
            return output

        return one_at_a_time


def _multiply(x: torch.Tensor, part: Projection) -> torch.Tensor:
    weight = part.dense()
    y = multiply_in_slices(x, len(weight), ROUNDED_WEIGHTS, lambda rows, _: weight[rows].to(x.device).float())
    return y if part.bias is None else y.add_(part.bias.to(x.device))


class Calibrator:
    """A layer's rounding has no part in the next one's, so any of them can be made again by itself."""

    @torch.inference_mode()
    def __init__(self, model: NativeModel, token_ids: Sequence[int], devices: Sequence[torch.device]) -> None:
        """`model` is whole, with its ends on the host. `devices` has the one that works on each layer."""
        self._spec, self._layers, self._devices = model.spec, model.layers, devices
        ids, kernels, count = torch.tensor(token_ids), _RecordingKernels(CPU), len(token_ids)
        embedding = kernels.embedding(model.ends.embedding, self._spec.vocabulary)
        self._embedded = embedding(ids) * self._spec.embedding_scale
        load_inputs = model.ends.load_layer_inputs
        self._layer_inputs = load_inputs(kernels)(ids, self._embedded) if load_inputs else None
        self._batch = Batch(ids, torch.arange(count)[:, None].repeat(1, 3), ids[:0], count)
        blocks = range(-(-count // BLOCK_SIZE))
        self._chunk = StepChunk(0, count, blocks, count, blocks)
        self._caches: dict[int, torch.Tensor] = {}  # that later layers read
        self._hidden, self._next = self._embedded, 0

    @torch.inference_mode()
    def round_layer(self, index: int) -> dict[str, torch.Tensor]:
        """Its 4-bit matrices, packed. It is quickest to ask for the layers in order."""
        if index < self._next:
            self._hidden, self._next = self._embedded, 0
        while self._next < index:
            self._run_next()
        samples, weights = self._run_next(), self._layers[index]
        packed: dict[str, torch.Tensor] = {}
        while samples:
            sample = samples.pop(0)
            names = [name for name in sample.names if weights.takes_int4(name)]
            if names and sample.inputs.isfinite().all():
                hessian = Hessian.of(sample.inputs, sample.is_routed)
                for name in names:
                    packed |= pack_int4(name, round_with(hessian, weights.projections(name)[0].dense()))
                    heartbeat.beat()
        return packed

    def _run_next(self) -> list[_Sample]:
        index, device = self._next, self._devices[self._next]
        spec, kernels = self._spec.layers[index], _RecordingKernels(device)
        layer, hidden = kernels.layer(spec, self._layers[index]), self._hidden.to(device, copy=True)
        rotation = Rope(spec.mixer, device)(self._batch) if isinstance(spec.mixer, AttentionSpec) else None
        step = rotation, kernels.lay_out(spec.mixer, [self._chunk]), self._cache(index)
        if self._layer_inputs is not None and isinstance(layer, WithAttention):
            layer(hidden, *step, self._layer_inputs[:, index].to(device))
        else:
            layer(hidden, *step)
        self._hidden, self._next = hidden, index + 1
        heartbeat.beat()
        return kernels.samples

    def _cache(self, index: int) -> torch.Tensor:
        spec, slots = self._spec.layers[index], len(self._chunk.blocks) * BLOCK_SIZE
        if spec.cache_source is not None:
            return self._caches[spec.cache_source]
        shape = (1, spec.cache.state_width) if spec.cache.state_width else (slots, spec.cache.token_width)
        cache = torch.zeros(shape, device=self._devices[index])
        if any(later.cache_source == index for later in self._spec.layers):
            self._caches[index] = cache
        return cache
