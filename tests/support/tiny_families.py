"""A tiny model of each family, with the settings that set it apart turned on."""

from tiny_models import TINY, save_tiny_model

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
WINDOWED = {"num_hidden_layers": 3, "sliding_window": 12, "layer_types": [SLIDING, SLIDING, FULL]}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 24,
}
GEMMA4 = WINDOWED | {
    "global_head_dim": 32,
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
}
ROUTED = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
LATENT = ROUTED | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 24,
    "q_lora_rank": 40,
    "head_dim": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
}
DELTA = {
    "layer_types": [LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 8,
}
QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GRANITE4 = MULTIPLIERS | {
    "shared_intermediate_size": 40,
    "mamba_n_heads": 12,
    "mamba_d_state": 12,
    "mamba_chunk_size": 16,
}
LLAMA4 = {
    "num_hidden_layers": 3,
    "no_rope_layer_interval": 3,
    "attention_chunk_size": 12,
    "floor_scale": 8,
    "attn_scale": 0.4,
    "num_local_experts": 4,
    "interleave_moe_layer_step": 2,
    "intermediate_size_mlp": 56,
}

# The model_type, and what to change in its entry of tiny_models.CONFIGS.
MODELS = {
    "mamba": ("mamba", {}),
    "mamba2": ("mamba2", {}),
    "recurrent_gemma": ("recurrent_gemma", {"logits_soft_cap": 4.0}),
    "bamba": ("bamba", {}),
    "mixtral": ("mixtral", {"sliding_window": 16}),
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "gemma2": (
        "gemma2",
        {"sliding_window": 12, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 10},
    ),
    "gemma3": (
        "gemma3_text",
        WINDOWED
        | {
            "final_logit_softcapping": 5.0,
            "query_pre_attn_scalar": 40,
            "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 2,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 20,
        },
    ),
    "gemma4_shared": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": [SLIDING, FULL] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 12,
            "vocab_size_per_layer_input": TINY["vocab_size"],
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            "sliding_window": 12,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "std": 0.3,  # so that some activations are clamped
            "intermediate_size": 48,
        },
    ),
    "deepseek_v2": (
        "deepseek_v2",
        LATENT
        | {
            "q_lora_rank": None,
            "topk_method": "group_limited_greedy",
            "rope_parameters": YARN | {"mscale": 0.9, "mscale_all_dim": 0.6},
        },
    ),
    "deepseek_v3": ("deepseek_v3", LATENT),
    "glm4_moe": ("glm4_moe", ROUTED | {"use_qk_norm": True, "attention_bias": True}),
    "minimax_m2": (
        "minimax_m2",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "partial_rotary_factor": 0.5},
    ),
    "llama4": ("llama4_text", LLAMA4),
    "qwen3_next": ("qwen3_next", DELTA | QWEN_EXPERTS),
    "granite4": (
        "granitemoehybrid",
        GRANITE4 | {"layer_types": ["mamba", "attention"], "num_local_experts": 4},
    ),
    "nemotron_h": (
        "nemotron_h",
        ROUTED
        | {
            "hybrid_override_pattern": "ME*-",
            "mamba_num_heads": 4,
            "mamba_head_dim": 12,
            "n_groups": 2,
            "ssm_state_size": 12,
            "chunk_size": 16,
            "moe_shared_expert_intermediate_size": 28,
            "time_step_min": 1e-9,  # transformers 5.17 clamps Δ to it
        },
    ),
    "lfm2": ("lfm2", {"layer_types": ["conv", FULL], "block_multiple_of": 8, "conv_bias": True}),
    "ministral3": ("ministral3", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.4}}),
    "phi3": ("phi3", {"sliding_window": 20, "partial_rotary_factor": 0.75}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "olmo2": ("olmo2", {}),
    "gpt_neox": ("gpt_neox", {"head_dim": 16, "num_key_value_heads": 6}),
}

_TOWER = {
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 96,
}


def wrapped(family, text, tower=_TOWER):
    return family, {"text_config": TINY | text, "vision_config": tower}


# These differ from one of MODELS in how they are read, and not in how they are scheduled.
VARIANTS = {
    "mamba with biases": ("mamba", {"use_bias": True, "use_conv_bias": False, "conv_kernel": 2}),
    "mamba2 with limits": ("mamba2", {"time_step_limit": [0.2, 0.9], "use_bias": True}),
    "bamba with biases": ("bamba", {"attention_bias": True, "mamba_proj_bias": True}),
    "recurrent_gemma with biases": ("recurrent_gemma", {"attention_bias": True}),
    "qwen3_moe with renormalized routing weights": ("qwen3_moe", {"norm_topk_prob": True}),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    "olmo2 with a window that it ignores": ("olmo2", {"sliding_window": 8}),
    "granite": ("granite", MULTIPLIERS),
    "granite4 with RoPE and no experts": (
        "granitemoehybrid",
        GRANITE4
        | {
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "position_embedding_type": "rope",
        },
    ),
    "ministral": ("ministral", WINDOWED),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": None}),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        LATENT | {"rope_interleave": False, "norm_topk_prob": False},
    ),
    "deepseek_v2 with greedy routing": ("deepseek_v2", LATENT),
    "qwen3_next with biases and an MLP": (
        "qwen3_next",
        DELTA | QWEN_EXPERTS | {"attention_bias": True, "mlp_only_layers": [1]},
    ),
    "gemma3 with a tower": wrapped("gemma3", WINDOWED),
    "gemma4 with heads of 512": wrapped(
        "gemma4",
        GEMMA4 | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "global_head_dim": 512},
        None,
    ),
    "mistral3": wrapped("mistral3", {"model_type": "mistral"}, _TOWER | {"head_dim": 8}),
    "llama4 with a tower": wrapped(
        "llama4",
        LLAMA4 | {"use_qk_norm": False},
        _TOWER | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "qwen3_5": wrapped("qwen3_5", DELTA, _QWEN_TOWER),
    "qwen3_5_moe": wrapped("qwen3_5_moe", DELTA | QWEN_EXPERTS, _QWEN_TOWER),
    "kimi_k25": wrapped("kimi_k25", LATENT | {"model_type": "kimi_k2"}),
}
# Any other must run natively: a family that is not registered would fall back, and pass.
ON_TRANSFORMERS = {"gpt2", "olmo2", "gpt_neox", "olmoe"}
_RECURRENT = {
    "mamba",
    "mamba2",
    "recurrent_gemma",
    "bamba",
    "qwen3_next",
    "granite4",
    "nemotron_h",
    "lfm2",
}
WITHOUT_STATE = [name for name in MODELS if name not in _RECURRENT]
NATIVE = [name for name, (family, _) in MODELS.items() if family not in ON_TRANSFORMERS]


def save_family(folder, name, **changes):
    family, config = (MODELS | VARIANTS)[name]
    return save_tiny_model(folder, family, tokenizer=False, **config | changes)
