"""A decoder as a list of layers, each a mixer and a feed-forward. A spec holds shapes and tensors' names.

The loader, the planner and the engine all read these, and know nothing else of an architecture. The default
names are Llama's. Under tensor parallelism, `sharded` gives a rank's smaller spec, and `cuts` says where in
the stored tensors its weights lie.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, Self

import torch

from vlplat.placement.footprint import CacheSpec
from vlplat.placement.sharding import Cut, Shard, divides_heads

NARROW_HIDDEN = 1024  # or less, in decoders of under a billion weights


@dataclass(frozen=True)
class LinearSpec:
    outputs: int
    inputs: int
    bias: bool = False


Parts = dict[str, LinearSpec | tuple[int, ...]]  # linear layers and other tensors, by their names in a layer
Cuts = dict[str, Cut]  # by the same names. A part that has none is whole on every rank.


def _rows(heads: range, size: int, first: int = 0) -> range:
    return range(first + heads.start * size, first + heads.stop * size)


@dataclass(frozen=True, eq=False)
class RopeSpec:
    frequencies: torch.Tensor  # one for each pair of a head's elements, or for the first pairs only
    axes: Sequence[int]  # the position (0 time, 1 row, 2 column) that turns each frequency
    scale: float = 1.0
    # Past this position, a query is scaled by the logarithm of its position to this base.
    log_n_from: int | None = None


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """Layers that have the same object share their positions and their layout of a step."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norms: tuple[str, ...] = ()
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, fused
    fused_by_kv_head: bool = False  # for each key head in turn: its queries, the key, and the value
    output: str = "self_attn.o_proj"
    gated: bool = False  # each query is stored with a gate for its head's output
    window: int | None = None  # the most tokens that one sees, itself included
    sees_whole_images: bool = False  # an image's tokens see its later ones too

    @property
    def widths(self) -> list[int]:
        return [heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads)]

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(token_width=sum(self.widths[1:]), window=self.window)

    def parts(self, hidden: int) -> Parts:
        stored = [self.widths[0] * (1 + self.gated), *self.widths[1:]]
        widths = zip(self.qkv, stored if len(self.qkv) > 1 else [sum(stored)], strict=True)
        return {
            **{name: LinearSpec(width, hidden, self.qkv_bias) for name, width in widths},
            **dict.fromkeys(self.qk_norms, (self.head_dim,)),
            self.output: LinearSpec(hidden, self.widths[0], self.output_bias),
        }

    def indivisible(self, ranks: int) -> str | None:
        divides = divides_heads(ranks, self.heads, self.kv_heads)
        return None if divides else f"{self.heads} attention heads on {self.kv_heads} KV heads"

    def sharded(self, shard: Shard) -> Self:
        heads, kv_heads = shard.of_heads(self.heads, self.kv_heads)
        return replace(self, heads=len(heads), kv_heads=len(kv_heads))

    def cuts(self, shard: Shard) -> Cuts:
        (heads, kv_heads), size = shard.of_heads(self.heads, self.kv_heads), self.head_dim
        queries, output = _rows(heads, size * (1 + self.gated)), {self.output: Cut(inputs=_rows(heads, size))}
        if len(self.qkv) > 1:
            runs = [queries, _rows(kv_heads, size), _rows(kv_heads, size)]
            return {name: Cut((run,)) for name, run in zip(self.qkv, runs, strict=True)} | output
        if self.fused_by_kv_head:
            group = self.heads // self.kv_heads
            # Each KV head before its own has put a key and a value among the queries.
            first, end = heads.start + 2 * kv_heads.start, heads.stop + 2 * (kv_heads.stop - 1)
            last_key = kv_heads.stop * (group + 2) - 2
            runs = [_rows(range(first, end), size), _rows(range(last_key, last_key + 2), size)]
        else:
            keys = self.widths[0] * (1 + self.gated)
            runs = [queries, *(_rows(kv_heads, size, first) for first in (keys, keys + self.widths[1]))]
        return {self.qkv[0]: Cut(tuple(runs))} | output


