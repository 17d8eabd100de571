"""Tiny random checkpoints, written by transformers."""

from copy import deepcopy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

BOS, EOS = 256, 257
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "[{{ message.role }}]{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TINY = {
    "vocab_size": 258,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_SELECTIVE = {key: TINY[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")} | {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "state_size": 12,
}
_NO_HEAD_DIM = {key: value for key, value in TINY.items() if key != "head_dim"}
# For the families that TINY does not describe.
CONFIGS = {
    "mamba": _SELECTIVE,
    "mamba2": _SELECTIVE | {"num_heads": 6, "head_dim": 16, "n_groups": 1, "chunk_size": 16},
    "bamba": _NO_HEAD_DIM
    | {"num_hidden_layers": 3, "attn_layer_indices": [1], "mamba_n_heads": 12}
    | {"mamba_d_state": 12, "mamba_chunk_size": 16},
    "recurrent_gemma": _NO_HEAD_DIM
    | {"num_hidden_layers": 3, "num_key_value_heads": 1, "attention_window_size": 16},
    "mixtral": TINY | {"num_local_experts": 4},
    "qwen3_moe": TINY | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "phi3": _NO_HEAD_DIM | {"pad_token_id": None},
    "gpt2": {key: TINY[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")}
    | {"n_embd": 48, "n_layer": 2, "n_head": 3},
}


def byte_tokenizer():
    """One token a byte. Like Llama 3's, it adds BOS, and so does its chat template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def auto_class(config):
    return (
        AutoModelForCausalLM if config.get_text_config() is config else AutoModelForImageTextToText
    )


def randomized(model, std=0.15):
    """transformers' own initial weights are too small and too regular to expose a fault."""
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=1.0 if "norm" in name else 0.0, std=std)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            torch.nn.init.uniform_(buffer, 0.6, 1.2)
    return model


def save_tiny_model(folder, family="llama", tokenizer=True, shard_size="1GB", std=0.15, **config):
    torch.manual_seed(0)
    base = {} if "text_config" in config else CONFIGS.get(family, TINY)
    config = AutoConfig.for_model(family, **deepcopy(base | config))
    randomized(auto_class(config).from_config(config), std).save_pretrained(
        folder, max_shard_size=shard_size
    )
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return folder


def save_longrope_model(folder):
    """A Phi-3 whose frequencies change after 24 tokens."""
    factors = {"short_factor": [1.0, 1.2] * 4, "long_factor": [1.5, 4.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    return save_tiny_model(
        folder, "phi3", original_max_position_embeddings=24, rope_parameters=rope
    )
