"""What a family knows about the Python that comes with its checkpoints."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# What such code imports beside torch and transformers. One list, so that families can share an environment.
_HELPERS = (
    "transformers-stream-generator==0.0.4",
    "accelerate<2",
    "einops<1",
    "matplotlib<4",
    "protobuf",
    "sentencepiece<1,!=0.2.2",  # which refuses InternLM2's vocabulary, for its null piece
    "tiktoken<1",
    "timm<2",
)


@dataclass(frozen=True)
class BundledCode:
    # A script for the other environment, so it imports nothing of ours and keeps to Python 3.9. It defines
    # `AUTO_CLASS`, `load_options(dtype)`, `language_model(model)`
    # and `chat(model, tokenizer, request, options)`.
    driver: Path
    transformers: str
    python: str = "3.11"  # the last that the tokenizers of these old versions have wheels for
    template: str | None = None  # for counting a prompt's tokens, where the family lacks the code's own
    settings: dict[str, Any] = field(default_factory=dict)  # reaches `chat` within each request

    @property
    def pins(self) -> list[str]:
        return [f"transformers=={self.transformers}", *_HELPERS]
