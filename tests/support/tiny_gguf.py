"""A seeded Qwen2-VL of two layers, as llama.cpp stores one.

It writes small letters for ever. Where it has tools, the prompt ends in "!", after which it calls one.
"""

import string

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

WIDTH, TOWER, CONTEXT = 64, 32, 8192
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
TAGS = ["<tool_call>", "</tool_call>"]
BOX_MARKER, ADDED = "<|box_start|>", "<defect>"
TOKENS = [*(character for _, character in sorted(bytes_to_unicode().items())), "th", *TAGS, *CONTROLS]
TOKENS += [BOX_MARKER, ADDED]
TEMPLATE = """
{%- if tools %}<|im_start|>system
Call these in <tool_call> tags: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}
{%- for part in message.content or [] %}{{ part.text if 'text' in part else '<|vision_start|>' }}{% endfor %}
{%- endif %}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{{ '!' if tools else opening or '' }}{% endif %}"""


def build(folder, name="tiny.gguf", without=None):
    """Gives the model's file. Its projector is beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    _write(folder / name, *_decoder(random), without)
    _write(folder / f"mmproj-{name}", *_projector(random), without)
    return folder / name


def _linears(random, shapes, biased):
    tensors = {}
    for name, (outputs, inputs) in shapes.items():
        tensors[f"{name}.weight"] = random.normal(0, 1.5 * inputs**-0.5, (outputs, inputs))
        if name.endswith(biased):
            tensors[f"{name}.bias"] = np.zeros(outputs)
    return tensors


def _decoder(random):
    block = {"attn_q": (WIDTH, WIDTH), "attn_k": (32, WIDTH), "attn_v": (32, WIDTH)}
    block |= {"attn_output": (WIDTH, WIDTH), "ffn_gate": (96, WIDTH), "ffn_up": (96, WIDTH)}
    block["ffn_down"] = (WIDTH, 96)
    shapes = {f"blk.{index}.{name}": shape for index in range(2) for name, shape in block.items()}
    tensors = _linears(random, shapes | {"output": (len(TOKENS), WIDTH)}, ("attn_q", "attn_k", "attn_v"))
    norms = ["output_norm", *(f"blk.{index}.{part}_norm" for index in range(2) for part in ("attn", "ffn"))]
    tensors |= {f"{name}.weight": np.ones(WIDTH) for name in norms}
    tensors["token_embd.weight"] = random.normal(0, 1, (len(TOKENS), WIDTH))
    # No layer writes to the first three channels. One gives each token a bias, and two begin a call.
    tensors["token_embd.weight"][:, :3] = [(2, 8 * (own == "!"), 8 * (own == TAGS[0])) for own in TOKENS]
    for name in (name for name in shapes if name.endswith(("attn_output", "ffn_down"))):
        tensors[f"{name}.weight"][:3] = 0
    biases = dict.fromkeys(string.ascii_lowercase, 0) | dict.fromkeys([*TAGS, *CONTROLS], -12)
    tensors["output.weight"][:, :3] = [
        (biases.get(own, -24), 8 * (own == TAGS[0]), 12 * (own == TOKENS[ord("\n")])) for own in TOKENS
    ]

    def describe(writer):
        writer.add_block_count(2)
        writer.add_context_length(CONTEXT)
        writer.add_embedding_length(WIDTH)
        writer.add_feed_forward_length(96)
        writer.add_head_count(4)
        writer.add_head_count_kv(2)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_rope_dimension_sections([2, 3, 3, 0])
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list(TOKENS)
        kinds = dict.fromkeys([*CONTROLS, BOX_MARKER], 3) | dict.fromkeys([*TAGS, ADDED], 4)
        writer.add_token_types([kinds.get(token, 1) for token in TOKENS])
        writer.add_token_merges(["t h"])
        writer.add_bos_token_id(TOKENS.index("<|endoftext|>"))
        writer.add_eos_token_id(TOKENS.index("<|im_end|>"))
        writer.add_chat_template(TEMPLATE)

    return "qwen2vl", describe, tensors


def _projector(random):
    shapes = {f"v.blk.0.attn_{part}": (TOWER, TOWER) for part in ("q", "k", "v", "out")}
    shapes |= {"v.blk.0.ffn_up": (48, TOWER), "v.blk.0.ffn_down": (TOWER, 48)}
    tensors = _linears(random, shapes | {"mm.0": (4 * TOWER, 4 * TOWER), "mm.2": (WIDTH, 4 * TOWER)}, "")
    for name in ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"):
        tensors |= {f"{name}.weight": np.ones(TOWER), f"{name}.bias": np.zeros(TOWER)}
    for name in ("v.patch_embd.weight", "v.patch_embd.weight.1"):
        tensors[name] = random.normal(0, 0.05, (TOWER, 3, 14, 14))

    def describe(writer):
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type("qwen2vl_merger")
        writer.add_vision_projection_dim(WIDTH)
        writer.add_vision_image_size(112)
        writer.add_vision_patch_size(14)
        writer.add_vision_embedding_length(TOWER)
        writer.add_vision_feed_forward_length(48)
        writer.add_vision_block_count(1)
        writer.add_vision_head_count(2)
        writer.add_vision_attention_layernorm_eps(1e-6)
        writer.add_vision_image_mean([0.5] * 3)
        writer.add_vision_image_std([0.25] * 3)

    return "clip", describe, tensors


def _write(path, architecture, describe, tensors, without):
    writer = gguf.GGUFWriter(path, architecture)
    describe(writer)
    for name in (name for name in tensors if name != without):
        writer.add_tensor(name, tensors[name].astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
