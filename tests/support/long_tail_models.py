"""Tiny checkpoints of families on the Transformers backend, each with a trait of its own."""

from tiny_models import save_tiny_model

WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
LONG_TAIL = {
    "learned positions": ("gpt2", {}),
    "biases": ("gpt_neox", {}),
    "norms with an offset": ("gemma", {}),
    "norms across heads": ("olmo3", WINDOWED),
    "norms by head": ("exaone4", WINDOWED),
    "scaled logits": ("cohere2", WINDOWED),
    "soft caps": ("vaultgemma", WINDOWED | {"attn_logit_softcapping": 2.0}),
    "sinks": ("granite_swa", WINDOWED),
    "two shapes of cache": ("gemma4_unified_text", WINDOWED | {"global_head_dim": 32}),
    "experts": ("olmoe", EXPERTS),
    "experts without SwiGLU": ("olmoe", EXPERTS | {"hidden_act": "gelu"}),
    "a copy from the host": ("phimoe", {"num_local_experts": 4}),
    "dynamic RoPE": ("olmo2", {"rope_parameters": DYNAMIC_ROPE}),
}
EAGER = ("experts without SwiGLU", "a copy from the host", "dynamic RoPE")
"""No CUDA graph can hold their steps."""


def save_long_tail_model(folder, name):
    family, config = LONG_TAIL[name]
    return save_tiny_model(folder, family, **config)
