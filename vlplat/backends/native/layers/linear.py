"""Linear layers and norms in plain torch, for any device.

Some use operators that torch does not promise to keep, so each is checked before use.
"""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import ParamSpec

import torch
from torch.nn import functional

from vlplat.backends.devices import hardware
from vlplat.backends.devices.collectives import ALONE
from vlplat.backends.native.layers import int4
from vlplat.backends.native.layers.int8 import Int8Linear
from vlplat.backends.native.layers.low_rank import LowRankLinear
from vlplat.backends.native.layers.vocabulary import Embedding, Table
from vlplat.models.loader.device_spec import DeviceSpec
from vlplat.models.specs import LayerSpec
from vlplat.models.weights.layers import LayerWeights
from vlplat.models.weights.projection import CPU, ByteMatrix, Fp8Matrix, Int4Matrix, Projection, Weight, fuse
from vlplat.models.weights.rounding import round_to
from vlplat.models.weights.stored_matrix import ALL_READ, Matrix, StoredMatrix, Unread
from vlplat.protocol.errors import launch_error
from vlplat.protocol.models import Quantize

logger = logging.getLogger(__name__)

Function = Callable[[torch.Tensor], torch.Tensor]
P = ParamSpec("P")

_ENCODER_ROWS = 1024  # about a tile; oneDNN picks a layout for it
_MLP_PARTS = (("fc1", "activation_fn"), ("fc1", "act"), ("linear_fc1", "act_fn"), ("c_fc", "act"))


def plain(weight: torch.Tensor, bias: torch.Tensor | None) -> Function:
    return partial(functional.linear, weight=weight, bias=bias)


