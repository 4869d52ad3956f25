"""A checkpoint in transformers format: its own model serves as the encoder, with no decoder layers."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch

from vlplat.models.checkpoint import Checkpoint
from vlplat.models.loader.base import EMBEDDING_TABLE, HEAD_TABLE, Ends, ModelLoader, ReadTensor
from vlplat.models.loader.decoder_config import RopeAxes, decoder_spec
from vlplat.models.loader.device_spec import DeviceSpec, DeviceSpecs
from vlplat.models.loader.pretrained import check_loadable, elements, hollow_model, load_config
from vlplat.models.loader.stand_ins import load_without_matrices
from vlplat.models.specs import DecoderSpec
from vlplat.models.weights.files import Shape
from vlplat.models.weights.projection import CPU
from vlplat.models.weights.stored_matrix import Matrix, StoredMatrix, narrowed
from vlplat.placement.sharding import WHOLE
from vlplat.protocol.errors import launch_error

_LAYER_PREFIXES = (
    "model.language_model.layers.",
    "language_model.model.layers.",
    "language_model.layers.",
    "model.text_model.layers.",
    "model.layers.",
)
_TABLES = (HEAD_TABLE, EMBEDDING_TABLE)


class TransformersLoader(ModelLoader):
    narrow_embeddings = True
    can_shard = True

    def __init__(
        self, checkpoint: Checkpoint, rope_axes: RopeAxes, encode_image: Callable[..., torch.Tensor]
    ) -> None:
        super().__init__(checkpoint)
        self._encode_image, self._config = encode_image, load_config(checkpoint)
        self.spec = self.decoder_spec(self._config, rope_axes)

    def decoder_spec(self, config: Any, rope_axes: RopeAxes) -> DecoderSpec:
        deepstack = getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None) or ()
        return replace(decoder_spec(config.get_text_config(), rope_axes), deepstack_layers=len(deepstack))

    def layer_prefix(self, stored: Mapping[str, Shape]) -> str:
        used = (prefix for prefix in _LAYER_PREFIXES if any(name.startswith(prefix) for name in stored))
        return next(used, _LAYER_PREFIXES[0])

    def vision_elements(self) -> int:
        tables = self.spec.vocabulary * self.spec.hidden * (1 if self.is_tied({}) else 2)
        return elements(self._hollow_shell.parameters()) - tables - self.spec.hidden

    def is_tied(self, stored: Mapping[str, Shape]) -> bool:
        shell = self._hollow_shell
        both_stored = sum(name.endswith(_TABLES) and self.is_used(name) for name in stored) > 1
        return shell.get_output_embeddings().weight is shell.get_input_embeddings().weight and not both_stored

    def check_ends(self, stored: Mapping[str, Shape]) -> None:
        check_loadable(stored, self.shell_config())

    def load_ends(self, stored: Mapping[str, Shape], read: ReadTensor, device_specs: DeviceSpecs) -> Ends:
        vision, home, hidden = device_specs.vision, device_specs.embeddings, self.spec.hidden

        tables = {n for n in stored if n.endswith(_TABLES) and stored[n] == (self.spec.vocabulary, hidden)}
        shapes = {**stored, **dict.fromkeys(tables, (len(self.shard.of_width(self.spec.vocabulary)), hidden))}

        def read_now(name: str) -> torch.Tensor:
            return DeviceSpec(CPU, vision.dtype).take(
                self.own_rows(read, name) if name in tables else read(name)
            )

        with _without_load_report():
            shell, names = load_without_matrices(shapes, read_now, self.shell_config(), vision.dtype)

        def take_table(own: torch.Tensor) -> Matrix:
            return self.stored_table(read, names.pop(own), hidden) if own in names else own.data

        table, output = shell.get_input_embeddings(), shell.get_output_embeddings()
        embedding, is_tied = take_table(table.weight), output.weight is table.weight
        if not (self.defers and isinstance(embedding, StoredMatrix)):
            embedding = torch.nn.Parameter(narrowed(embedding, home.device, home.dtype), requires_grad=False)
        heads = [embedding if is_tied else take_table(output.weight)]
        shell.set_output_embeddings(None)
        final_norm = shell.get_decoder().norm.weight.data
        table.weight = None  # it stays in the shell, but must not follow it to the encoder's device

        matrices = {
            own: self.stored_matrix(read, name, range(stored[name][0]), stored[name][1])
            for own, name in names.items()
        }
        unread = {
            module: matrices[module.weight]
            for module in shell.modules()
            if self.defers and type(module) is torch.nn.Linear and module.weight in matrices
        }
        left = {module.weight for module in unread}
        for own in filter(lambda own: own not in left, matrices):
            own.data = read_now(names[own])
        if not any(own.is_meta for own in chain(shell.parameters(), shell.buffers())):  # the audit's to name
            shell.to(vision.device)
        if self.shard == WHOLE and isinstance(embedding, torch.Tensor):
            table.weight = embedding
        else:  # an encoder must not take a rank's rows for the whole table
            table.weight = torch.nn.Parameter(vision.take(torch.empty(0, hidden)), requires_grad=False)
        if self.shard != WHOLE:
            table.register_forward_pre_hook(_refuse_lookup)
        return Ends(embedding, final_norm, heads.pop, shell, partial(self._encode_image, shell), None, unread)

    def _hollow_vision(self) -> torch.nn.Module:
        shell = self._hollow_shell
        return torch.nn.ModuleList(
            part for part in shell.children() if part is not shell.get_output_embeddings()
        )

    @cached_property
    def _hollow_shell(self) -> Any:
        return hollow_model(self.shell_config())

    def shell_config(self) -> Any:
        config = copy.deepcopy(self._config)
        text = config.get_text_config()
        text.num_hidden_layers = 0
        if getattr(text, "layer_types", None):
            text.layer_types = []
        if self.shard != WHOLE:
            text.vocab_size, text.pad_token_id = len(self.shard.of_width(self.spec.vocabulary)), None
        for part in (config, text):
            vars(part).pop("quantization_config", None)
            if not self.needs_head:  # so that transformers does not miss it
                part.tie_word_embeddings = True
        return config


def _refuse_lookup(*_: object) -> None:
    raise launch_error(
        "This model's vision encoder reads the embedding table, which --tp shares out. Give --tp 1."
    )


@contextmanager
def _without_load_report() -> Iterator[None]:
    """`load_model` checks what matters in the report."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
