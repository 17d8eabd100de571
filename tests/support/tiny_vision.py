"""Tiny random vision models, pictures for them, and what transformers makes of both."""

import base64
from copy import deepcopy
from functools import cache, lru_cache
from io import BytesIO

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.llava_next.image_processing_pil_llava_next import (
    LlavaNextImageProcessorPil,
)
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from tiny_models import TINY, byte_tokenizer, randomized

IMAGE = 258
TEXT = TINY | {"vocab_size": 260}
# Like the published ones, it reads a message as a list of parts, and writes no BOS.
TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]"
    "{% for part in message.content %}{{ '<image>|' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endfor %}[assistant]"
)
CLIP = {
    "model_type": "clip_vision_model",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 24,
    "patch_size": 8,
}
SQUARE = {"size": {"shortest_edge": 24}, "crop_size": {"height": 24, "width": 24}}
PINPOINTS = {"image_grid_pinpoints": [[24, 48], [48, 24]]}
LLAVA = {
    "text_config": TEXT | {"model_type": "llama"},
    "vision_config": CLIP,
    "image_token_index": IMAGE,
}
QWEN = {
    "text_config": {key: value for key, value in TEXT.items() if key != "head_dim"}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 3, 3]}},
    "vision_config": {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    | {"out_hidden_size": 96, "fullatt_block_indexes": [1]},
    "image_token_id": IMAGE,
    "video_token_id": 259,
    "vision_start_token_id": 1,
    "vision_end_token_id": 2,
}


def _qwen3(tower=None, **text):
    # Height and width get unequal counts, and run out before the frequencies do.
    rope = {"rope_type": "default", "rope_theta": 100, "mrope_section": [5, 2, 1]}
    sizes = {"depth": 3, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    sizes |= {"out_hidden_size": 96, "patch_size": 14, "num_position_embeddings": 16}
    text_config = TEXT | {"num_hidden_layers": 3, "rope_parameters": rope} | text
    config = QWEN | {"text_config": text_config, "vision_config": sizes | (tower or {})}
    return config, Qwen2VLImageProcessorPil()


DEEPSTACK = {"deepstack_visual_indexes": [0, 2]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DELTA = {
    "head_dim": 64,  # of which a quarter is rotated
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
TILE_LABELS = ["<fake_token_around_image>", "<global-img>"]
TILE_LABELS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
SMOL = {
    "text_config": TEXT | {"model_type": "llama", "vocab_size": 266},
    "vision_config": {key: value for key, value in CLIP.items() if key != "model_type"}
    | {"patch_size": 6},
    "image_token_id": IMAGE,
}
TILES = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
FAMILIES = {
    "llava": (LLAVA, CLIPImageProcessorPil(**SQUARE)),
    "llava_next": (LLAVA | PINPOINTS, LlavaNextImageProcessorPil(**SQUARE, **PINPOINTS)),
    "qwen2_5_vl": (QWEN, Qwen2VLImageProcessorPil()),
    "qwen3_vl": _qwen3(DEEPSTACK),
    "qwen3_vl_moe": _qwen3(DEEPSTACK, **EXPERTS),
    "qwen3_5": _qwen3(**DELTA),
    "qwen3_5_moe": _qwen3(**DELTA, **EXPERTS, shared_expert_intermediate_size=24),
    "idefics3": (SMOL, Idefics3ImageProcessorPil(**TILES)),
    "smolvlm": (SMOL, SmolVLMImageProcessorPil(**TILES)),
}


def save_vision_model(folder, family, **text_config):
    torch.manual_seed(0)
    config, processor = FAMILIES[family]
    config = deepcopy(config | {"text_config": config["text_config"] | text_config})
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **config))
    randomized(model).lm_head.weight.data[IMAGE:] = 0  # transformers cannot reread such an answer
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    labels = TILE_LABELS if family in ("idefics3", "smolvlm") else []
    tokenizer.add_tokens(["<image>", *labels], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def save_picture(path, width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return path


@cache
def _transformers_parts(model):
    modules = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32).eval()
    return modules, type(FAMILIES[modules.config.model_type][1]).from_pretrained(model)


def seen_logits(pictures, model, tokens):
    """transformers' uncached forward pass. It fails if the image tokens are not as many as its."""
    return _logits(tuple(path.read_bytes() for path in pictures), model, tuple(tokens))


@lru_cache(maxsize=16)
@torch.no_grad()
def _logits(pictures, model, tokens):
    modules, processor = _transformers_parts(model)
    ids, inputs = torch.tensor([tokens]), {}
    if pictures:
        inputs = dict(
            processor([Image.open(BytesIO(each)) for each in pictures], return_tensors="pt")
        )
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (ids == IMAGE).int()
    modules.model.rope_deltas = None
    return modules(ids, use_cache=False, **inputs).logits[0]


def image_part(path):
    url = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
