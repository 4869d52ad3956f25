"""Python to bundle with a tiny checkpoint in Qwen-VL's format, for transformers 4.32.

It is a plain second implementation of the format, so it is an oracle for the native one. Like the makers'
code, it writes an image's path into the token ids and opens whatever path it finds there.
"""

import base64
import math
import time
from pathlib import Path

import numpy as np
import tiktoken
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizer
from transformers.modeling_outputs import CausalLMOutputWithPast

PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{i}|>" for i in range(205))]
SPECIAL += ["<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>", "<img>", "</img>", "<imgpad>"]


class Config(PretrainedConfig):
    model_type = "qwen"
    fp32 = bf16 = fp16 = False


class Tokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "qwen.tiktoken"}  # noqa: RUF012

    def __init__(self, vocab_file, **options):
        super().__init__(**options)
        pieces = [base64.b64decode(line.split()[0]) for line in Path(vocab_file).read_text().splitlines()]
        self.special = {token: len(pieces) + index for index, token in enumerate(SPECIAL)}
        ranks = {piece: rank for rank, piece in enumerate(pieces)}
        self.bpe = tiktoken.Encoding(
            "tiny", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=self.special
        )

    vocab_size = property(lambda self: self.bpe.n_vocab)

    def ids(self, text):
        ids, *pictured = text.split("<img>")
        ids = self.bpe.encode(ids, allowed_special="all")
        for part in pictured:
            path, rest = part.split("</img>", 1)
            padded = [*path.encode(), *[self.special["<imgpad>"]] * 256][:256]
            ids += [self.special["<img>"], *padded, self.special["</img>"]]
            ids += self.bpe.encode(rest, allowed_special="all")
        return ids

    def _decode(self, token_ids, **_):
        return self.bpe.decode(token_ids)


def group(**members):
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, nn.Parameter(torch.empty(member)) if isinstance(member, tuple) else member)
    return module


def attention(queries, keys, values, mask=0):
    scores = torch.einsum("qhd,khd->hqk", queries, keys) / math.sqrt(keys.shape[-1]) + mask
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1)


def stretch(table, side):
    grid = table.view(1, 16, 16, -1).permute(0, 3, 1, 2)
    return functional.interpolate(grid, (side, side), mode="bicubic").permute(0, 2, 3, 1).flatten(0, 2)


