"""What a family hands the native engine: the decoder's shape and tensors, and the vision encoder."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vlplat.models.checkpoint import Checkpoint, missing_weights, name_some
from vlplat.models.pretrained import load_config, load_model, model_context
from vlplat.protocol.errors import launch_error

if TYPE_CHECKING:
    from vlplat.models.family import Family

_DECODERS = {"llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"}
# "dynamic" equals "default" within the model's positions, and the context never goes past those.
_ROPE_TYPES = {"default", "dynamic", "linear", "llama3", "yarn"}
_LAYER_PREFIXES = (
    "model.language_model.layers.",
    "language_model.model.layers.",
    "language_model.layers.",
    "model.text_model.layers.",
    "model.layers.",
)


@dataclass(frozen=True)
class DecoderSpec:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    context: int
    rope_frequencies: torch.Tensor
    rope_axes: list[int]
    rope_scale: float


@dataclass(frozen=True)
class NativeModel:
    spec: DecoderSpec
    embedding: torch.Tensor
    final_norm: torch.Tensor
    head: torch.Tensor
    # One layer's tensors, under Llama's names, read when asked so that no second copy of the model exists.
    read_layer: Callable[[int], dict[str, torch.Tensor]]
    vision: torch.nn.Module
    # A row for each image token: its embedding, then what is added after each of the first layers, if any.
    encode_image: Callable[[Mapping[str, torch.Tensor]], torch.Tensor]


def decoder_refusal(checkpoint: Checkpoint) -> str | None:
    config = load_config(checkpoint)
    text = config.get_text_config()
    if any(getattr(part, "quantization_config", None) for part in (config, text)):
        return "it does not read quantised weights"
    if text.model_type not in _DECODERS or text.hidden_act != "silu":
        return f"it has no {text.model_type!r} decoder with {getattr(text, 'hidden_act', 'that activation')}"
    if (rope := text.rope_parameters["rope_type"]) not in _ROPE_TYPES:
        return f"it has no {rope!r} RoPE"
    window = getattr(text, "sliding_window", None)
    if window and window < model_context(config) and getattr(text, "use_sliding_window", True):
        return "it has no sliding-window attention"
    if checkpoint.weight_files()[0].suffix != ".safetensors":
        return "it reads safetensors files only"
    return None


def load_native_model(
    family: Family, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
) -> NativeModel:
    config = load_config(checkpoint)
    text = config.get_text_config()
    spec = _decoder_spec(family, config)
    layers = _LayerReader(checkpoint, _layer_shapes(text, spec), spec.layers, device, dtype)

    # With no decoder layers, transformers loads the rest by its own renaming and tying rules.
    text.num_hidden_layers = 0
    if getattr(text, "layer_types", None):
        text.layer_types = []
    with _without_load_report():
        shell = load_model(checkpoint, config, device, dtype)
    embedding, head = shell.get_input_embeddings().weight, shell.get_output_embeddings().weight
    final_norm = shell.get_decoder().norm.weight
    shell.set_output_embeddings(None)  # the engine keeps its own, packed
    encode = partial(family.encode_image, shell)
    return NativeModel(spec, embedding.data, final_norm.data, head.data, layers.read, shell, encode)


@contextmanager
def _without_load_report() -> Iterator[None]:
    """The report would list every decoder layer as unexpected; `load_model` checks what matters in it."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _decoder_spec(family: Family, config: Any) -> DecoderSpec:
    text = config.get_text_config()
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    rope = text.rope_parameters
    if rope["rope_type"] == "default":
        frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](text)
    return DecoderSpec(
        layers=text.num_hidden_layers,
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        head_dim=head_dim,
        norm_eps=text.rms_norm_eps,
        context=model_context(config),
        rope_frequencies=frequencies,
        rope_axes=family.rope_axes(text, head_dim // 2),
        rope_scale=scale,
    )


def _layer_shapes(text: Any, spec: DecoderSpec) -> dict[str, list[int]]:
    """Every tensor that the config implies for one layer."""
    hidden, inner = text.hidden_size, text.intermediate_size
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    attention_bias, mlp_bias = getattr(text, "attention_bias", False), getattr(text, "mlp_bias", False)
    qkv_bias = attention_bias or text.model_type.startswith("qwen2")
    linears = {
        "self_attn.q_proj": (queries, hidden, qkv_bias),
        "self_attn.k_proj": (keys, hidden, qkv_bias),
        "self_attn.v_proj": (keys, hidden, qkv_bias),
        "self_attn.o_proj": (hidden, queries, attention_bias),
        "mlp.gate_proj": (inner, hidden, mlp_bias),
        "mlp.up_proj": (inner, hidden, mlp_bias),
        "mlp.down_proj": (hidden, inner, mlp_bias),
    }
    shapes = {"input_layernorm.weight": [hidden], "post_attention_layernorm.weight": [hidden]}
    for name, (rows, columns, bias) in linears.items():
        shapes[f"{name}.weight"] = [rows, columns]
        if bias:
            shapes[f"{name}.bias"] = [rows]
    if text.model_type.startswith("qwen3"):
        shapes |= {"self_attn.q_norm.weight": [spec.head_dim], "self_attn.k_norm.weight": [spec.head_dim]}
    return shapes


class _LayerReader:
    """Checks all the decoder's tensors against the files' headers before any is read."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        shapes: dict[str, list[int]],
        layers: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._names, self._device, self._dtype = list(shapes), device, dtype
        self._files, stored = {}, {}
        for path in checkpoint.weight_files():
            with safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    self._files[name], stored[name] = path, file.get_slice(name).get_shape()
        used = (prefix for prefix in _LAYER_PREFIXES if any(name.startswith(prefix) for name in stored))
        self._prefix = next(used, _LAYER_PREFIXES[0])

        wanted = {f"{self._prefix}{i}.{name}": shape for i in range(layers) for name, shape in shapes.items()}
        if missing := [name for name in wanted if name not in stored]:
            raise missing_weights(missing)
        present = [name for name in stored if name.startswith(self._prefix) and "inv_freq" not in name]
        if wrong := [name for name in present if wanted.get(name) != stored[name]]:
            raise launch_error(f"The weights {name_some(wrong)} differ from what config.json describes.")

    def read(self, layer: int) -> dict[str, torch.Tensor]:
        tensors = {}
        for name in self._names:
            stored = f"{self._prefix}{layer}.{name}"
            with safe_open(self._files[stored], framework="pt") as file:
                tensors[name] = file.get_tensor(stored).to(self._device, self._dtype, copy=True)
        return tensors
