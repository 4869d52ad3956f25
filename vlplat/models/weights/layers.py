"""A decoder's layer as a checkpoint stores it: which tensors there must be, and reading them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from vlplat.models.specs import Cuts, DeltaNetSpec, LayerSpec, LinearSpec
from vlplat.models.weights.files import Shape, WeightFiles
from vlplat.models.weights.projection import (
    CPU,
    Int4Matrix,
    Projection,
    Weight,
    fuse,
    is_in_order,
    read_float,
)
from vlplat.models.weights.quantization import QuantisedLinear, Scheme
from vlplat.models.weights.rounding import GROUPS, round_to, unpack_int4
from vlplat.placement.sharding import UNCUT, Cut, covering
from vlplat.protocol.models import Quantize


def stored_parts(
    spec: LayerSpec, prefix: str, scheme: Scheme | None, stored: Mapping[str, Shape]
) -> Iterator[tuple[str, Shape] | QuantisedLinear]:
    """What the config implies: tensors in floating point, by name and shape, and quantised matrices."""
    for short_name, part in spec.parts().items():
        name = prefix + short_name
        if not isinstance(part, LinearSpec):
            yield name, part
            continue
        shape = part.outputs, part.inputs
        quantised = scheme.linear(name, stored, shape) if scheme else None
        yield quantised or (f"{name}.weight", shape)
        if part.bias or (quantised and f"{name}.bias" in stored):  # AutoGPTQ gives every layer one
            yield f"{name}.bias", (part.outputs,)


def layer_tensors(
    spec: LayerSpec, prefix: str, scheme: Scheme | None, stored: Mapping[str, Shape]
) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for part in stored_parts(spec, prefix, scheme, stored):
        shapes.update(part.tensors if isinstance(part, QuantisedLinear) else [part])
    return shapes


def read_projection(
    files: WeightFiles,
    name: str,
    scheme: Scheme | None,
    cut: Cut = UNCUT,
    quantize: Quantize | None = None,
    device: torch.device = CPU,
    rounded: Int4Matrix | None = None,
) -> Projection:
    """Only a matrix with cut inputs is rounded here, since its groups can reach past the cut.

    Quantised weights come on the device, and others on the host. `rounded` replaces the whole stored matrix.
    """
    linear = scheme.find(files, name) if scheme else None
    bias = files.read(f"{name}.bias") if f"{name}.bias" in files.shapes else None
    if cut != UNCUT:
        order = _channel_order(files, scheme, cut)
        return _read_cut(files, name, rounded or linear, bias, cut, order, quantize, device)
    weight = rounded or (
        linear.read(files, range(linear.shape[0]), range(linear.shape[1]), device)[0]
        if linear
        else read_float(files, f"{name}.weight")
    )
    own, read_low_rank = Projection(weight, bias), files.low_ranks.get(name)
    return replace(own, low_rank=read_low_rank(slice(None), own.dense)) if read_low_rank else own


def _channel_order(files: WeightFiles, scheme: Scheme | None, cut: Cut) -> torch.Tensor | None:
    down = scheme.find(files, cut.ordered_by) if scheme and cut.ordered_by else None
    group_of = down.scattered_groups(files) if down else None
    return None if group_of is None else group_of.argsort(stable=True)


def _read_cut(
    files: WeightFiles,
    name: str,
    linear: QuantisedLinear | Int4Matrix | None,
    bias: torch.Tensor | None,
    cut: Cut,
    order: torch.Tensor | None,
    quantize: Quantize | None,
    device: torch.device,
) -> Projection:
    def numbers(run: range) -> torch.Tensor:
        return torch.arange(run.start, run.stop) if order is None else order[run.start : run.stop]

    def read(inputs: torch.Tensor, quantize: Quantize | None = None) -> Projection:
        [joined] = fuse([_read_weights(files, name, linear, run, inputs, quantize, device) for run in runs])
        return joined

    shape = linear.shape if isinstance(linear, QuantisedLinear) else files.shapes[f"{name}.weight"]
    every_output, every_input = map(torch.arange, shape)
    runs = [every_output] if cut.outputs is None else list(map(numbers, cut.outputs))
    outputs, inputs = torch.cat(runs), every_input if cut.inputs is None else numbers(cut.inputs)
    own, low_rank = read(inputs, None if cut.inputs is None else quantize), None
    if name in files.low_ranks:  # DoRA's scales depend on whole rows
        low_rank = files.low_ranks[name](outputs, lambda: (read(every_input) if cut.inputs else own).dense())
        low_rank = replace(low_rank, down=low_rank.down[:, inputs])
    adds_bias = cut.inputs is None or cut.inputs.start == 0
    bias = bias[outputs] if bias is not None and adds_bias else None
    return Projection(own.weight, bias, low_rank, is_partial=cut.inputs is not None)


def _read_weights(
    files: WeightFiles,
    name: str,
    linear: QuantisedLinear | Int4Matrix | None,
    outputs: torch.Tensor,
    inputs: torch.Tensor,
    quantize: Quantize | None,
    device: torch.device,
) -> Projection:
    """It reads the blocks that hold them, and drops the rest of those."""
    rows, columns = (range(int(own.min()), int(own.max()) + 1) for own in (outputs, inputs))
    weight: Weight
    if isinstance(linear, Int4Matrix):
        weight, rows, columns = linear, range(linear.outputs), range(linear.width)
    elif linear:
        weight, rows, columns = linear.read(files, rows, columns, device)
    elif quantize:
        columns = covering(columns, GROUPS[quantize], files.shapes[f"{name}.weight"][1])
        weight = round_to(quantize, read_float(files, f"{name}.weight", rows, columns), device)
    else:
        weight = read_float(files, f"{name}.weight", rows, columns)
    outputs, inputs = outputs - rows.start, inputs - columns.start
    if not is_in_order(inputs, len(columns)):
        weight = weight[:, inputs] if isinstance(weight, torch.Tensor) else weight.of_inputs(inputs)
    return Projection(weight) if is_in_order(outputs, len(rows)) else Projection(weight).select(outputs)


@dataclass(frozen=True)
class LayerWeights:
    """Each method reads from the files, so that only the matrix in hand exists twice."""

    files: WeightFiles
    prefix: str
    scheme: Scheme | None
    cuts: Cuts = field(default_factory=dict)  # a rank's
    quantize: Quantize | None = None
    device: torch.device = CPU  # that unpacks and rounds
    sensitive: Collection[str] = ()  # matrices that int4 leaves 8 bits
    read_rounded: Callable[[], Mapping[str, torch.Tensor]] = dict  # those that are in 4 bits already, packed
    rounded: Mapping[str, torch.Tensor] = field(default_factory=dict)  # what it gave, while the layer loads

    def tensors(self, *names: str) -> list[torch.Tensor]:
        return list(map(self._tensor, names))

    def projections(self, *names: str) -> list[Projection]:
        return list(map(self._projection, names))

    def has_low_rank(self, within: str = "") -> bool:
        return any(name.startswith(self.prefix + within) for name in self.files.low_ranks)

    def takes_int4(self, name: str) -> bool:
        return name not in self.sensitive and name not in DeltaNetSpec.gates

    def _projection(self, name: str) -> Projection:
        stored, rounded, is_int4 = self.prefix + name, None, self.quantize == "int4"
        if f"{name}.codes" in self.rounded:
            rounded = unpack_int4(name, self.rounded, self.files.shapes[f"{stored}.weight"][1], self.device)
        quantize = "int8" if is_int4 and name in self.sensitive else self.quantize
        own = read_projection(
            self.files, stored, self.scheme, self._cut(name), quantize, self.device, rounded
        )
        if quantize != self.quantize and isinstance(own.weight, torch.Tensor):
            own = replace(own, weight=round_to("int8", own.weight, self.device))
        return replace(own, name=name, is_spared=is_int4 and name in DeltaNetSpec.gates)

    def _tensor(self, name: str) -> torch.Tensor:
        read, runs = partial(read_float, self.files, self.prefix + name), self._cut(name).outputs
        return read() if runs is None else torch.cat(list(map(read, runs)))

    def _cut(self, name: str) -> Cut:
        cut = self.cuts.get(name, UNCUT)
        return replace(cut, ordered_by=self.prefix + cut.ordered_by) if cut.ordered_by else cut
