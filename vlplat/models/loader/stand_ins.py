"""Loading one of transformers' models without its matrices, and finding where it would have put each."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from vlplat.models.loader.pretrained import load_model
from vlplat.models.weights.files import Shape


def load_without_matrices(
    stored: Mapping[str, Shape], read: Callable[[str], torch.Tensor], config: Any, dtype: torch.dtype
) -> tuple[Any, dict[torch.Tensor, str]]:
    """Gives the model, on the host, and the stored name of each parameter that is left empty.

    Only transformers knows how it renames and ties what is stored, so it is given a small stand-in for
    each matrix. One that it converts, and so does not hold as it was given, is read after all.
    """
    unread = {name for name, shape in stored.items() if len(shape) == 2 and name.endswith(".weight")}
    while True:
        tensors = {
            name: _stand_in(shape, dtype) if name in unread else read(name) for name, shape in stored.items()
        }
        names = {_identity(tensors[name]): name for name in unread}
        model = load_model(dict(tensors), config, {"": "cpu"}, dtype)
        places = {own: names[_identity(own)] for own in model.parameters() if _identity(own) in names}
        if unread == set(places.values()):
            break
        unread = set(places.values())
    for parameter in places:
        parameter.data = parameter.new_empty(0)
    return model, places


def _stand_in(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """Its strides show any rearrangement. NaN equals nothing, so two tables are not taken for one."""
    return torch.full((shape[0] + 2 * shape[1],), torch.nan, dtype=dtype).as_strided(shape, (1, 2))


def _identity(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
