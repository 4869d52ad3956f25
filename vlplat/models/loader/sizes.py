"""Counting a model's weights from its config, and from its tensors' headers where they are at hand."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from vlplat.models.catalogue import Quantised
from vlplat.models.checkpoint import Checkpoint
from vlplat.models.loader.base import ModelLoader
from vlplat.models.loader.pretrained import (
    decoder_layers,
    dynamic_factor,
    elements,
    hollow_model,
    load_config,
    model_context,
)
from vlplat.models.specs import Cuts, DeltaNetSpec, LayerSpec, LinearSpec, Parts
from vlplat.models.weights.files import Shape, WeightFiles
from vlplat.models.weights.formats.codes import Coding
from vlplat.models.weights.layers import stored_parts
from vlplat.models.weights.quantization import QuantisedLinear, Scheme, scheme_of
from vlplat.models.weights.rounding import split_bytes
from vlplat.placement.footprint import CacheSpec, LayerShard, LayerSize, RankSize, Shardings
from vlplat.placement.limits import MOST_RANKS
from vlplat.placement.sharding import UNCUT, Shard

Sizes = dict[str, Any]  # some of a Footprint's fields

_WITHOUT_KV = ("linear_attention", "mamba", "conv")


def loader_sizes(loader: ModelLoader, files: WeightFiles, scheme: Scheme | None) -> Sizes:
    spec, stored = loader.spec, loader.unfused(files).shapes
    layers, shardings = _decoder_sizes(loader, loader.layer_prefix(stored), scheme, stored)
    return {
        "context": spec.context,
        "longest_context": spec.longest_context,
        "hidden": spec.hidden,
        "whole_images": spec.sees_whole_images,
        **_widths(spec.layers),
        "vocabulary": spec.vocabulary,
        "layer_input_width": spec.layer_input_width,
        "vision": loader.vision_elements(),
        "tied": loader.is_tied(files.shapes),
        "layers": layers,
        "shardings": shardings,
    }


def twin_sizes(loader: ModelLoader, twin: Quantised) -> Sizes:
    """Of a catalogue entry that has this model's shape, in 4 bits with groups of 128."""
    skipped = [f"re:{twin.unquantised}"] if twin.unquantised else []
    scheme = scheme_of({"quant_method": "awq", "modules_to_not_convert": skipped})
    layers, shardings = _decoder_sizes(loader, "layers.", scheme, {})
    return {"quantised_ref": twin.ref, "quantised_layers": layers, "quantised_shardings": shardings}


def _widths(layers: Sequence[LayerSpec]) -> dict[str, int]:
    return {
        "inner": max(layer.feed_forward.activations(layer.hidden) for layer in layers) // 3,
        "query_width": max(layer.mixer.widths[0] for layer in layers),
        "kv_width": max(layer.mixer.cache.token_width for layer in layers),
    }


def _decoder_sizes(
    loader: ModelLoader, prefix: str, scheme: Scheme | None, stored: Mapping[str, Shape]
) -> tuple[list[LayerSize], Shardings]:
    """Layers of one kind are sharded once, which keeps this quick and the footprint small."""
    spec, sizes, kinds = loader.spec, [], dict[object, tuple[int, _LayerKind]]()
    for index, layer in enumerate(spec.layers):
        parts = list(stored_parts(layer, own := f"{prefix}{index}.", scheme, stored))
        size = _layer_size(parts, layer.cache)
        floats = dict(part for part in parts if isinstance(part, tuple))
        size.spared_matrices, size.sensitive_matrices = (
            sum(math.prod(floats.get(f"{own}{name}.weight", (0,))) for name in names)
            for names in (DeltaNetSpec.gates, layer.sensitive)
        )
        if (key := (layer.mixer, layer.feed_forward, repr(size))) not in kinds:
            kinds[key] = len(kinds), _LayerKind(layer, own, parts)
        sizes.append(size.model_copy(update={"kind": kinds[key][0]}))

    def rank_size(shard: Shard) -> RankSize:
        layers = [kind.layer.sharded(shard) for _, kind in kinds.values()]
        shards = [kind.shard(layer, shard) for (_, kind), layer in zip(kinds.values(), layers, strict=True)]
        return RankSize(layers=shards, vocabulary=len(shard.of_width(spec.vocabulary)), **_widths(layers))

    return sizes, {
        count: loader.indivisible(count) or [rank_size(Shard(rank, count)) for rank in range(count)]
        for count in range(2, MOST_RANKS + 1)
    }


