"""LLaVA, LLaVA-NeXT and Qwen2.5-VL: a vision tower of transformers' before a model of ours."""

from dataclasses import replace

from stepscope.errors import InputError
from stepscope.models.architecture import ModelShape
from stepscope.models.families import llama
from stepscope.models.families.stated import Stated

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


def describe(config: Stated) -> ModelShape:
    text = config.section("text_config") or config
    family = "qwen2" if config.family == "qwen2_5_vl" else text.get("model_type", "llama")
    if family not in llama.TYPES:
        raise InputError(
            f"The language model in this {config.family} is a {family}, which takes no images "
            f"here. Use one built on {', '.join(llama.TYPES)}."
        )
    shape = llama.describe(Stated(_LLAMA_7B | text | {"model_type": family}))
    return replace(
        shape,
        family=config.family,
        tied_embeddings=shape.tied_embeddings or config.flag("tie_word_embeddings"),
        sees_images=True,
        borrowed_parameters=_tower_estimate(config.section("vision_config"), shape.hidden_size),
    )


def _tower_estimate(tower: Stated, outputs: int) -> int:
    width = tower.size("hidden_size", 1024)
    layers = tower.size("num_hidden_layers", tower.get("depth", 24))
    return 12 * layers * width**2 + outputs * (width + outputs)
