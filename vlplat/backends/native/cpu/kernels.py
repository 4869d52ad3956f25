"""The compiled kernels, behind the engine's interface."""

from collections.abc import Sequence
from functools import partial

import torch

from vlplat.backends.native.cpu import check, library
from vlplat.backends.native.cpu.feed_forward import CompiledExperts
from vlplat.backends.native.cpu.full_attention import FullAttention
from vlplat.backends.native.cpu.layer import CompiledLayer
from vlplat.backends.native.cpu.library import Dot
from vlplat.backends.native.cpu.matrix import PackedMatrix, Rounding
from vlplat.backends.native.cpu.step import CompiledAttention, CompiledRecurrence, CompiledStep
from vlplat.backends.native.layers.feed_forward import ExpertsFunction
from vlplat.backends.native.layers.kernels import Kernels
from vlplat.backends.native.layers.layer import LayerFunction
from vlplat.backends.native.layers.linear import Function
from vlplat.backends.native.step import StepChunk
from vlplat.models.custom_layer import CustomLayerSpec
from vlplat.models.loader.device_spec import DeviceSpec
from vlplat.models.loader.pretrained import blocks_of
from vlplat.models.specs import DeltaNetSpec, ExpertsSpec, LayerSpec, MixerSpec
from vlplat.models.weights.layers import LayerWeights
from vlplat.models.weights.projection import Projection, Weight
from vlplat.models.weights.rounding import round_to_int8
from vlplat.models.weights.stored_matrix import ALL_READ, Unread
from vlplat.protocol.models import Quantize

_SMALL_MATRIX = 2**16  # weights. With fewer, rounding the inputs takes what it saves.


def cpu_kernels(device_spec: DeviceSpec, quantize: Quantize | None) -> Kernels:
    """For float32: the fastest compiled ones that pass their check; or plain torch. A notice says why."""
    plain = Kernels(device_spec, quantize)
    if not library.is_built():
        plain.notices.append(library.NOT_BUILT)
        return plain
    usable = library.usable_libraries()
    if usable[0].variant != (fastest := usable[0].runnable_variants[-1]):
        plain.notices.append(library.not_built_for(fastest))
    for code in usable:
        if plain.passes(f"compiled {code.name}", partial(check.check_library, code)):
            compiled = CpuKernels(device_spec, quantize, code)
            compiled.notices += plain.notices
            return compiled
    return plain


class CpuKernels(Kernels):
    def __init__(self, device_spec: DeviceSpec, quantize: Quantize | None, code: library.Library) -> None:
        super().__init__(device_spec, quantize)
        self._code, self._is_exact = code, device_spec.exact
        self.full_attention = FullAttention(code, rounds=not device_spec.exact)
        self.used.add(f"compiled {code.name}")

    def layer(self, spec: LayerSpec, weights: LayerWeights) -> LayerFunction:
        if isinstance(spec, CustomLayerSpec) or weights.has_low_rank():
            return super().layer(spec, weights)
        return CompiledLayer(self._code, spec, weights, self._pack, self.group)

    def lay_out(self, mixer: MixerSpec, chunks: Sequence[StepChunk]) -> CompiledStep:
        if isinstance(mixer, DeltaNetSpec):
            return CompiledRecurrence(self._code, mixer, chunks)
        return CompiledAttention(self._code, mixer, chunks)

    def linear(self, weight: Weight, bias: torch.Tensor | None = None) -> PackedMatrix:
        return self._packed(weight, bias, None, Rounding.SHORTS)

    def tune_encoder(self, encoder: torch.nn.Module, unread: Unread = ALL_READ) -> None:
        super().tune_encoder(encoder, unread)
        self.full_attention.install(encoder)
        # Patches often leave a convolution transposed, and every sum with them would then be too.
        for block in blocks_of(encoder):
            block.register_forward_pre_hook(
                lambda _, given: tuple(x.contiguous() if torch.is_tensor(x) else x for x in given)
            )

    def _grouped_experts(self, spec: ExpertsSpec, weights: LayerWeights) -> ExpertsFunction:
        return CompiledExperts(self._code, spec, weights, self._pack)

    def _pack(self, part: Projection) -> PackedMatrix:
        """Without wide sums, bytes would cost the weights a bit and gain little."""
        rounding = Rounding.BYTES if Dot.WIDE_BYTE_SUMS in self._code.dots else Rounding.SHORTS
        return self._packed(self._rounded(part), part.bias, None, rounding)

    def _swaps_encoder_layers(self) -> bool:
        return True

    def _encoder_linear(self, weight: torch.Tensor, bias: torch.Tensor | None, gelu: str | None) -> Function:
        if not self._rounds_encoder:
            return self._packed(weight, bias, gelu, Rounding.SHORTS)
        dots = self._code.dots
        saturates = not self._is_exact and Dot.BYTES in dots and Dot.WIDE_BYTE_SUMS not in dots
        return self._packed(round_to_int8(weight, bits=8 - saturates), bias, gelu, Rounding.BYTES)

    def _packed(
        self, weight: Weight, bias: torch.Tensor | None, gelu: str | None, rounding: Rounding
    ) -> PackedMatrix:
        if not isinstance(weight, torch.Tensor):
            self.used.add(type(weight).__name__.removesuffix("Matrix").lower())
        is_small = (weight if isinstance(weight, torch.Tensor) else weight.codes).numel() < _SMALL_MATRIX
        rounding = Rounding.NONE if self._is_exact or is_small else rounding
        return PackedMatrix(self._code, weight, bias, gelu, rounding)