class Visual(nn.Module):
    def __init__(self, width, output_dim, layers, heads, mlp_ratio, image_size, patch_size, **_):
        super().__init__()
        self.heads, self.size, inner = heads, image_size, int(width * mlp_ratio)
        self.conv1 = nn.Conv2d(3, width, patch_size, patch_size, bias=False)
        self.positional_embedding = nn.Parameter(torch.empty(256, width))
        self.proj = nn.Parameter(torch.empty(output_dim, output_dim))
        self.ln_pre, self.ln_post = nn.LayerNorm(width, 1e-6), nn.LayerNorm(output_dim, 1e-6)
        blocks = [
            group(
                ln_1=nn.LayerNorm(width, 1e-6),
                ln_2=nn.LayerNorm(width, 1e-6),
                attn=group(in_proj=nn.Linear(width, 3 * width), out_proj=nn.Linear(width, width)),
                mlp=group(c_fc=nn.Linear(width, inner), c_proj=nn.Linear(inner, width)),
            )
            for _ in range(layers)
        ]
        self.transformer = group(resblocks=nn.ModuleList(blocks))
        self.attn_pool = group(
            query=(256, output_dim),
            pos_embed=(256, output_dim),
            kv_proj=nn.Linear(width, output_dim, bias=False),
            ln_q=nn.LayerNorm(output_dim, 1e-6),
            ln_kv=nn.LayerNorm(output_dim, 1e-6),
            attn=nn.MultiheadAttention(output_dim, output_dim // 128),
        )

    def forward(self, path):
        pixels = np.array(Image.open(path).convert("RGB").resize((self.size, self.size), Image.BICUBIC)) / 255
        pixels = (pixels - [0.48145466, 0.4578275, 0.40821073]) / [0.26862954, 0.26130258, 0.27577711]
        grid = self.conv1(torch.tensor(pixels).permute(2, 0, 1).to(self.proj))
        x = self.ln_pre(grid.flatten(1).T + stretch(self.positional_embedding, grid.shape[1]))
        for block in self.transformer.resblocks:
            qkv = block.attn.in_proj(block.ln_1(x)).view(len(x), self.heads, -1).chunk(3, -1)
            x = x + block.attn.out_proj(attention(*qkv))
            x = x + block.mlp.c_proj(functional.gelu(block.mlp.c_fc(block.ln_2(x))))
        pool = self.attn_pool
        x = pool.ln_kv(pool.kv_proj(x))
        x = pool.attn(pool.ln_q(pool.query) + pool.pos_embed, x + stretch(pool.pos_embed, grid.shape[1]), x)[
            0
        ]
        return self.ln_post(x) @ self.proj


def rms(x, norm):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * norm.weight


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size // 2
        self.config = config
        self.ln_1, self.ln_2 = group(weight=(width,)), group(weight=(width,))
        self.attn = group(c_attn=nn.Linear(width, 3 * width), c_proj=nn.Linear(width, width, bias=False))
        first = {name: nn.Linear(width, inner, bias=False) for name in ("w1", "w2")}
        self.mlp = group(**first, c_proj=nn.Linear(inner, width, bias=False))

    def forward(self, x, past, alpha):
        config, size = self.config, self.config.kv_channels
        q, k, v = self.attn.c_attn(rms(x, self.ln_1)).view(len(x), 3, -1, size).unbind(1)
        places = torch.arange(len(x)) + (len(past[0]) if past else 0)
        base = config.rotary_emb_base * alpha ** (size / (size - 2))
        angles = (places[:, None] / base ** (torch.arange(0, size, 2) / size)).repeat(1, 2)[:, None]
        q, k = (
            t * angles.cos() + torch.cat([-t[..., size // 2 :], t[..., : size // 2]], -1) * angles.sin()
            for t in (q, k)
        )
        log_n = [
            math.log(place + 1, config.seq_length) if place >= config.seq_length else 1 for place in places
        ]
        k, v = (torch.cat([past[0], k]), torch.cat([past[1], v])) if past else (k, v)
        mask = torch.where(torch.arange(len(k)) > places[:, None], -torch.inf, 0)
        x = x + self.attn.c_proj(attention(q * torch.tensor(log_n)[:, None, None], k, v, mask))
        normed = rms(x, self.ln_2)
        return x + self.mlp.c_proj(self.mlp.w1(normed) * functional.silu(self.mlp.w2(normed))), (k, v)


class Model(PreTrainedModel):
    config_class = Config
    base_model_prefix = "transformer"

    def __init__(self, config):
        super().__init__(config)
        print("Bundled code prints.")
        self.transformer = group(
            wte=nn.Embedding(config.vocab_size, config.hidden_size),
            h=nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers)),
            ln_f=group(weight=(config.hidden_size,)),
            visual=Visual(**config.visual),
        )
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def get_input_embeddings(self):
        return self.transformer.wte

    def prepare_inputs_for_generation(self, input_ids, past_key_values=None, **_):
        return {"input_ids": input_ids[:, -1:] if past_key_values else input_ids, "past": past_key_values}

    def forward(self, input_ids, past=None, attention_mask=None, **_):
        ids, start = input_ids[0].tolist(), self.config.visual["image_start_id"]
        x = self.transformer.wte(input_ids)[0]
        if past is None:
            self.alpha = max(1, 2 ** math.ceil(math.log2(len(ids) / self.config.seq_length) + 1) - 1)
            for at in (index + 1 for index, id_ in enumerate(ids) if id_ == start):
                x[at : at + 256] = self.transformer.visual(bytes(ids[at : ids.index(start + 2, at)]).decode())
        present = []
        for index, block in enumerate(self.transformer.h):
            time.sleep(self.pause)
            x, cache = block(x, past and past[index], self.alpha)
            present.append(cache)
        logits = self.lm_head(rms(x[-1:], self.transformer.ln_f))[None]
        return CausalLMOutputWithPast(logits=logits, past_key_values=tuple(present))

    def chat_stream(self, tokenizer, query, history, system="You are a helpful assistant.", **options):
        from transformers_stream_generator.main import NewGenerationMixin, StreamGenerationConfig

        if query == "Raise.":
            raise KeyError("as asked")
        self.pause = 1 if query == "Slowly." else 0
        turns = [("system", system), *(t for q, a in history for t in (("user", q), ("assistant", a)))]
        ids = []
        for role, text in [*turns, ("user", query)]:
            ids += tokenizer.ids(f"<|im_start|>{role}\n") + tokenizer.ids(f"{text}<|im_end|>\n")
        ids += tokenizer.ids("<|im_start|>assistant\n" + ("Well," if query == "Lengthen." else ""))
        type(self).sample_stream = NewGenerationMixin.sample_stream
        settings = StreamGenerationConfig(**self.generation_config.to_dict(), do_stream=True)
        answer = []
        for token in NewGenerationMixin.generate(
            self, torch.tensor([ids]), generation_config=settings, seed=-1, **options
        ):
            answer.append(token.item())
            yield tokenizer.decode(answer)
            if query == "Briefly." and len(answer) == 3:
                return
