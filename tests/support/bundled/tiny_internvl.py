"""Python to bundle with a tiny checkpoint in InternVL's format, with a Llama decoder, for transformers 4.37.

It is a plain second implementation of the format, so it is an oracle for the native one.
"""

import torch
from torch import nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM, PretrainedConfig, PreTrainedModel


class Config(PretrainedConfig):
    model_type = "internvl_chat"


def group(**members):
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, nn.Parameter(torch.empty(member)) if isinstance(member, tuple) else member)
    return module


class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        tower, hidden = config.vision_config, config.llm_config["hidden_size"]
        width, inner, patch = tower["hidden_size"], tower["intermediate_size"], tower["patch_size"]
        layers = [
            group(
                ls1=(width,),
                ls2=(width,),
                norm1=nn.LayerNorm(width, 1e-6),
                norm2=nn.LayerNorm(width, 1e-6),
                attn=group(qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width)),
                mlp=group(fc1=nn.Linear(width, inner), fc2=nn.Linear(inner, width)),
            )
            for _ in range(tower["num_hidden_layers"])
        ]
        embeddings = group(
            class_embedding=(1, 1, width),
            position_embedding=(1, 1 + (tower["image_size"] // patch) ** 2, width),
            patch_embedding=nn.Conv2d(3, width, patch, patch),
        )
        self.vision_model = group(embeddings=embeddings, encoder=group(layers=nn.ModuleList(layers)))
        self.mlp1 = nn.Sequential(
            nn.LayerNorm(4 * width), nn.Linear(4 * width, hidden), nn.GELU(), nn.Linear(hidden, hidden)
        )
        self.language_model = LlamaForCausalLM(LlamaConfig(**config.llm_config))
        self.system_message = config.system_message

    def features(self, pixels):
        embeddings = self.vision_model.embeddings
        grid = embeddings.patch_embedding(pixels)
        x = torch.cat([embeddings.class_embedding.expand(len(grid), 1, -1), grid.flatten(2).mT], 1)
        states = [x := x + embeddings.position_embedding]
        for layer in self.vision_model.encoder.layers:
            qkv = layer.attn.qkv(layer.norm1(x)).unflatten(
                -1, (3, self.config.vision_config["num_attention_heads"], -1)
            )
            mixed = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
            x = x + layer.ls1 * layer.attn.proj(mixed.transpose(1, 2).flatten(2))
            states.append(x := x + layer.ls2 * layer.mlp.fc2(functional.gelu(layer.mlp.fc1(layer.norm2(x)))))
        x = states[self.config.select_layer][:, 1:].unflatten(1, grid.shape[2:])
        x = torch.cat([x[:, row::2, column::2] for row in (0, 1) for column in (0, 1)], -1)
        return self.mlp1(x.transpose(1, 2) if self.config.ps_version == "v1" else x).flatten(1, 2)

    def chat(self, tokenizer, pixel_values, question, generation_config, history, num_patches_list):
        turns = [("system", self.system_message)]
        turns += [turn for q, a in history for turn in (("user", q), ("assistant", a))]
        prompt = "".join(
            f"<|im_start|>{role}\n{text}<|im_end|>" for role, text in [*turns, ("user", question)]
        )
        features = None if pixel_values is None else self.features(pixel_values)
        for tiles in num_patches_list:
            prompt = prompt.replace("<image>", f"<img>{'<IMG_CONTEXT>' * tiles * features.shape[1]}</img>", 1)
        ids = tokenizer(prompt + "<|im_start|>assistant\n", return_tensors="pt").input_ids
        embedded = self.language_model.get_input_embeddings()(ids)
        if features is not None:
            embedded[ids == tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>")] = features.flatten(0, 1)
        end = tokenizer.convert_tokens_to_ids("<|im_end|>")
        answer = self.language_model.generate(inputs_embeds=embedded, eos_token_id=end, **generation_config)
        return tokenizer.decode(answer[0], skip_special_tokens=True)
