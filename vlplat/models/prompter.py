"""How messages become token ids and image spans."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from PIL.Image import Image

from vlplat.models.text.chat_template import ChatTemplate, Turn, flatten
from vlplat.models.text.tokenizer import Tokenizer
from vlplat.models.text.vocabulary import Vocabulary
from vlplat.protocol.chat import Message
from vlplat.protocol.errors import VlplatError

if TYPE_CHECKING:
    from vlplat.models.family import Family

Tensors = Mapping[str, torch.Tensor]

SLICE_CHARACTERS = 200_000
_COUNTED_CHARACTERS = 20 * SLICE_CHARACTERS  # the rest is taken to be like them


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


class Prompter(ABC):
    """Each image is preprocessed by itself, so that it can have its own limit and be cached by content."""

    image_token: str  # what a rendered text holds, once for each image
    placeholder_id: int | None  # the token that an image's features replace

    def __init__(self, family: Family, tokenizer: Tokenizer, template: str, stop_ids: Iterable[int]) -> None:
        self.family, self.tokenizer = family, tokenizer
        self.notices: list[str] = []
        self._template = ChatTemplate(template, tokenizer.named, self.image_text)
        closing = tokenizer.encode(self._template.after_answer().lstrip())[:1]
        self.vocabulary = Vocabulary(tokenizer, {*stop_ids, *tokenizer.control_ids.intersection(closing)})

    @abstractmethod
    def prepare_image(self, key: str, picture: Image, limit: int, alone: bool) -> tuple[ImageLayout, Tensors]:
        """`key` names the picture; the layout's key adds how it was processed."""

    def image_text(self, number: int) -> str:
        """A message's nth image, where it must be written into the text."""
        return self.family.image_text.format(image=self.image_token, number=number)

    def turns(self, messages: Sequence[Message]) -> list[Turn]:
        return [(message.role, self._parts(message)) for message in messages]

    def render(self, messages: Sequence[Message]) -> str:
        return self._template.render(self.turns(messages))

    def prompt(self, text: str, images: Sequence[PromptImage]) -> Prompt:
        """`text` comes from `render`."""
        bare = self.tokenizer.encode(text, self._wants_bos(text))
        marker = self.tokenizer.token_id(self.image_token)
        self._check_image_count(sum(token == marker for token in bare), len(images))
        token_ids: list[int] = []
        starts: list[int] = []
        for token in bare:
            if token == marker:
                layout = images[len(starts)].layout
                starts.append(len(token_ids))
                token_ids += layout.token_ids
            else:
                token_ids.append(token)
        return Prompt(text, token_ids, images, starts, self.placeholder_id)

    def estimate_tokens(self, text: str) -> int:
        """For text so long that tokenising it whole, at some 300 bytes a character, could end the process."""
        counted = min(len(text), _COUNTED_CHARACTERS)
        slices = (text[start : start + SLICE_CHARACTERS] for start in range(0, counted, SLICE_CHARACTERS))
        return sum(len(self.tokenizer.encode(part)) for part in slices) * len(text) // counted

    def _wants_bos(self, text: str) -> bool:
        bos = self.tokenizer.named.get("bos_token")
        return not (bos and text.startswith(bos))

    def _parts(self, message: Message) -> list[str | None]:
        given = message.parts or ("",)
        if message.role != "user" and all(isinstance(part, str) for part in given):
            given = ("".join(map(str, given)),)  # some templates read only the first part of such a turn
        parts = [self.tokenizer.guard.disarm(part) if isinstance(part, str) else None for part in given]
        images = parts.count(None)
        if self.family.template_moves_images and images > 1 and any(parts[:images]):
            # Moved to the front, several images would lose the words that tell them apart.
            return [flatten(parts, self.image_text)]
        return parts

    def _check_image_count(self, shown: int, sent: int) -> None:
        if shown != sent:
            raise VlplatError(
                f"The model's chat template has room for {shown} of these {sent} images. Put every image in "
                f"a user message; a template of your own must write {self.image_token} for each.",
                param="messages",
            )
