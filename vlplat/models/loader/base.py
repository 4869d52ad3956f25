"""What a family hands the native engine: a model worked out from its config, and the way to load it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import torch

from vlplat.models.checkpoint import Checkpoint
from vlplat.models.custom_layer import LayerInputs, Operations
from vlplat.models.loader.device_spec import DeviceSpecs
from vlplat.models.specs import DecoderSpec
from vlplat.models.weights.experts import UnfusedFiles
from vlplat.models.weights.files import Shape, WeightFiles, check_shapes
from vlplat.models.weights.layers import LayerWeights, layer_tensors, read_projection
from vlplat.models.weights.projection import read_float
from vlplat.models.weights.quantization import Scheme, detect_scheme
from vlplat.models.weights.stored_matrix import Matrix, StoredMatrix, Unread
from vlplat.placement.sharding import UNCUT, WHOLE, Cut, Shard
from vlplat.protocol.errors import VlplatError, launch_error

HEAD_TABLE, EMBEDDING_TABLE = "lm_head.weight", "embed_tokens.weight"  # how transformers' names end
_DRAFT_PREFIX = "mtp."  # Qwen3.5's head for guessing further tokens, which is not used


class ReadTensor(Protocol):
    def __call__(self, name: str, rows: range | None = None, /) -> torch.Tensor: ...


@dataclass(frozen=True)
class Ends:
    """All but the decoder's layers. A rank has its own rows of the embeddings and the head."""

    embedding: Matrix
    final_norm: torch.Tensor
    take_head: Callable[[], Matrix]  # once: the engine keeps its own, packed. It may be the embedding.
    vision: torch.nn.Module  # it may hold the embedding table too
    # A row for each image token: its embedding, then what is added after each of the first layers, if any.
    encode_image: Callable[[Mapping[str, torch.Tensor]], torch.Tensor]
    load_layer_inputs: Callable[[Operations], LayerInputs] | None = None  # on the embeddings' device
    unread: Unread = field(default_factory=dict)  # the kernels read and pack them one by one


@dataclass(frozen=True)
class NativeModel:
    spec: DecoderSpec
    ends: Ends
    layers: Sequence[LayerWeights]
    notices: Sequence[str]