def onednn(
    weight: torch.Tensor, bias: torch.Tensor | None, rows: int | None = None, gelu: str | None = None
) -> Function:
    """Weights prepacked into oneDNN's blocked layout; `gelu` is applied while the output is in cache."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "gelu" if gelu else "none", [], gelu or "")


class LinearKernels:
    """Gives the fastest form that passed its check, and remembers what it gave."""

    def __init__(self, device_spec: DeviceSpec, quantize: Quantize | None = None) -> None:
        self.device, self.dtype, self._quantize = device_spec.device, device_spec.dtype, quantize
        self._packing_device = self.device if self.device.type == "cuda" else CPU
        self.group = ALONE  # the ranks that share the model
        self.notices: list[str] = []
        self.used: set[str] = set()
        self._checking = threading.Lock()

    def __str__(self) -> str:
        return ", ".join(sorted(self.used))

    def fused(self, parts: Sequence[Projection]) -> Function:
        """The outputs of all the parts side by side, in one multiplication where they are stored alike."""
        function = self.unreduced(parts)
        return self.reduced(function) if parts[0].is_partial else function

    def reduced(self, function: Callable[P, torch.Tensor]) -> Callable[P, torch.Tensor]:
        """With its result added up over the ranks."""
        group = self.group

        def summed(*args: P.args, **kwargs: P.kwargs) -> torch.Tensor:
            return group.all_reduce(function(*args, **kwargs))

        return function if group.shard.count == 1 else summed

    def unreduced(self, parts: Sequence[Projection]) -> Function:
        """As `fused`, but of a partial projection it gives this rank's term alone."""
        if any(part.low_rank for part in parts):
            base = self.unreduced([Projection(part.weight, is_spared=part.is_spared) for part in parts])
            self.used.add("low-rank")
            return LowRankLinear(base, parts, DeviceSpec(self.device, self.dtype))
        functions = [self.linear(self._rounded(part), part.bias) for part in fuse(parts)]
        if len(functions) == 1:
            return functions[0]
        return lambda x: torch.cat([function(x) for function in functions], -1)

    def reading(self, weights: LayerWeights) -> LayerWeights:
        """A GPU unpacks its own weights. A matrix with cut inputs is rounded as the whole one would be."""
        rounded = weights.read_rounded()
        return replace(weights, quantize=self._quantize, device=self._packing_device, rounded=rounded)

    def embedding(self, rows: Matrix, vocabulary: int) -> Function:
        """A table that is in memory already stays as it is, since the encoder may hold it too."""
        table: torch.Tensor | Table
        if isinstance(rows, torch.Tensor):
            table = rows
        elif self._quantize:
            table = Int8Linear(rows.in_int8(self._packing_device), None, self.device)
        else:
            table = rows.read(self.device, self.dtype)
        return Embedding(table, vocabulary, self.dtype, self.group)

    def head(self, weight: Matrix) -> Function:
        """In 8 bits at the least, since its errors go straight into the choice of a token."""
        if not self._quantize:
            return self.linear(weight if torch.is_tensor(weight) else weight.read(self.device, self.dtype))
        if isinstance(weight, StoredMatrix):
            return self.linear(weight.in_int8(self._packing_device))
        return self.linear(round_to("int8", weight, self._packing_device))

    def tied(self, table: StoredMatrix, vocabulary: int) -> tuple[Function, Function]:
        """An embedding and a head that hold one matrix, unless the head's layout hides its rows."""
        rows = table if self._quantize else table.read(self.device, self.dtype)
        head = self.head(rows)
        if isinstance(head, Table):
            return Embedding(head, vocabulary, self.dtype, self.group), head
        return self.embedding(rows, vocabulary), head

    def linear(self, weight: Weight, bias: torch.Tensor | None = None) -> Function:
        """For the decoder, which mostly sees a few rows."""
        bias = None if bias is None else bias.to(self.device, self.dtype)
        if isinstance(weight, Int4Matrix):
            name, kernel = self._int4_kernel(weight)
            self.used.add(name)
            return int4.Int4Linear(kernel, weight, bias, self.device, self.dtype)
        if isinstance(weight, ByteMatrix):
            return self._byte_linear(weight, bias)
        with self._checking:
            name, packer = ("oneDNN", onednn) if self._has_onednn else ("torch", plain)
        self.used.add(name)
        return packer(weight.to(self.device, self.dtype), bias)

    def layer_norm(self, layer: LayerSpec, stored: torch.Tensor) -> Function:
        """An RMS norm of that layer's kind. One more than a small weight would round badly in 16 bits."""
        return self.rms_norm(layer.norm_weight(stored), layer.norm_eps, layer.zero_centred_norms)

    def rms_norm(self, weight: torch.Tensor, eps: float, in_float32: bool = False) -> Function:
        """Over the last axis. `weight` may have a row for each head."""
        weight, width = weight.to(self.device, torch.float32 if in_float32 else self.dtype), weight.shape[-1]
        if weight.dtype != self.dtype:
            return lambda x: (functional.rms_norm(x.float(), (width,), None, eps) * weight).to(x.dtype)
        if self.device.type == "cpu" and self.dtype == torch.float32:  # torch's own is a dozen operators
            scale, floor = weight * math.sqrt(width), torch.tensor(math.sqrt(eps * width))
            return lambda x: (x * scale).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor))
        return lambda x: functional.rms_norm(x, (width,), None, eps) * weight

    def tune_encoder(self, encoder: torch.nn.Module, unread: Unread = ALL_READ) -> None:
        """Swap the linear layers inside one of transformers' models, which see many rows."""
        if not self._swaps_encoder_layers():
            for empty, matrix in unread.items():
                empty.weight.data = matrix.read(self.device, self.dtype).to(self.dtype)
            return
        gelus = {}
        for module in list(encoder.modules()):
            for first, activation in _MLP_PARTS:
                linear = getattr(module, first, None)
                if type(linear) is torch.nn.Linear and (gelu := _gelu_of(getattr(module, activation, None))):
                    gelus[linear] = gelu
                    setattr(module, activation, torch.nn.Identity())
            if type(module) is torch.nn.Linear:  # the owner of a subclass may read the weight itself
                weight = (
                    unread[module].read(self.device, self.dtype) if module in unread else module.weight.data
                )
                packed = self._encoder_linear(weight, module.bias, gelus.get(module))
                module.forward = packed  # type: ignore[method-assign, assignment]
                module.weight.data = module.weight.new_empty(0)  # its dtype and device still answer

    def _swaps_encoder_layers(self) -> bool:
        return self._rounds_encoder or self._has_onednn

    @property
    def _rounds_encoder(self) -> bool:
        """To 8 bits: it would not bear 4."""
        return self._quantize == "int8" or (self._quantize == "int4" and self.device.type == "cpu")

    def _encoder_linear(self, weight: torch.Tensor, bias: torch.Tensor | None, gelu: str | None) -> Function:
        if not self._rounds_encoder:
            self.used.add("oneDNN")
            return onednn(weight.to(self.dtype), bias, _ENCODER_ROWS, gelu)
        linear = self.linear(round_to("int8", weight, weight.device), bias)
        return linear if gelu is None else lambda x: functional.gelu(linear(x), approximate=gelu)

    def _rounded(self, part: Projection) -> Weight:
        if self._quantize is None or part.is_spared or not isinstance(part.weight, torch.Tensor):
            return part.weight
        return round_to(self._quantize, part.weight, self._packing_device)

    @cached_property
    def _has_onednn(self) -> bool:
        """In bfloat16 it uses the processor's own instructions, where there are any."""
        if (
            self.device.type != "cpu"
            or self.dtype == torch.float16
            or not torch.backends.mkldnn.is_available()
        ):
            return False
        if self.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return False
        return self.passes("oneDNN", partial(_check_onednn, self.dtype))

    def _byte_linear(self, matrix: ByteMatrix, bias: torch.Tensor | None) -> Function:
        self.used.add("fp8 widening" if isinstance(matrix, Fp8Matrix) else "int8 widening")
        return Int8Linear(matrix, bias, self.device)

    def _int4_kernel(self, matrix: Int4Matrix) -> tuple[str, int4.Kernel]:
        with self._checking:
            is_fast = int4.Int4Pack.takes(matrix) and self._has_int4pack
        return ("int4pack", int4.Int4Pack) if is_fast else ("int4 widening", int4.Widening)

    @cached_property
    def _has_int4pack(self) -> bool:
        """Checked only for a model that needs it."""
        check = partial(int4.check, int4.Int4Pack, self.device, self.dtype)
        return self.dtype == torch.bfloat16 and self.passes("int4pack", check)

    def passes(self, name: str, check: Callable[[], None]) -> bool:
        try:
            check()
        except Exception as error:
            logger.warning("The %s kernel failed its check", name, exc_info=True)
            cause = "".join(f"{type(error).__name__}: {error}".splitlines()[:1])
            if hardware.gpu_fault():
                raise launch_error(
                    f"The {name} kernel failed its check ({cause}), and left {self.device} unusable to this "
                    "process. Launch with --backend transformers, which does without it."
                ) from error
            self.notices.append(f"The {name} kernel failed its check ({cause}), so a slower one is used.")
            return False
        return True


def _gelu_of(activation: object) -> str | None:
    """Which GELU this is, if any, told by what it computes: transformers has many classes for each."""
    if isinstance(activation, torch.nn.Module) and not list(activation.parameters()):
        x = torch.linspace(-30, 30, 601)
        for kind in ("tanh", "none"):
            if torch.allclose(activation(x.clone()), functional.gelu(x, approximate=kind), atol=1e-6):
                return kind
    return None


def _check_onednn(dtype: torch.dtype) -> None:
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=dtype)
    weight, bias = random(83, 70) / 8, random(83)
    for gelu in (None, "tanh", "none"):
        for x, b in ((random(1, 70), None), (random(9, 70), bias), (random(2, 70, 33).mT, bias)):
            y, expected = onednn(weight, b, _ENCODER_ROWS if gelu else None, gelu)(x), plain(weight, b)(x)
            expected = functional.gelu(expected, approximate=gelu) if gelu else expected
            torch.testing.assert_close(y, expected, atol=5e-5 if dtype == torch.float32 else 0.1, rtol=0)
