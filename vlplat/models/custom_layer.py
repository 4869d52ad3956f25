"""A layer that a family writes itself, in torch, against operations that the device's kernels supply.

So it gets packed and quantised matrices, the device's attention and CUDA graphs. For a graph to hold it, it
must never read a tensor's values on the host.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor, device, dtype

from vlplat.models.specs import ExpertsSpec, FeedForwardSpec, LayerSpec
from vlplat.models.weights.layers import LayerWeights
from vlplat.models.weights.projection import Projection
from vlplat.models.weights.stored_matrix import Matrix

Function = Callable[[Tensor], Tensor]


class Operations(Protocol):
    """Each method packs some weights, and gives the function that applies them."""

    device: device
    dtype: dtype

    def fused(self, parts: Sequence[Projection]) -> Function:
        """Linear layers, with their outputs side by side."""

    def embedding(self, rows: Matrix, vocabulary: int) -> Function:
        """From tokens' ids to their rows of a table, of which a rank gives its own."""

    def rms_norm(self, weight: Tensor, eps: float, in_float32: bool = False) -> Function:
        """Over the last axis. `weight` may have a row for each head."""

    def feed_forward(self, spec: FeedForwardSpec, weights: LayerWeights) -> Function: ...

    def router(self, spec: ExpertsSpec, weights: LayerWeights) -> Function:
        """From tokens to a logit for each expert."""

    def experts(self, spec: ExpertsSpec, weights: LayerWeights) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """From tokens, the experts chosen for each, and those experts' shares in float32."""


class Attend(Protocol):
    def __call__(self, queries_keys: Tensor, values: Tensor | None) -> Tensor:
        """Applies RoPE, stores the keys and values, and attends, with scores over the root of `head_dim`.

        Both are [tokens, heads, head_dim]. A layer with a `cache_source` gives its queries alone.
        """


# It updates the hidden states in place, given its attention and its part of any `LayerInputs`.
CustomLayer = Callable[[Tensor, Attend, Tensor | None], None]

# From the tokens' ids and embeddings, to a further input for every layer: [tokens, layers, width].
LayerInputs = Callable[[Tensor, Tensor], Tensor]


class CustomLayerSpec(LayerSpec, ABC):
    """Its mixer must be attention. `parts` names all that it reads.

    One that sets `can_shard` is built on each rank from its `sharded` spec, and is handed the weights that
    its `cuts` name. Those must include every feed-forward. The operations add up the ranks' results.
    """

    can_shard = False

    @abstractmethod
    def build(self, weights: LayerWeights, operations: Operations) -> CustomLayer: ...
