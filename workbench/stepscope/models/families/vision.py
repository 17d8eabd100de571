"""LLaVA, LLaVA-NeXT and Qwen2.5-VL: a vision tower of transformers' before a model of ours."""

from dataclasses import replace

from stepscope.errors import InputError
from stepscope.models.families import llama
from stepscope.models.families.hf_config import HfConfig
from stepscope.models.model_config import ModelConfig

TYPES = ("llava", "llava_next", "qwen2_5_vl")
# A nested config leaves out what equals transformers' defaults, which are these.
_LLAMA_7B = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def describe(config: HfConfig) -> ModelConfig:
    text, is_qwen = config.section("text_config") or config, config.family == "qwen2_5_vl"
    family = "qwen2" if is_qwen else text.get("model_type", "llama")
    if family not in llama.TYPES:
        raise InputError(
            f"The language model in this {config.family} is a {family}, which takes no images "
            f"here. Use one built on {', '.join(llama.TYPES)}."
        )
    model_config = llama.describe(HfConfig(_LLAMA_7B | text | {"model_type": family}))
    tower = config.section("vision_config")
    width = tower.size("hidden_size", 1024)
    layers = tower.size("num_hidden_layers", tower.get("depth", 24))
    # Qwen's tower merges several patches into a token; LLaVA's keeps every layer's output.
    rows_held = 12 * tower.size("spatial_merge_size", 2) ** 2 if is_qwen else 12 + layers
    return replace(
        model_config,
        family=config.family,
        tied_embeddings=model_config.tied_embeddings or config.flag("tie_word_embeddings"),
        takes_images=True,
        tower_activations=rows_held * width,
    )
