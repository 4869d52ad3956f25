"""Tiny checkpoints laid out as Qwen3-VL-Embedding and -Reranker are, and transformers' results for them."""

import io
import json
import shutil

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata

JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"  # the tiny template does not write it
RETRIEVE = "Given a search query, retrieve relevant candidates that answer the query."


def write_modules(folder, *kinds):
    modules = [{"type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", *kinds)]
    (folder / "modules.json").write_text(json.dumps(modules))


def embedder(chat, folder):
    """As the 8B: untied, yet with no head. Its tokenizer ends every text with the token that is pooled."""
    shutil.copytree(chat, folder)
    weights = load_file(chat / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer = Tokenizer.from_file(str(chat / "tokenizer.json"))
    last = ("<pad>", tokenizer.token_to_id("<pad>"))
    tokenizer.post_processor = processors.TemplateProcessing("$A <pad>", special_tokens=[last])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_modules(folder, "Pooling", "Normalize")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "lasttoken"}')
    return folder


def reranker(chat, folder):
    shutil.copytree(chat, folder)
    tokenizer = Tokenizer.from_file(str(chat / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = load_file(chat / "model.safetensors")
    for word, row in (("yes", 7), ("no", 8)):  # spare rows are near zero, which would make every score a half
        weights["lm_head.weight"][tokenizer.token_to_id(word)] = weights["lm_head.weight"][row] / 2
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    write_modules(folder, "LogitScore")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/reranker.jinja").write_text("{{ messages[0].query }}")
    return folder


class PoolingOracle:
    """Nothing of vlplat's. A part is a text, or an image's bytes."""

    def __init__(self, folder):
        self.processor = AutoProcessor.from_pretrained(folder)
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def inputs(self, system, parts):
        content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
        turns = [
            {"role": "system", "content": [{"type": "text", "text": system}]},
            {"role": "user", "content": content},
        ]
        text = self.processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        images = [Image.open(io.BytesIO(p)).convert("RGB") for p in parts if isinstance(p, bytes)]
        return self.processor(text=[text], images=images or None, return_tensors="pt")

    @torch.no_grad()
    def embed(self, *parts, instruction="Represent the user's input.", dimensions=None):
        state = self.model.model(**self.inputs(instruction, parts)).last_hidden_state[0, -1]
        return torch.nn.functional.normalize(state[:dimensions], dim=0).tolist()

    @torch.no_grad()
    def embed_video(self, frames, fps, text):
        """`frames` are images' bytes, of a size that needs no resizing."""
        images, videos = self.processor.image_processor, self.processor.video_processor
        for name in ("patch_size", "image_mean", "image_std"):
            setattr(videos, name, getattr(images, name))
        turns = [
            {"role": "system", "content": [{"type": "text", "text": "Represent the user's input."}]},
            {"role": "user", "content": [{"type": "text", "text": VIDEO + text}]},
        ]
        count = len(frames)
        inputs = self.processor(
            text=[self.processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)],
            videos=[np.stack([np.asarray(Image.open(io.BytesIO(frame))) for frame in frames])],
            video_metadata=[
                VideoMetadata(total_num_frames=count, fps=fps, frames_indices=list(range(count)))
            ],
            do_sample_frames=False,
            do_resize=False,
            return_tensors="pt",
        )
        return torch.nn.functional.normalize(
            self.model.model(**inputs).last_hidden_state[0, -1], dim=0
        ).tolist()

    @torch.no_grad()
    def score(self, query, document, instruction=RETRIEVE):
        parts = [f"<Instruct>: {instruction}", "<Query>:", *query, "\n<Document>:", *document]
        logits = self.model(**self.inputs(JUDGE, parts)).logits[0, -1]
        yes, no = self.processor.tokenizer.convert_tokens_to_ids(["yes", "no"])
        return float((logits[yes] - logits[no]).sigmoid())
