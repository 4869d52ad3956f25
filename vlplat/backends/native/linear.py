"""Linear layers: plain torch, and faster forms for float32 on a CPU.

The faster forms use operators that torch does not promise to keep, so each is checked before it is trusted.
"""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

logger = logging.getLogger(__name__)

Linear = Callable[[torch.Tensor], torch.Tensor]
Packer = Callable[[torch.Tensor, torch.Tensor | None], Linear]


def plain(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    return partial(functional.linear, weight=weight, bias=bias)


def onednn(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    """Weights prepacked once into oneDNN's blocked layout."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


def fbgemm(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    """Weights kept in 16 bits and widened in registers. Decoding waits on memory, so this nearly doubles it."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: multiply(x, packed)


def survives_float16(weight: torch.Tensor) -> bool:
    """True of weights stored in 16 bits: only those a million times smaller than the largest lose a bit."""
    largest = max(float(weight.max()), -float(weight.min()))
    error = max(float((rows - rows.half()).abs_().max()) for rows in weight.split(1024))
    return error <= largest * 2**-20


class Kernels:
    """Picks the fastest form that passed its check, and remembers what it picked."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.notices: list[str] = []
        self._used: Counter[str] = Counter()
        tuned = {"oneDNN": onednn, "FBGEMM": fbgemm} if (device.type, dtype) == ("cpu", torch.float32) else {}
        self._packers = {name: packer for name, packer in tuned.items() if self._works(name, packer)}

    def __str__(self) -> str:
        return ", ".join(sorted(self._used)) or "torch"

    def linear(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Linear:
        """For the decoder, which mostly sees a few rows."""
        narrow = "FBGEMM" in self._packers and survives_float16(weight)
        return self._pack("FBGEMM" if narrow else "oneDNN", weight, bias)

    def tune_encoder(self, encoder: torch.nn.Module) -> None:
        """Swap the linear layers of one of transformers' modules, which see many rows."""
        if "oneDNN" not in self._packers:
            return
        for module in encoder.modules():
            if type(module) is torch.nn.Linear:  # a subclass's owner may read the weight itself
                module.forward = self._pack("oneDNN", module.weight.data, module.bias)  # type: ignore[assignment]
                # Its dtype and device still answer; its memory is freed.
                module.weight.data = module.weight.data.new_empty(0)

    def _pack(self, name: str, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        self._used[name if name in self._packers else "torch"] += 1
        return self._packers.get(name, plain)(weight, bias)

    def _works(self, name: str, packer: Packer) -> bool:
        random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        weight, bias = random(83, 70).half().float(), random(83)
        try:
            for x, b in ((random(1, 70), None), (random(9, 70), bias), (random(2, 70, 33).mT, bias)):
                torch.testing.assert_close(packer(weight, b)(x), plain(weight, b)(x), atol=1e-4, rtol=1e-4)
        except Exception as error:
            logger.warning("The %s kernel failed its check", name, exc_info=True)
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            self.notices.append(f"The {name} kernel failed its check ({cause}), so a slower one is used.")
            return False
        return True
