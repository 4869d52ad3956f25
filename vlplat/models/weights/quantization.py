"""Which quantisation a checkpoint has, if any, and the tensors that a packed linear layer is stored as."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vlplat.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from vlplat.models.weights.files import Shape

_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # older tools write only these
_LAYOUTS = {"awq": ("gemm",), "gptq": ("gptq", "gptq_v2")}
# Tensors that give away another scheme, where no config names one.
_TELLTALES = {
    ".weight_packed": "compressed-tensors",
    ".weight_scale": "fp8",
    ".weight_scale_inv": "fp8",
    ".absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
}


@dataclass(frozen=True)
class Scheme:
    method: str
    bits: int | None = None
    layout: str | None = None
    group_size: int = 128  # -1: a whole row. The stored shapes overrule it.

    def __str__(self) -> str:
        details = [f"{self.bits}-bit" if self.bits else "", self.method]
        unusual = self.layout and self.layout not in _LAYOUTS.get(self.method, ())
        return " ".join(filter(None, details)) + (f" in the {self.layout} layout" if unusual else "")

    @property
    def is_supported(self) -> bool:
        return self.bits == 4 and self.layout in _LAYOUTS.get(self.method, ())

    def groups(self, inputs: int) -> int:
        return 1 if self.group_size < 1 else -(-inputs // self.group_size)

    def tensors(self, name: str, outputs: int, inputs: int, groups: int) -> dict[str, Shape]:
        """An int32 holds eight weights: AWQ packs along the outputs, and GPTQ along the inputs."""
        codes = (inputs, outputs // 8) if self.method == "awq" else (inputs // 8, outputs)
        shapes = {"qweight": codes, "qzeros": (groups, outputs // 8), "scales": (groups, outputs)}
        return {f"{name}.{part}": shape for part, shape in shapes.items()}


def detect_scheme(checkpoint: Checkpoint, stored: Mapping[str, Shape]) -> Scheme | None:
    """`stored` is empty where only the config is at hand."""
    if (stated := _stated(checkpoint.config)) is not None:
        return _from_config(stated)
    shown = _from_tensors(stored)
    for name, method in _SIDE_FILES.items():
        # A side file can outlive the weights that it described.
        if (shown or not stored) and (checkpoint.folder / name).is_file():
            return _from_config({"quant_method": method} | checkpoint.read_json(name))
    return shown


def _stated(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    if isinstance(own := config.get("quantization_config"), dict) and own:
        return own
    nested = (_stated(part) for part in config.values() if isinstance(part, dict))
    return next((stated for stated in nested if stated is not None), None)


def _from_config(stated: Mapping[str, Any]) -> Scheme:
    bitsandbytes = stated.get("load_in_4bit") or stated.get("load_in_8bit")
    method = str(stated.get("quant_method") or ("bitsandbytes" if bitsandbytes else "unnamed")).lower()
    if method not in _LAYOUTS:
        groups = [group.get("weights") or {} for group in (stated.get("config_groups") or {}).values()]
        bits = max((group.get("num_bits", 8) for group in groups), default=stated.get("bits"))
        return Scheme(method, 4 if stated.get("load_in_4bit") else bits)
    keys = ("version", "format") if method == "awq" else ("checkpoint_format", "format")
    layout = next((str(stated[key]).lower() for key in keys if stated.get(key)), _LAYOUTS[method][0])
    if stated.get("is_marlin_format"):
        layout = "marlin"
    elif method == "awq" and not stated.get("zero_point", True):
        layout = "symmetric"
    elif stated.get("backend") == "llm-awq":
        layout = "llm-awq"
    group_size = stated.get("group_size") or stated.get("q_group_size") or 128
    return Scheme(method, stated.get("bits") or stated.get("w_bit") or 4, layout, group_size)


def _from_tensors(stored: Mapping[str, Shape]) -> Scheme | None:
    for name, codes in stored.items():
        if name.endswith(".qweight"):
            scales, zeros = (stored.get(name.replace(".qweight", part)) for part in (".scales", ".qzeros"))
            if not (scales and zeros and len(scales) == len(zeros) == len(codes) == 2 and scales[1]):
                return Scheme("unnamed packed")
            method = "gptq" if codes[1] == scales[1] else "awq"
            return Scheme(method, 32 * zeros[1] // scales[1], _LAYOUTS[method][0])
    found = (method for ending, method in _TELLTALES.items() if any(name.endswith(ending) for name in stored))
    return next(map(Scheme, found), None)
