"""How messages become token ids and image spans, through a checkpoint's own processor and template."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from jinja2 import TemplateError
from PIL.Image import Image
from transformers import AutoProcessor

from vlplat.models.checkpoint import Checkpoint
from vlplat.models.control_tokens import ControlTokenGuard
from vlplat.models.pretrained import load_config
from vlplat.models.vocabulary import Vocabulary
from vlplat.protocol.chat import Message
from vlplat.protocol.errors import VlplatError, launch_error

if TYPE_CHECKING:
    from vlplat.models.family import Family

Tensors = Mapping[str, torch.Tensor]

SLICE_CHARACTERS = 200_000
_COUNTED_CHARACTERS = 20 * SLICE_CHARACTERS  # the rest is taken to be like them
_TEXT_INPUTS = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")


@dataclass(frozen=True)
class ImageLayout:
    """All that a prompt needs to know of an image. It is small, so it outlives the pixels."""

    key: str  # equal keys give equal features
    token_ids: tuple[int, ...]  # the placeholders, with any markers around and between them
    tokens: int  # placeholders alone
    grid: tuple[int, int] | None


@dataclass(frozen=True)
class PromptImage:
    layout: ImageLayout
    load_inputs: Callable[[], Tensors]  # pixels are large, so a waiting request does not hold them


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: list[int]
    images: Sequence[PromptImage]
    image_starts: Sequence[int] = ()
    placeholder_id: int | None = None

    @property
    def image_tokens(self) -> int:
        return sum(image.layout.tokens for image in self.images)


class Prompter:
    """Each image is preprocessed by itself, so that it can have its own limit and be cached by content."""

    def __init__(self, family: Family, checkpoint: Checkpoint) -> None:
        self.family = family
        self.config = load_config(checkpoint)
        self.processor = AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self.notices: list[str] = []
        tokenizer = getattr(self.processor, "tokenizer", None)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise launch_error(
                f"{checkpoint.folder} gives no image processor with a fast tokenizer. "
                "Check that it has a preprocessor_config.json and a tokenizer.json."
            )
        self._tokenizer = self.processor.tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._image_token = str(getattr(self.processor, "image_token", None) or "")
        self._placeholder_id: int | None = getattr(self.config, "image_token_id", None)
        self._template = self.processor.chat_template or self.processor.tokenizer.chat_template
        if not self._template:
            self._template = self._missing_template(checkpoint)

        controls = {
            token.content
            for id_, token in self._tokenizer.get_added_tokens_decoder().items()
            if token.special or token.content == self._image_token or id_ == self._placeholder_id
        } - set(family.visible_tokens)
        self._guard = ControlTokenGuard(self._tokenizer, controls)
        self.vocabulary = Vocabulary(self._tokenizer, controls, self._stop_ids(checkpoint))

    def preprocess(self, *pictures: Image, **options: Any) -> Tensors:
        """The processor's output for these pictures, with no text around them."""
        return self._process(self._image_token * len(pictures), pictures, False, **options)

    def count_image_tokens(self, inputs: Tensors) -> int:
        return inputs["input_ids"][0].tolist().count(self._placeholder_id)

    def prepare_image(self, key: str, picture: Image, limit: int, alone: bool) -> tuple[ImageLayout, Tensors]:
        """`key` names the picture; the layout's key adds how it was processed."""
        inputs = self.family.fit_image(self, picture, limit, alone)
        pixels = {name: tensor for name, tensor in inputs.items() if name not in _TEXT_INPUTS}
        # Shapes, grids and sizes tell one way of processing a picture from another.
        variant = [tensor.tolist() if tensor.numel() <= 8 else tensor.shape for tensor in pixels.values()]
        token_ids = tuple(inputs["input_ids"][0].tolist())
        grid = self.family.image_grid(self, inputs)
        return ImageLayout(f"{key} {variant}", token_ids, self.count_image_tokens(inputs), grid), pixels

    def render(self, messages: Sequence[Message]) -> str:
        conversation = [{"role": message.role, "content": self._content(message)} for message in messages]
        try:
            text: str = self.processor.apply_chat_template(
                conversation, chat_template=self._chosen_template, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise VlplatError(
                f"The model's chat template refuses these messages: {error}", param="messages"
            ) from error
        return text

    def prompt(self, text: str, images: Sequence[PromptImage]) -> Prompt:
        """`text` comes from `render`."""
        # Of the tokenizer's methods, the batch ones release the GIL.
        bare = self._tokenizer.encode_batch_fast([text], add_special_tokens=self._wants_bos(text))[0].ids
        marker = self._tokenizer.token_to_id(self._image_token)
        self._check_image_count(bare.count(marker), len(images))
        token_ids: list[int] = []
        starts: list[int] = []
        for token in bare:
            if token == marker:
                layout = images[len(starts)].layout
                starts.append(len(token_ids))
                token_ids += layout.token_ids
            else:
                token_ids.append(token)
        return Prompt(text, token_ids, images, starts, self._placeholder_id)

    def estimate_tokens(self, text: str) -> int:
        """For text so long that tokenising it whole, at some 300 bytes a character, could end the process."""
        counted = min(len(text), _COUNTED_CHARACTERS)
        slices = (text[start : start + SLICE_CHARACTERS] for start in range(0, counted, SLICE_CHARACTERS))
        tokens = sum(
            len(self._tokenizer.encode_batch_fast([part], add_special_tokens=False)[0]) for part in slices
        )
        return tokens * len(text) // counted

    def model_inputs(self, prompt: Prompt) -> Tensors:
        """What transformers' `generate` takes for this prompt."""
        input_ids = torch.tensor([prompt.token_ids])
        inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        if "mm_token_type_ids" in self.processor.model_input_names:
            inputs["mm_token_type_ids"] = torch.tensor(
                [[int(id_ == self._placeholder_id) for id_ in prompt.token_ids]]
            )
        if prompt.images:
            inputs |= self.family.join_images([image.load_inputs() for image in prompt.images])
        return inputs

    def _process(self, text: str, pictures: Sequence[Image], special_tokens: bool, **options: Any) -> Tensors:
        inputs = self.processor(
            text=[text],
            images=[list(pictures)] if pictures else None,
            return_tensors="pt",
            add_special_tokens=special_tokens,
            **options,
        )
        return dict(inputs)

    def _wants_bos(self, text: str) -> bool:
        bos = self.processor.tokenizer.bos_token
        return not (bos and text.startswith(bos))

    @property
    def _chosen_template(self) -> str:
        return str(self._template["default"] if isinstance(self._template, dict) else self._template)

    def _content(self, message: Message) -> list[dict[str, str]]:
        given = message.parts or ("",)
        if message.role != "user" and all(isinstance(part, str) for part in given):
            given = ("".join(map(str, given)),)  # some templates read only the first part of such a turn
        parts = [self._guard.disarm(part) if isinstance(part, str) else None for part in given]
        images = parts.count(None)
        if self.family.template_moves_images and images > 1 and any(parts[:images]):
            # Moved to the front, several images would lose the words that tell them apart.
            parts = ["".join(f"{self._image_token}\n" if part is None else part for part in parts)]
        return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]

    def _check_image_count(self, shown: int, sent: int) -> None:
        if shown != sent:
            raise VlplatError(
                f"The model's chat template has room for {shown} of these {sent} images. "
                "Put every image in a user message.",
                param="messages",
            )

    def _missing_template(self, checkpoint: Checkpoint) -> str:
        raise launch_error(
            f"{checkpoint.folder} has no chat template. "
            "Copy chat_template.jinja (or .json) there from the model that it was trained from."
        )

    def _stop_ids(self, checkpoint: Checkpoint) -> set[int]:
        stated = checkpoint.generation_config.get("eos_token_id")
        if stated is None:
            stated = getattr(self.config.get_text_config(), "eos_token_id", None)
        ids = [*(stated if isinstance(stated, list) else [stated]), self.processor.tokenizer.eos_token_id]
        return {id_ for id_ in ids if id_ is not None}
