"""A checkpoint's tensors with an adapter applied to each as it is read, for the native engine."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from vlplat.models.adapters.adapter import Adapter
from vlplat.models.adapters.names import EMBEDDING, HEAD
from vlplat.models.adapters.updates import Term, Update
from vlplat.models.loader.base import ModelLoader
from vlplat.models.loader.sizes import Sizes
from vlplat.models.specs import LinearSpec
from vlplat.models.weights.files import WeightFiles
from vlplat.models.weights.layers import read_projection
from vlplat.models.weights.low_rank import LowRank
from vlplat.models.weights.quantization import detect_scheme
from vlplat.placement.sharding import Cut

_MOST_FUSED = 3  # projections, whose low-rank terms are joined with zeros between them


class AdaptedFiles(WeightFiles):
    """A matrix in floating point is merged, and given in float32. A quantised one is in `low_ranks`."""

    def __init__(
        self, files: WeightFiles, adapter: Adapter, loader: ModelLoader, rename: Callable[[str], str]
    ) -> None:
        self._files = files = loader.unfused(files)
        self._adapter, self._loader, self.shapes = adapter, loader, dict(files.shapes)
        self._updates = adapter.updates(loader.unpacked_shapes(files) if files.shapes else {}, rename)
        self._scheme = scheme = detect_scheme(loader.checkpoint, files.shapes)
        packed = {linear.name: linear for linear in scheme.linears(files.shapes)} if scheme else {}
        self._beside = {}
        for name, update in list(self._updates.items()):
            if linear := packed.get(module := name.removesuffix(".weight")):
                if not update.saved and update.terms and not update.rows:
                    self._beside[module] = self._updates.pop(name)
                    continue
                for part in linear.stored:  # the whole matrix is replaced
                    del self.shapes[f"{module}.{part}"]
            self.shapes[name] = update.shape
        self.computed = set(self._updates)
        self.low_ranks = {name: partial(self._low_rank, own.terms[0]) for name, own in self._beside.items()}

    def __getattr__(self, name: str) -> object:
        return getattr(self._files, name)

    def read(self, name: str, part: tuple[int | slice, ...] = ()) -> torch.Tensor:
        if (update := self._updates.get(name)) is None:
            return self._files.read(name, part)
        if not part:
            return self._adapter.apply(update, self._read_source)
        rows, columns = (*part, slice(None))[:2]
        is_cut_alone = update.is_low_rank and self._files.shapes.get(update.source) == update.shape
        if is_cut_alone and isinstance(rows, slice) and isinstance(columns, slice):
            return self._merge_part(update, range(update.shape[0])[rows], range(update.shape[1])[columns])
        return self._adapter.apply(update, self._read_source)[part].clone()

    def close(self) -> None:
        self._files.close()
        self._adapter.close()

    def add_to(self, sizes: Sizes, quantizes: bool) -> None:
        """The memory that the adapter costs: its terms, and matrices that no longer fit 16 bits."""
        if not self._updates and not self._beside:  # the shapes are not known yet
            sizes |= {"narrow_matrices": False, "narrow_embeddings": False}
            return
        prefix, files = self._loader.layer_prefix(self.shapes), self._adapter.files
        wide = {
            name: math.prod(own.shape)
            for name, own in self._updates.items()
            if len(own.shape) == 2
            and self._loader.is_used(name)
            and (own.is_computed or own.saved in files.in_float32)
        }
        for index, (size, layer) in enumerate(zip(sizes["layers"], self._loader.spec.layers, strict=True)):
            linears = {n: own for n, own in layer.parts().items() if isinstance(own, LinearSpec)}
            # Projections of the same input are joined into one matrix, which has one width.
            groups = {
                n: (n.rpartition(".")[0], own.inputs, n == layer.mixer.output) for n, own in linears.items()
            }
            widened = {groups[name] for name in linears if f"{prefix}{index}.{name}.weight" in wide}
            for name, own in linears.items():
                size.float32_matrices += own.outputs * own.inputs * (groups[name] in widened)
                if update := self._beside.get(f"{prefix}{index}.{name}"):
                    rank = files.shapes[update.terms[0].a][0] // update.terms[0].experts
                    size.vectors += rank * (own.inputs + _MOST_FUSED * own.outputs) + own.outputs
        has_wide_embedding = any(map(EMBEDDING.fullmatch, wide))
        sizes["narrow_embeddings"] &= not has_wide_embedding
        sizes["wide_head"] |= (sizes["tied"] and has_wide_embedding) or any(map(HEAD.fullmatch, wide))
        in_vision = re.compile(rf"(?!{re.escape(prefix)}|{EMBEDDING.pattern}|{HEAD.pattern})")
        if not quantizes:
            merged = sum(count for name, count in wide.items() if in_vision.match(name))
            sizes["vision_matrices"] = max(0, sizes["vision_matrices"] - merged)

    def _read_source(self, name: str) -> torch.Tensor:
        if name.endswith(".weight"):
            return read_projection(self._files, name.removesuffix(".weight"), self._scheme).dense()
        return self._files.read(name)

    def _merge_part(self, update: Update, rows: range, columns: range) -> torch.Tensor:
        is_dora = any(term.magnitude for term in update.terms)  # whose scales depend on whole rows
        read = range(update.shape[1]) if is_dora else columns
        name, cut = update.source.removesuffix(".weight"), Cut((rows,), read)
        source = read_projection(self._files, name, self._scheme, cut).dense()
        merged = self._adapter.apply(update.within(rows, read), lambda _: source)
        return merged[:, columns.start - read.start : columns.stop - read.start].contiguous()

    def _low_rank(
        self, term: Term, outputs: torch.Tensor | slice, dense: Callable[[], torch.Tensor]
    ) -> LowRank:
        term = replace(term, held=(outputs, slice(None)))
        own = LowRank(*term.factors(self._adapter.read))
        if not term.magnitude:
            return own
        return replace(own, scales=term.row_scales(self._adapter.read, own.merged(dense())))