class ModelLoader(ABC):
    spec: DecoderSpec
    narrow_embeddings = False  # the table keeps the width that it is stored in
    can_shard = False  # `load_ends` reads the tables with `own_rows`
    needs_head = True  # an embedding model's checkpoint may have none
    shard = WHOLE
    defers = False  # `load_ends` may leave matrices in their files, and give each as a `StoredMatrix`
    _computed: Set[str] = frozenset()

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @abstractmethod
    def layer_prefix(self, stored: Mapping[str, Shape]) -> str:
        """What stands before a layer's number in its tensors' names."""

    @abstractmethod
    def vision_elements(self) -> int: ...

    def vision_matrices(self) -> int:
        """How many of those are in plain linear layers, which the kernels pack."""
        linears = (module for module in self._hollow_vision().modules() if type(module) is torch.nn.Linear)
        return sum(module.weight.numel() for module in linears)

    def _hollow_vision(self) -> torch.nn.Module:
        """Left empty, the encoder is planned as if none of it were packed."""
        return torch.nn.Module()

    @abstractmethod
    def is_tied(self, stored: Mapping[str, Shape]) -> bool:
        """Whether the embedding table is the output head too."""

    @abstractmethod
    def load_ends(self, stored: Mapping[str, Shape], read: ReadTensor, device_specs: DeviceSpecs) -> Ends:
        """`stored` has every tensor outside the decoder's layers. One that is missing fails by name."""

    @abstractmethod
    def check_ends(self, stored: Mapping[str, Shape]) -> None:
        """Raises as `load_ends` would."""

    def is_used(self, name: str) -> bool:
        """A stored tensor that is not used is neither checked nor read."""
        return not name.startswith(_DRAFT_PREFIX) and (self.needs_head or not name.endswith(HEAD_TABLE))

    def unfused(self, files: WeightFiles) -> WeightFiles:
        """With each expert's matrices under the names that its spec gives."""
        return UnfusedFiles(files, self.spec, self.layer_prefix(files.shapes))

    def unpacked_shapes(self, files: WeightFiles) -> dict[str, Shape]:
        """Of every tensor, as it would be if no layer were quantised. An adapter may name unused ones too."""
        shapes = {name: shape for name, shape in files.shapes.items() if not self.is_used(name)}
        shapes |= self._beside_layers(files).shapes
        for layer in self.layer_tensors(files.shapes, None):
            shapes |= layer
        return shapes

    def check(self, files: WeightFiles) -> None:
        self.check_ends(self._beside_layers(self.unfused(files)).shapes)

    def layer_tensors(self, stored: Mapping[str, Shape], scheme: Scheme | None) -> list[dict[str, Shape]]:
        prefix, layers = self.layer_prefix(stored), enumerate(self.spec.layers)
        return [layer_tensors(layer, f"{prefix}{index}.", scheme, stored) for index, layer in layers]

    def indivisible(self, ranks: int) -> str | None:
        """What of the model cannot be shared out between so many ranks, if anything."""
        if ranks == 1:
            return None
        if ranks > self.spec.vocabulary:
            return f"vocabulary of {self.spec.vocabulary}"
        return (
            self.spec.indivisible(ranks)
            if self.can_shard
            else f"weights, which {type(self).__name__} reads whole"
        )

    def load(
        self, files: WeightFiles, device_specs: DeviceSpecs, shard: Shard = WHOLE, defers: bool = False
    ) -> NativeModel:
        if indivisible := self.indivisible(shard.count):
            raise _unshared(shard, indivisible)
        files = self.unfused(files)
        scheme, prefix = detect_scheme(self.checkpoint, files.shapes), self.layer_prefix(files.shapes)
        rest = self._beside_layers(files)
        layers = [
            LayerWeights(
                files,
                f"{prefix}{index}.",
                scheme,
                {} if shard == WHOLE else layer.cuts(shard),
                sensitive=layer.sensitive,
            )
            for index, layer in enumerate(self.spec.layers)
        ]
        own = copy.copy(self)  # so that `load_ends` is called in one way, whatever these are
        own.shard, own.defers, own._computed = shard, defers, files.computed
        ends = own.load_ends(rest.shapes, rest.read, device_specs)
        if shard == WHOLE:
            return NativeModel(self.spec, ends, layers, rest.notices)
        if len(ends.embedding) != len(shard.of_width(self.spec.vocabulary)):
            raise _unshared(shard, f"weights, which {type(self).__name__} reads whole")
        return NativeModel(self.spec.sharded(shard), ends, layers, rest.notices)

    def own_rows(self, read: ReadTensor, table: str) -> torch.Tensor:
        """This rank's, of a table that has one for each token."""
        return read(table) if self.shard == WHOLE else read(table, self.shard.of_width(self.spec.vocabulary))

    def head_rows(self, files: WeightFiles, tokens: Sequence[int]) -> list[torch.Tensor]:
        """In float32, whichever rank has them."""
        rest = self._beside_layers(self.unfused(files))
        ending = EMBEDDING_TABLE if self.is_tied(rest.shapes) else HEAD_TABLE
        table = next(name for name in rest.shapes if name.endswith(ending))
        return [rest.read(table, range(token, token + 1))[0].float() for token in tokens]

    def stored_matrix(self, read: ReadTensor, name: str, rows: range, width: int) -> StoredMatrix:
        return StoredMatrix(partial(read, name), rows, width, name in self._computed)

    def stored_table(self, read: ReadTensor, name: str, width: int) -> StoredMatrix:
        """As `own_rows`, unread."""
        return self.stored_matrix(read, name, self.shard.of_width(self.spec.vocabulary), width)

    def _beside_layers(self, files: WeightFiles) -> "_Widened":
        """It checks the layers' shapes on the way."""
        scheme, prefix = detect_scheme(self.checkpoint, files.shapes), self.layer_prefix(files.shapes)
        used = {
            name: shape
            for name, shape in files.shapes.items()
            if self.is_used(name) and not (scheme and scheme.is_unused(name))
        }
        in_layers = {name: shape for name, shape in used.items() if name.startswith(prefix)}
        expected = self.layer_tensors(in_layers, scheme)
        check_shapes(in_layers, {name: shape for layer in expected for name, shape in layer.items()})
        return _Widened(files, self._outside_layers(used), scheme)

    def _outside_layers(self, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        inside = self.layer_prefix(stored)
        return {n: shape for n, shape in stored.items() if self.is_used(n) and not n.startswith(inside)}

    def widened_shapes(self, stored: Mapping[str, Shape], scheme: Scheme | None) -> list[Shape]:
        """Of the quantised matrices outside the decoder's layers, which are read into float32."""
        return [linear.shape for linear in scheme.linears(self._outside_layers(stored))] if scheme else []


def _unshared(shard: Shard, what: str) -> VlplatError:
    return launch_error(f"--tp {shard.count} does not divide this model's {what}. Give --tp 1.")


class _Widened:
    """Some tensors, with any quantised linear layer among them given as an ordinary one."""

    def __init__(self, files: WeightFiles, stored: Mapping[str, Shape], scheme: Scheme | None) -> None:
        self._files, self._scheme, self.shapes = files, scheme, dict(stored)
        linears = scheme.linears(stored) if scheme else []
        self._packed = [linear.name for linear in linears]
        self.notices: list[str] = []
        for linear in linears:
            found = {
                name: self.shapes.pop(name) for name in (f"{linear.name}.{part}" for part in linear.stored)
            }
            check_shapes(found, linear.tensors)
            self.shapes[f"{linear.name}.weight"] = linear.shape
        if self._packed:
            self.notices.append(
                f"{len(self._packed):,} quantised layers lie outside the decoder's blocks ({self._packed[0]} "
                "is one). They are kept in floating point."
            )

    def read(self, name: str, rows: range | None = None, /) -> torch.Tensor:
        layer = name.removesuffix(".weight")
        if layer in self._packed:
            cut = UNCUT if rows is None else Cut((rows,))
            return read_projection(self._files, layer, self._scheme, cut).dense()
        if rows is not None:
            return read_float(self._files, name, rows)
        return read_float(self._files, name) if name.endswith(".weight") else self._files.read(name)
