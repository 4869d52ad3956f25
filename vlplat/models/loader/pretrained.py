"""Loading transformers' own models and configs, strictly."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from vlplat.models.checkpoint import Checkpoint, missing_weights, name_some
from vlplat.models.loader.device_spec import DeviceSpec
from vlplat.models.weights.files import MISTAKEN_PREFIXES
from vlplat.protocol.errors import launch_error

_ASSUMED_CONTEXT = 2048  # for the few configs that state none
# transformers patches its classes while it builds a model, and two at once can leave weights untied for good.
_building = threading.RLock()


def load_config(checkpoint: Checkpoint) -> Any:
    if checkpoint.model_type not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        if "auto_map" in checkpoint.config:
            raise launch_error(
                f"This {checkpoint.model_type!r} checkpoint needs the Python bundled with it, and no family "
                "knows how to call that. Launch its conversion to transformers format (often named …-hf)."
            )
        raise launch_error(
            f"transformers knows no image-text-to-text model of type {checkpoint.model_type!r}. "
            "Launch a vision-language model, or upgrade transformers if this one is new."
        )
    return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)


def model_context(config: Any) -> int:
    return int(getattr(config.get_text_config(), "max_position_embeddings", None) or _ASSUMED_CONTEXT)


def dynamic_factor(rope: Mapping[str, Any] | None) -> float:
    """How many times its positions a model reaches by dynamic RoPE scaling."""
    is_dynamic = rope and rope.get("rope_type", rope.get("type")) == "dynamic"
    return max(1.0, float(rope.get("factor", 1))) if rope and is_dynamic else 1.0


def hollow_model(config: Any) -> Any:
    with _building, torch.device("meta"):
        return AutoModelForImageTextToText.from_config(config, trust_remote_code=False)


def tensor_renamer(model: Any) -> Callable[[str], str]:
    """From the name that any version of transformers gave a tensor, to this version's."""
    steps = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
    return lambda name: str(rename_source_key(name, steps, [])[0])


def elements(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def decoder_layers(model: Any) -> tuple[str, Sequence[torch.nn.Module]]:
    """The name of the language model's list of layers, and the list; an empty one where it has none."""
    inside = set(model.get_decoder().modules())
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [
        (name, list(module))
        for name, module in model.named_modules()
        if module in inside and isinstance(module, torch.nn.ModuleList) and count in (None, len(module))
    ]
    return max(lists, key=lambda found: sum(elements(m.parameters()) for m in found[1]), default=("", []))


def load_model(
    source: Path | Mapping[str, torch.Tensor], config: Any, device_map: Mapping[str, str], dtype: torch.dtype
) -> Any:
    """Load straight onto the devices. Left alone, transformers fills a missing weight with random numbers."""
    folder, tensors = (source, None) if isinstance(source, Path) else (None, source)
    with _building:
        model, report = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].from_pretrained(
            folder,
            state_dict=tensors,
            key_mapping=dict(MISTAKEN_PREFIXES),
            config=config,
            dtype=dtype,
            device_map=dict(device_map),
            trust_remote_code=False,
            weights_only=True,
            use_kernels=False,  # on a GPU it would fetch them from the hub, and a replica is offline
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
        )
    if report["missing_keys"]:
        raise missing_weights(sorted(report["missing_keys"]))
    if report["mismatched_keys"]:
        names = sorted(name for name, *_ in report["mismatched_keys"])
        raise launch_error(f"The weights {name_some(names)} differ in shape from what config.json describes.")
    return model.eval().requires_grad_(False)


def check_loadable(stored: Mapping[str, tuple[int, ...]], config: Any) -> None:
    """A load with no data, since only transformers knows how it renames, fuses and ties what is stored."""
    hollow = {name: torch.empty(shape, device="meta") for name, shape in stored.items()}
    load_model(hollow, config, {"": "meta"}, torch.float32)


def blocks_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The repeated layers of a model's towers: the places where a long forward pass can pause or stop."""
    return [
        block for module in model.modules() if isinstance(module, torch.nn.ModuleList) for block in module
    ]


def to_device(inputs: Mapping[str, Any], device_spec: DeviceSpec) -> dict[str, Any]:
    return {
        name: device_spec.take(value) if torch.is_tensor(value) else value for name, value in inputs.items()
    }