@dataclass(frozen=True, eq=False)
class DeltaNetSpec:
    """Gated delta net: a short convolution, then a matrix for each head that tokens decay and correct."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    inputs = tuple(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a"))
    gates = inputs[2:]  # a row for each head, whose errors the state would carry on
    constants = tuple(f"linear_attn.{part}" for part in ("conv1d.weight", "A_log", "dt_bias", "norm.weight"))
    output = "linear_attn.out_proj"

    @property
    def widths(self) -> list[int]:
        """Of the convolved queries, keys and values; the output's gate; the write strengths; the decays."""
        values = self.value_heads * self.value_dim
        return [2 * self.key_heads * self.key_dim + values, values, self.value_heads, self.value_heads]

    @property
    def cache(self) -> CacheSpec:
        """The matrices, and then the convolution's last inputs."""
        return CacheSpec(state_width=self.key_dim * self.widths[1] + (self.taps - 1) * self.widths[0])

    def parts(self, hidden: int) -> Parts:
        shapes = (self.widths[0], 1, self.taps), (self.value_heads,), (self.value_heads,), (self.value_dim,)
        return {
            **{name: LinearSpec(width, hidden) for name, width in zip(self.inputs, self.widths, strict=True)},
            **dict(zip(self.constants, shapes, strict=True)),
            self.output: LinearSpec(hidden, self.widths[1]),
        }

    def indivisible(self, ranks: int) -> str | None:
        divides = divides_heads(ranks, self.value_heads, self.key_heads)
        return None if divides else f"{self.value_heads} delta net heads on {self.key_heads} key heads"

    def sharded(self, shard: Shard) -> Self:
        value_heads, key_heads = shard.of_heads(self.value_heads, self.key_heads)
        return replace(self, key_heads=len(key_heads), value_heads=len(value_heads))

    def cuts(self, shard: Shard) -> Cuts:
        heads, key_heads = shard.of_heads(self.value_heads, self.key_heads)
        keys, values, by_head = self.key_heads * self.key_dim, _rows(heads, self.value_dim), Cut((heads,))
        queries_keys = (_rows(key_heads, self.key_dim, first) for first in (0, keys))
        channels = Cut((*queries_keys, _rows(heads, self.value_dim, 2 * keys)))
        return {
            **dict(zip(self.inputs, (channels, Cut((values,)), by_head, by_head), strict=True)),
            **dict(zip(self.constants[:3], (channels, by_head, by_head), strict=True)),
            self.output: Cut(inputs=values),
        }


MixerSpec = AttentionSpec | DeltaNetSpec
Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class MlpSpec:
    inner: int
    bias: bool = False
    gate_up: tuple[str, str] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    activation: Activation = "silu"

    @classmethod
    def at(cls, prefix: str, inner: int, activation: Activation = "silu") -> "MlpSpec":
        gate_up = f"{prefix}.gate_proj", f"{prefix}.up_proj"
        return cls(inner, False, gate_up, f"{prefix}.down_proj", activation)

    def activations(self, hidden: int) -> int:
        """How many values a token has at once on its way through."""
        return 3 * self.inner

    def parts(self, hidden: int) -> Parts:
        widening = dict.fromkeys(self.gate_up, LinearSpec(self.inner, hidden, self.bias))
        return {**widening, self.down: LinearSpec(hidden, self.inner, self.bias)}

    def indivisible(self, ranks: int) -> str | None:
        return None if ranks <= self.inner else f"{self.inner} feed-forward channels"

    def sharded(self, shard: Shard) -> Self:
        return replace(self, inner=len(shard.of_width(self.inner)))

    def cuts(self, shard: Shard) -> Cuts:
        return self.cut_to(shard.of_width(self.inner))

    def cut_to(self, channels: range) -> Cuts:
        widening = dict.fromkeys(self.gate_up, Cut((channels,), None, self.down))
        return {**widening, self.down: Cut(None, channels, self.down)}


@dataclass(frozen=True)
class ExpertsSpec:
    """MLPs of one shape, of which a router chooses a few for each token."""

    count: int
    active: int  # for each token
    inner: int  # of one expert
    normalises: bool = True  # the chosen experts' probabilities are scaled to sum to 1
    shared: MlpSpec | None = None  # every token takes it, through a gate of its own
    activation: Activation = "silu"
    prefix: str = "mlp.experts"
    router: str = "mlp.gate"

    @property
    def routers(self) -> tuple[str, ...]:
        return (self.router, "mlp.shared_expert_gate") if self.shared else (self.router,)

    def expert(self, index: int) -> MlpSpec:
        return MlpSpec.at(f"{self.prefix}.{index}", self.inner, self.activation)

    def activations(self, hidden: int) -> int:
        return self.active * (2 * self.inner + hidden) + (
            3 * self.shared.inner + hidden if self.shared else 0
        )

    def parts(self, hidden: int) -> Parts:
        parts: Parts = {self.router: LinearSpec(self.count, hidden)}
        for index in range(self.count):
            parts |= self.expert(index).parts(hidden)
        if self.shared:
            parts |= self.shared.parts(hidden) | {self.routers[1]: LinearSpec(1, hidden)}
        return parts

    def indivisible(self, ranks: int) -> str | None:
        return self.expert(0).indivisible(ranks) or (self.shared.indivisible(ranks) if self.shared else None)

    def sharded(self, shard: Shard) -> Self:
        """Each rank has a part of every expert, so all have as much to do, whichever a token chooses."""
        shared = self.shared and self.shared.sharded(shard)
        return replace(self, inner=len(shard.of_width(self.inner)), shared=shared)

    def cuts(self, shard: Shard) -> Cuts:
        cuts, channels = self.shared.cuts(shard) if self.shared else {}, shard.of_width(self.inner)
        for index in range(self.count):
            cuts |= self.expert(index).cut_to(channels)
        return cuts


