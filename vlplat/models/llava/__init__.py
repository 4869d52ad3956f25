"""LLaVA 1.5, NeXT and OneVision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from vlplat.models.catalogue import read_catalogue
from vlplat.models.family import Family

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

    from vlplat.models.checkpoint import Checkpoint
    from vlplat.models.processor_prompter import ProcessorPrompter
    from vlplat.models.prompter import Tensors
    from vlplat.placement.footprint import ImageLoad

_IMAGES_IN_SAMPLE = "batch_num_images"  # OneVision cuts an image into tiles only where this is 1


class Llava(Family):
    name = "llava"
    model_types = native_model_types = ("llava", "llava_next", "llava_onevision")
    catalogue = read_catalogue(__name__)
    template_moves_images = True

    def recognises(self, config: Any) -> bool:
        # Pixtral is stored as a "llava" too, but lays out and sizes its images in its own way.
        return super().recognises(config) and config.get("vision_config", {}).get("model_type") != "pixtral"

    def fit_image(self, prompter: ProcessorPrompter, picture: Image, limit: int, alone: bool) -> Tensors:
        if prompter.config.model_type != "llava_onevision":
            return super().fit_image(prompter, picture, limit, alone)
        if alone and limit > 2 * prompter.processor.num_image_tokens:
            tiled = super().fit_image(prompter, picture, limit, alone)
            if prompter.count_image_tokens(tiled) <= limit:
                return tiled
        # The processor leaves an image whole only when it has company.
        pair = prompter.preprocess(picture, picture.resize((8, 8)))
        first = {name: pair[name][:1] for name in ("pixel_values", "image_sizes", _IMAGES_IN_SAMPLE)}
        return first | {"input_ids": pair["input_ids"].chunk(2, dim=1)[0]}

    def smallest_side(self, prompter: ProcessorPrompter) -> int:
        return int(prompter.config.vision_config.image_size)

    def refine_image_load(self, checkpoint: Checkpoint, config: Any, usual: ImageLoad) -> dict[str, Any]:
        tile, grids = usual.tile_patches, getattr(config, "image_grid_pinpoints", None)
        if not grids:
            return {"least_tokens": tile, "most_tokens": tile, "patches_per_token": 1}
        tiles = max(height * width for height, width in grids) // config.vision_config.image_size**2
        return {
            "least_tokens": tile * (3 if config.model_type == "llava_next" else 1),
            "most_tokens": int(tile * (tiles * 1.05 + 1)),  # each row of patches ends in a token of its own
            "patches_per_token": 1.5,  # padding is encoded, and then dropped
        }

    def encode_image(self, model: Any, inputs: Tensors) -> torch.Tensor:
        # The outer model's method would drop the number of images in the sample.
        return super().encode_image(model.model, inputs)

    def join_images(self, images: Sequence[Tensors]) -> dict[str, torch.Tensor]:
        joined = super().join_images(images)
        if _IMAGES_IN_SAMPLE in joined and len(images) > 1:
            joined[_IMAGES_IN_SAMPLE] = joined[_IMAGES_IN_SAMPLE].new_tensor([len(images)])
        return joined
