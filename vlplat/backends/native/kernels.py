"""The engine's arithmetic in plain torch, and faster forms of it for float32 on a CPU.

The faster linear layers use operators that torch does not promise to keep, so each is checked before use.
"""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch.nn import functional

from vlplat.backends.native import int4
from vlplat.backends.native.attention import PagedAttention
from vlplat.backends.native.layer import Layer, LayerFunction
from vlplat.backends.native.scheduler import Chunk
from vlplat.models.decoder_spec import DecoderSpec
from vlplat.models.sites import Site
from vlplat.models.weights.layers import LayerWeights
from vlplat.models.weights.projection import Int4Matrix, Projection, fuse

logger = logging.getLogger(__name__)

Function = Callable[[torch.Tensor], torch.Tensor]
Packer = Callable[[torch.Tensor, torch.Tensor | None], Function]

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


def fbgemm(weight: torch.Tensor, bias: torch.Tensor | None) -> Function:
    """Weights kept in 16 bits and widened in registers: decoding waits on memory, and this reads half."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: multiply(x, packed)


def survives_float16(weight: torch.Tensor) -> bool:
    """True of weights that were stored in 16 bits: none moves by a millionth of the largest."""
    largest = max(float(weight.max()), -float(weight.min()))
    error = max(float((rows - rows.half()).abs_().max()) for rows in weight.split(1024))
    return error <= largest * 2**-20


class Kernels:
    """Gives the fastest form that passed its check, and remembers what it gave."""

    def __init__(self, site: Site) -> None:
        self.device, self.dtype = site.device, site.dtype
        self.notices: list[str] = []
        self.used: set[str] = set()
        self._checking = threading.Lock()
        self._tuned = (site.device.type, site.dtype) == ("cpu", torch.float32)
        self._onednn = self._tuned and self._passes("oneDNN", _check_onednn)
        self._fbgemm = self._tuned and self._passes("FBGEMM", partial(_check, fbgemm))

    def __str__(self) -> str:
        return ", ".join(sorted(self.used))

    def layer(self, spec: DecoderSpec, weights: LayerWeights) -> LayerFunction:
        return Layer(spec, weights, self)

    def attention(self, chunks: Sequence[Chunk], block_size: int) -> object:
        """Where one step's tokens write to and read from the cache, for this site's layers."""
        return PagedAttention(chunks, block_size, self.device, self.dtype)

    def fused(self, parts: Sequence[Projection]) -> Function:
        """The outputs of all the parts side by side, in one multiplication where they are stored alike."""
        if whole := fuse(parts):
            return self.linear(whole.weight, whole.bias)
        functions = [self.linear(part.weight, part.bias) for part in parts]
        return lambda x: torch.cat([function(x) for function in functions], -1)

    def linear(self, weight: torch.Tensor | Int4Matrix, bias: torch.Tensor | None = None) -> Function:
        """For the decoder, which mostly sees a few rows."""
        bias = None if bias is None else bias.to(self.device, self.dtype)
        if isinstance(weight, Int4Matrix):
            name, kernel = self._int4_kernel(weight)
            self.used.add(name)
            return int4.Int4Linear(kernel, weight, bias, self.device, self.dtype)
        weight = weight.to(self.device, self.dtype)
        packer: Packer
        if self._fbgemm and survives_float16(weight):
            name, packer = "FBGEMM", fbgemm
        else:
            name, packer = ("oneDNN", onednn) if self._onednn else ("torch", plain)
        self.used.add(name)
        return packer(weight, bias)

    def rms_norm(self, weight: torch.Tensor, eps: float) -> Function:
        """Over the last axis. `weight` may have a row for each head."""
        weight, width = weight.to(self.device, self.dtype), weight.shape[-1]
        if self._tuned:  # on a CPU, torch's own is a dozen operators, and a step pays for each
            scale, floor = weight * math.sqrt(width), torch.tensor(math.sqrt(eps * width))
            return lambda x: (x * scale).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor))
        return lambda x: functional.rms_norm(x, (width,), None, eps) * weight

    def tune_encoder(self, encoder: torch.nn.Module) -> None:
        """Swap the linear layers inside one of transformers' models, which see many rows."""
        if not self._onednn:
            return
        self.used.add("oneDNN")
        gelus = {}
        for module in list(encoder.modules()):
            for first, activation in _MLP_PARTS:
                linear = getattr(module, first, None)
                if type(linear) is torch.nn.Linear and (gelu := _gelu_of(getattr(module, activation, None))):
                    gelus[linear] = gelu
                    setattr(module, activation, torch.nn.Identity())
            if type(module) is torch.nn.Linear:  # the owner of a subclass may read the weight itself
                packed = onednn(module.weight.data, module.bias, _ENCODER_ROWS, gelus.get(module))
                module.forward = packed  # type: ignore[method-assign, assignment]
                module.weight.data = module.weight.new_empty(0)  # its dtype and device still answer

    def _int4_kernel(self, matrix: Int4Matrix) -> tuple[str, int4.Kernel]:
        with self._checking:
            fast = self._fast_int4
        if fast and (fast[1] is not int4.Int4Pack or int4.Int4Pack.takes(matrix)):
            return fast
        return "int4 widening", int4.Widening

    @cached_property
    def _fast_int4(self) -> tuple[str, int4.Kernel] | None:
        """Checked only for a model that needs it."""
        fast: tuple[str, int4.Kernel] = (
            ("int4 bags", int4.Bagged) if self._tuned else ("int4pack", int4.Int4Pack)
        )
        suits = self._tuned or self.dtype == torch.bfloat16
        return (
            fast
            if suits and self._passes(fast[0], partial(int4.check, fast[1], self.device, self.dtype))
            else None
        )

    def _passes(self, name: str, check: Callable[[], None]) -> bool:
        try:
            check()
        except Exception as error:
            logger.warning("The %s kernel failed its check", name, exc_info=True)
            cause = "".join(f"{type(error).__name__}: {error}".splitlines()[:1])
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


def _check(packer: Packer, then: Function = torch.clone) -> None:
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    weight, bias = (random(83, 70) / 8).half().float(), random(83)
    for x, b in ((random(1, 70), None), (random(9, 70), bias), (random(2, 70, 33).mT, bias)):
        torch.testing.assert_close(packer(weight, b)(x), then(plain(weight, b)(x)), atol=5e-5, rtol=0)


def _check_onednn() -> None:
    _check(onednn)
    for gelu in ("tanh", "none"):
        _check(partial(onednn, rows=_ENCODER_ROWS, gelu=gelu), partial(functional.gelu, approximate=gelu))
