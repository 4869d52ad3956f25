"""Gemma's tensors beside its layers: the per-layer embeddings are read here, and the audio tower never."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from vlplat.models.custom_layer import Operations
from vlplat.models.families.gemma.config import gemma_spec
from vlplat.models.loader.base import Ends, ReadTensor
from vlplat.models.loader.decoder_config import RopeAxes
from vlplat.models.loader.device_spec import DeviceSpecs
from vlplat.models.loader.transformers import TransformersLoader
from vlplat.models.specs import DecoderSpec
from vlplat.models.weights.files import Shape, check_shapes
from vlplat.models.weights.projection import Projection
from vlplat.models.weights.stored_matrix import StoredMatrix

_TABLE, _PROJECTION, _NORM = (
    f"model.language_model.{name}.weight"
    for name in ("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm")
)
_AUDIO = ("model.audio_tower.", "model.embed_audio.")
_KEYS_OR_VALUES = re.compile(r"model\.language_model\.layers\.(\d+)\.self_attn\.[kv]_")


class GemmaLoader(TransformersLoader):
    def decoder_spec(self, config: Any, rope_axes: RopeAxes) -> DecoderSpec:
        return gemma_spec(config)

    def is_used(self, name: str) -> bool:
        """Checkpoints hold the key and value weights of layers that read another's cache, too."""
        if (match := _KEYS_OR_VALUES.match(name)) and int(match[1]) < len(self.spec.layers):
            return self.spec.layers[int(match[1])].cache_source is None
        return not name.startswith(_AUDIO)

    def check_ends(self, stored: Mapping[str, Shape]) -> None:
        super().check_ends(self._for_shell(stored))

    def load_ends(self, stored: Mapping[str, Shape], read: ReadTensor, device_specs: DeviceSpecs) -> Ends:
        ends = super().load_ends(self._for_shell(stored), read, device_specs)
        if not self.spec.layer_input_width:
            return ends
        table = self.stored_table(read, _TABLE, self.spec.layer_input_width)
        return replace(ends, load_layer_inputs=partial(PerLayerEmbeddings, self.spec, read, table))

    def shell_config(self) -> Any:
        config = super().shell_config()
        if hasattr(config, "audio_config"):
            config.audio_config = None
        if self.spec.layer_input_width:
            config.get_text_config().hidden_size_per_layer_input = 0
        return config

    def _for_shell(self, stored: Mapping[str, Shape]) -> Mapping[str, Shape]:
        """The others are checked on the way. transformers would widen their table, which is gigabytes."""
        if not (width := self.spec.layer_input_width):
            return stored
        rows = max(self.spec.vocabulary, self._config.get_text_config().vocab_size_per_layer_input)
        own = {
            _TABLE: (rows, width),
            _PROJECTION: (width, self.spec.hidden),
            _NORM: (width // len(self.spec.layers),),
        }
        check_shapes({name: stored[name] for name in own if name in stored}, own)
        return {name: shape for name, shape in stored.items() if name not in own}


class PerLayerEmbeddings:
    """A token's input to each layer: its row of a second table, and a projection of its embedding."""

    def __init__(
        self, spec: DecoderSpec, read: ReadTensor, table: StoredMatrix, operations: Operations
    ) -> None:
        norm = read(_NORM)
        self._look_up = operations.embedding(table, spec.vocabulary)
        self._project = operations.fused([Projection(read(_PROJECTION))])
        self._norm = operations.rms_norm(norm, spec.layers[0].norm_eps, True)
        self._width, self._hidden = len(norm), spec.hidden

    def __call__(self, token_ids: torch.Tensor, embeddings: torch.Tensor) -> torch.Tensor:
        projected = self._project(embeddings).mul_(self._hidden**-0.5).unflatten(1, (-1, self._width))
        rows = self._look_up(token_ids).view_as(projected)
        return self._norm(projected).add_(rows, alpha=self._width**0.5).mul_(0.5**0.5)
