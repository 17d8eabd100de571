"""The configs that Stepscope knows without a download."""

from typing import Any

_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
}
_LLAMA_3_ROTARY = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_MAMBA_2 = {
    "model_type": "mamba2",
    "vocab_size": 50288,
    "head_dim": 64,
    "state_size": 128,
    "n_groups": 1,
    "tie_word_embeddings": True,
}
_BAMBA = {"model_type": "bamba", "max_position_embeddings": 262144, "mamba_d_state": 128}
_MINI = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "num_hidden_layers": 6,
    "tie_word_embeddings": True,
}
_MINI_ATTENTION = {
    "max_position_embeddings": 262144,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}

SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
    "llama-3.2-1b": {
        **_LLAMA_3,
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "tie_word_embeddings": True,
        "rope_parameters": {**_LLAMA_3_ROTARY, "factor": 32.0},
    },
    "llama-3.1-8b": {
        **_LLAMA_3,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "rope_parameters": {**_LLAMA_3_ROTARY, "factor": 8.0},
    },
    "llama-3.1-70b": {
        **_LLAMA_3,
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "rope_parameters": {**_LLAMA_3_ROTARY, "factor": 8.0},
    },
    "llama-3.1-405b": {
        **_LLAMA_3,
        "num_hidden_layers": 126,
        "hidden_size": 16384,
        "intermediate_size": 53248,
        "num_attention_heads": 128,
        "rope_parameters": {**_LLAMA_3_ROTARY, "factor": 8.0},
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
    "mamba2-2.7b": {**_MAMBA_2, "num_hidden_layers": 64, "hidden_size": 2560, "num_heads": 80},
    "bamba-9b": {
        **_BAMBA,
        "vocab_size": 128256,
        "num_hidden_layers": 32,
        "attn_layer_indices": [9, 18, 27],
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "mamba_n_heads": 128,
    },
    # Three of our own that differ only in how they mix tokens, and are small enough for a CPU.
    "attention-mini": {**_MINI, **_MINI_ATTENTION, "model_type": "llama"},
    "recurrent-mini": {**_MAMBA_2, **_MINI, "num_hidden_layers": 12, "num_heads": 8},
    "hybrid-mini": {
        **_BAMBA,
        **_MINI,
        **_MINI_ATTENTION,
        "attn_layer_indices": [3],
        "mamba_n_heads": 8,
    },
}

# Lets the first screen predict memory before anything has been downloaded.
FIRST_RUN_CONFIG: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
