"""GPTQ (Frantar et al., 2022): each input's rounding error is made up for by the inputs still to be rounded.

The groups' scales are chosen first, so inputs can be rounded in order of importance and stay in their places.
With the Hessian as L D L', the errors are fed back through L, which needs no inverse (Chee et al., 2023).
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch.nn.functional import pad

from vlplat.models.weights.projection import Int4Matrix
from vlplat.models.weights.rounding import round_to_int4
from vlplat.placement.limits import INT4_GROUP

_BLOCK = 4096  # inputs that make up for each other, at most. It bounds the time and the memory.
_RUN = 64  # inputs that are rounded between two matrix products
# Added to each input's mean square: these shares of its own, and of the median. GPTQ's usual 1% would fit
# the sample's accidents, since it has fewer tokens than a matrix has inputs.
_DAMPING, _FLOOR = 0.6, 0.3
_LONGEST_ROW = 2  # times the median. The first token's can be hundreds of times as long, and drown the rest.
_SPANS = (1.0, 0.96, 0.92, 0.87, 0.82)


@dataclass(frozen=True)
class Hessian:
    """Of the squared error of any matrix's outputs, over a sample of its inputs."""

    importance: torch.Tensor  # what an error in each input's weight costs, once others have made up for it
    blocks: list[tuple[torch.Tensor, torch.Tensor]]  # some inputs, least important first, and their L

    @classmethod
    def of(cls, sample: torch.Tensor, is_diagonal: bool = False) -> Self:
        """`sample` has a row for each token. A diagonal one feeds nothing back, and only weighs inputs."""
        lengths = sample.norm(dim=1, keepdim=True).clamp_(min=1e-30)
        sample = pad(sample, (0, -sample.shape[1] % INT4_GROUP))
        sample = sample * (_LONGEST_ROW * lengths.median() / lengths).clamp_(max=1)
        squares = sample.square().mean(0)
        damping = _DAMPING * squares + _FLOOR * squares.median() + 1e-6 * squares.mean() + 1e-30
        importance, blocks = squares + damping, []
        for inputs in () if is_diagonal else squares.argsort(stable=True).chunk(-(-len(squares) // _BLOCK)):
            own = sample[:, inputs]
            products = (own.T @ own).div_(len(own))
            products.diagonal().add_(damping[inputs])
            lower = _cholesky(products)
            roots = lower.diagonal().clone()
            importance[inputs] = roots.square()
            blocks.append((inputs, lower.div_(roots)))
        return cls(importance, blocks)


def _cholesky(products: torch.Tensor) -> torch.Tensor:
    """In float32 it would vary with the number of threads, and on a GPU cuSOLVER would keep memory."""
    return products.copy_(torch.linalg.cholesky(products.cpu().double()))


def round_with(hessian: Hessian, weight: torch.Tensor) -> Int4Matrix:
    """On the Hessian's device."""
    device, width = hessian.importance.device, weight.shape[1]
    nearest = round_to_int4(weight, device, hessian.importance, _SPANS)
    if not hessian.blocks:
        return nearest
    by_input = pad(weight.to(device), (0, -width % INT4_GROUP)).T.contiguous()
    zeros, scales, order = nearest.zeros.contiguous(), nearest.scales.contiguous(), nearest.inputs
    del nearest
    codes = torch.empty_like(by_input, dtype=torch.uint8)
    for inputs, lower in hessian.blocks:
        errors = by_input.new_empty(len(inputs), len(weight), dtype=torch.float32)
        for first in reversed(range(0, len(inputs), _RUN)):
            run, done = slice(first, first + _RUN), slice(first + _RUN, None)
            weights, groups = by_input[inputs[run]].float(), inputs[run] // INT4_GROUP
            targets = torch.addmm(weights, lower[done, run].T, errors[done])
            grid = zeros[groups].float(), scales[groups].float()
            codes[inputs[run]] = _round_run(weights, targets, *grid, lower[run, run], errors[run])
    return Int4Matrix(codes.unflatten(0, (-1, INT4_GROUP)), zeros, scales, order)


def _round_run(
    weights: torch.Tensor,
    targets: torch.Tensor,
    zeros: torch.Tensor,
    scales: torch.Tensor,
    lower: torch.Tensor,
    errors: torch.Tensor,
) -> torch.Tensor:
    """Gives the codes, and fills in `errors`. All but `lower` have a row for each input."""
    shares, least, most = lower.T.contiguous(), -zeros, 15 - zeros
    for row in reversed(range(len(weights))):
        steps = targets[row].addmv_(errors[row + 1 :].T, shares[row, row + 1 :])
        steps.div_(scales[row]).round_().clamp_(least[row], most[row])
        torch.addcmul(weights[row], steps, scales[row], value=-1, out=errors[row])
    return targets.add_(zeros).byte()