FeedForwardSpec = MlpSpec | ExpertsSpec


@dataclass(frozen=True)
class LayerSpec:
    hidden: int
    norm_eps: float
    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    norms: tuple[str, ...] = ("input_layernorm.weight", "post_attention_layernorm.weight")  # before each
    zero_centred_norms: bool = False  # these, the QK norms and the final norm are stored less one
    # An earlier layer with the same mixer, whose keys and values this one reads. It stores none itself.
    cache_source: int | None = None

    can_shard: ClassVar[bool] = True

    @property
    def cache(self) -> CacheSpec:
        return self.mixer.cache if self.cache_source is None else CacheSpec(source=self.cache_source)

    @property
    def experts(self) -> ExpertsSpec | None:
        return self.feed_forward if isinstance(self.feed_forward, ExpertsSpec) else None

    @property
    def sensitive(self) -> tuple[str, ...]:
        """The matrices that 4 bits harm most for their size: the values', and keys' that heads share.

        A narrow model suffers more and has little to save, so there those that add to the hidden states too.
        """
        mixer, mlp, names = self.mixer, self.feed_forward, list[str]()
        if isinstance(mixer, AttentionSpec):
            names += mixer.qkv[1 if mixer.kv_heads < mixer.heads else 2 :]
        if self.hidden <= NARROW_HIDDEN:
            names += [mixer.output, mlp.down] if isinstance(mlp, MlpSpec) else [mixer.output]
        return tuple(names)

    def norm_weight(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.float() + 1 if self.zero_centred_norms else stored

    def parts(self) -> Parts:
        norms = dict.fromkeys(self.norms, (self.hidden,))
        return {**norms, **self.mixer.parts(self.hidden), **self.feed_forward.parts(self.hidden)}

    def indivisible(self, ranks: int) -> str | None:
        if not self.can_shard:
            return f"layers of the kind {type(self).__name__}"
        return self.mixer.indivisible(ranks) or self.feed_forward.indivisible(ranks)

    def sharded(self, shard: Shard) -> Self:
        return replace(self, mixer=self.mixer.sharded(shard), feed_forward=self.feed_forward.sharded(shard))

    def cuts(self, shard: Shard) -> Cuts:
        return self.mixer.cuts(shard) | self.feed_forward.cuts(shard)


@dataclass(frozen=True)
class DecoderSpec:
    layers: Sequence[LayerSpec]
    vocabulary: int
    context: int
    longest_context: int  # with RoPE scaling
    # What RoPE's base is multiplied by for a token, given the prompt's length and the token's index. It is 1
    # at first, and never falls as the index grows.
    base_stretch: Callable[[int, int], float] = lambda *_: 1.0
    embedding_scale: float = 1.0  # of the table's rows, and not of an image's features
    logit_cap: float | None = None  # logits approach it along a tanh
    layer_input_width: int = 0  # of a token's further inputs to all the layers together
    image_row_id: int = 0  # the token whose further inputs an image's rows take
    deepstack_layers: int = 0  # after each of so many, further features are added to an image's rows

    @cached_property
    def is_recurrent(self) -> bool:
        return any(layer.mixer.cache.state_width for layer in self.layers)

    @cached_property
    def sees_whole_images(self) -> bool:
        return any(
            isinstance(own.mixer, AttentionSpec) and own.mixer.sees_whole_images for own in self.layers
        )

    @property
    def window(self) -> int:
        """The longest that any layer has, or 0."""
        return max(layer.mixer.cache.window or 0 for layer in self.layers)

    @property
    def hidden(self) -> int:
        return self.layers[0].hidden

    def indivisible(self, ranks: int) -> str | None:
        """What of it cannot be shared out between so many ranks, if anything."""
        return next(filter(None, (layer.indivisible(ranks) for layer in self.layers)), None)

    def sharded(self, shard: Shard) -> Self:
        """The vocabulary stays whole, as the logits are. Layers that had one mixer still do."""
        mixers = {layer.mixer: layer.mixer.sharded(shard) for layer in self.layers}
        layers = [replace(layer.sharded(shard), mixer=mixers[layer.mixer]) for layer in self.layers]
        return replace(self, layers=layers)