class _LayerKind:
    """A rank holds a part's bytes as it does its elements, but for the groups that its cut splits."""

    def __init__(
        self, layer: LayerSpec, prefix: str, stored: Iterable[tuple[str, Shape] | QuantisedLinear]
    ) -> None:
        self.layer, self._whole = layer, _elements(layer.parts())
        self._floats: dict[str, Counter[str]] = {"matrices": Counter(), "vectors": Counter()}
        self._packed: dict[str, tuple[Coding, Shape]] = {}
        for part in stored:
            if isinstance(part, QuantisedLinear):
                self._packed[part.name.removeprefix(prefix)] = part.coding, part.shape
                continue
            name, (field, amount) = part[0].removeprefix(prefix), _counted(part)
            self._floats[field][name if name in self._whole else name.rpartition(".")[0]] += amount
        self._packed_bytes = self._packed_within({})

    def shard(self, own: LayerSpec, shard: Shard) -> LayerShard:
        kept, cuts = _elements(own.parts()), self.layer.cuts(shard)

        def fraction(held: Counter[str]) -> float:
            amounts = (amount * kept.get(name, 0) / self._whole[name] for name, amount in held.items())
            return sum(amounts) / held.total() if held else 1.0

        inputs = Counter(cuts[name].inputs for name in self._floats["matrices"] if name in cuts)
        return LayerShard(
            **{field: fraction(held) for field, held in self._floats.items()},
            packed_bytes=self._packed_within(cuts) / self._packed_bytes if self._packed else 1.0,
            split_bytes=sum(count * split_bytes(own.hidden, run) for run, count in inputs.items() if run),
            cache=own.cache,
        )

    def _packed_within(self, cuts: Cuts) -> int:
        held: dict[object, int] = {}  # a mixture has hundreds that are alike
        total = 0
        for name, (coding, shape) in self._packed.items():
            cut = cuts.get(name, UNCUT)
            if (key := (coding, shape, cut.outputs, cut.inputs, not cut.ordered_by)) not in held:
                held[key] = coding.held_bytes(shape, cut)
            total += held[key]
        return total


def _elements(parts: Parts) -> dict[str, int]:
    return {
        name: part.outputs * part.inputs if isinstance(part, LinearSpec) else math.prod(part)
        for name, part in parts.items()
    }


def transformers_sizes(checkpoint: Checkpoint, scheme: Scheme | None) -> Sizes:
    """For any architecture, so the KV cache and the activations are those of an ordinary decoder as large."""
    config = load_config(checkpoint)
    model, text = hollow_model(config), config.get_text_config()
    hidden, vocabulary = _number(text, "hidden_size", 1024), _number(text, "vocab_size", 1)
    heads = _number(text, "num_attention_heads", 1)
    head_dim = _number(text, "head_dim", hidden // heads)
    cache = CacheSpec(token_width=2 * _number(text, "num_key_value_heads", heads) * head_dim)
    layers = [
        _layer_size(((n, tuple(p.shape)) for n, p in layer.named_parameters()), cache)
        for layer in decoder_layers(model)[1]
    ]
    tied = any(
        tensor is getattr(model.get_output_embeddings(), "weight", None) for tensor in _repeated(model)
    )
    counted = sum(size.matrices + size.vectors for size in layers) + vocabulary * hidden * (2 - tied) + hidden
    for size, kind in zip(layers, getattr(text, "layer_types", None) or (), strict=False):
        size.cache = CacheSpec() if kind in _WITHOUT_KV else cache
    for size in layers:
        if scheme and "fp8" in scheme.method:  # they are widened where a GPU cannot compute in them
            size.float8 = True
        elif scheme:  # with each weight's share of a scale
            size.matrices, size.packed_bytes = 0, int(size.matrices * ((scheme.bits or 8) + 0.5) / 8)
    context = model_context(config)
    return {
        "context": context,
        "longest_context": int(context * dynamic_factor(getattr(text, "rope_parameters", None))),
        "hidden": hidden,
        "inner": _number(text, "intermediate_size", 4 * hidden),
        "query_width": heads * head_dim,
        "kv_width": cache.token_width,
        "vocabulary": vocabulary,
        "vision": max(0, elements(model.parameters()) - counted),
        "tied": tied,
        "layers": layers or [_layer_size((), cache)],
    }


def _repeated(model: torch.nn.Module) -> list[torch.Tensor]:
    counts = Counter(tensor for _, tensor in model.named_parameters(remove_duplicate=False))
    return [tensor for tensor, count in counts.items() if count > 1]


def _number(config: Any, name: str, otherwise: int) -> int:
    try:
        value = getattr(config, name, None) or otherwise
    except Exception:  # transformers has its own error for an attribute that differs by layer
        if not (layers := getattr(config, "per_layer_config", None)):
            raise
        value = [getattr(layers[index], name) or otherwise for index in range(config.num_hidden_layers)]
    return int(max(value) if isinstance(value, list) else value)  # some give one for each layer


def _layer_size(parts: Iterable[tuple[str, Shape] | QuantisedLinear], cache: CacheSpec) -> LayerSize:
    totals = {"matrices": 0, "vectors": 0, "packed_bytes": 0}
    for field, amount in map(_counted, parts):
        totals[field] += amount
    return LayerSize.model_validate({**totals, "cache": cache})


def _counted(part: tuple[str, Shape] | QuantisedLinear) -> tuple[str, int]:
    """Which of a `LayerSize`'s fields it adds to, and how much."""
    if isinstance(part, QuantisedLinear):
        return "packed_bytes", part.held_bytes
    name, shape = part
    return "vectors" if len(shape) == 1 or name.endswith("conv1d.weight") else "matrices", math.prod(shape)
