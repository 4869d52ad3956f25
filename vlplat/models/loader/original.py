"""A checkpoint in its makers' own format, which transformers cannot load. Every tensor is accounted for."""

from abc import abstractmethod
from collections.abc import Mapping

import torch

from vlplat.models.loader.base import Ends, ModelLoader, ReadTensor
from vlplat.models.loader.device_spec import DeviceSpecs
from vlplat.models.loader.pretrained import elements
from vlplat.models.weights.files import Shape, check_shapes
from vlplat.models.weights.stored_matrix import Matrix, StoredMatrix, narrowed


class OriginalLoader(ModelLoader):
    embedding: str
    final_norm: str
    head: str
    narrow_embeddings = True
    can_shard = True
    tied = False  # the embedding stands in for a head that is not stored

    @abstractmethod
    def build_vision(self) -> torch.nn.Module:
        """A module from one image's `pixel_values` to its features."""

    @abstractmethod
    def stored_name(self, parameter: str) -> str:
        """Parameters that share a stored name are cut from that tensor's rows, in the module's order."""

    def end_tensors(self, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        table = (self.spec.vocabulary, self.spec.hidden)
        shapes = {self.embedding: table, self.final_norm: (self.spec.hidden,), self._head_in(stored): table}
        for name, parts in self._sources(self._hollow_vision()).items():
            first, *_ = parts.values()
            shapes[name] = (sum(map(len, parts.values())), *first.shape[1:])
        return shapes

    def vision_elements(self) -> int:
        return elements(self._hollow_vision().parameters())

    def is_tied(self, stored: Mapping[str, Shape]) -> bool:
        return bool(stored) and self._head_in(stored) == self.embedding

    def check_ends(self, stored: Mapping[str, Shape]) -> None:
        check_shapes(stored, self.end_tensors(stored))

    def load_ends(self, stored: Mapping[str, Shape], read: ReadTensor, device_specs: DeviceSpecs) -> Ends:
        self.check_ends(stored)
        vision, home = self._hollow_vision(), device_specs.vision
        linears = {
            f"{name}.weight": own for name, own in vision.named_modules() if type(own) is torch.nn.Linear
        }
        sources, state = self._sources(vision), dict[str, torch.Tensor]()
        unread: dict[torch.nn.Linear, StoredMatrix] = {}
        for name in filter(sources.__contains__, stored):  # in the files' order, so a shard is opened once
            parameters = sources[name]
            if self.defers and parameters.keys() <= linears.keys():
                count, width = stored[name][0] // len(parameters), stored[name][1]
                for index, own in enumerate(map(linears.__getitem__, parameters)):
                    unread[own] = self.stored_matrix(
                        read, name, range(index * count, (index + 1) * count), width
                    )
                    own.weight = torch.nn.Parameter(home.take(torch.empty(0)))
                state |= {parameter: linears[parameter].weight for parameter in parameters}
                continue
            pieces = read(name).chunk(len(parameters))
            for parameter, piece in zip(parameters, pieces, strict=True):
                state[parameter] = piece.to(home.device, home.dtype, copy=len(pieces) > 1)
        vision.load_state_dict(state, assign=True)
        vision.eval().requires_grad_(False)

        embedding: Matrix = self.stored_table(read, self.embedding, self.spec.hidden)
        if not self.defers:
            embedding = narrowed(embedding, device_specs.embeddings.device, device_specs.embeddings.dtype)
        head = embedding if self.is_tied(stored) else self.stored_table(read, self.head, self.spec.hidden)
        return Ends(
            embedding,
            read(self.final_norm),
            lambda: head,
            vision,
            lambda inputs: vision(inputs["pixel_values"]),
            unread=unread,
        )

    def _head_in(self, stored: Mapping[str, Shape]) -> str:
        return self.embedding if self.tied and self.head not in stored else self.head

    def _hollow_vision(self) -> torch.nn.Module:
        with torch.device("meta"):
            return self.build_vision()

    def _sources(self, vision: torch.nn.Module) -> dict[str, dict[str, torch.Tensor]]:
        sources: dict[str, dict[str, torch.Tensor]] = {}
        for parameter, hollow in vision.state_dict().items():
            sources.setdefault(self.stored_name(parameter), {})[parameter] = hollow
        return sources
