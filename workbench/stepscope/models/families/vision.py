"""LLaVA, LLaVA-NeXT and Qwen2.5-VL: transformers' vision tower before a native decoder."""

from dataclasses import replace

from stepscope.errors import InputError
from stepscope.models.families.base import Family, HfConfig, Unsupported
from stepscope.models.families.dense import llama, qwen
from stepscope.models.model_config import ModelConfig

# How many of Qwen2.5-VL's M-RoPE frequencies follow time, height and width, by default.
MROPE_SECTIONS = [16, 24, 24]
_DECODERS = {"llama": llama.LLAMA, "mistral": llama.LLAMA, "qwen2": qwen.QWEN2, "qwen3": qwen.QWEN3}
# A nested config leaves out what equals transformers' defaults, which are these.
_LLAMA_7B = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def _describe(config: HfConfig) -> ModelConfig:
    text, is_qwen = config.section("text_config") or config, config.family == "qwen2_5_vl"
    family = "qwen2" if is_qwen else text.get("model_type", "llama")
    if str(family) not in _DECODERS:
        raise InputError(
            f"The language model in this {config.family} is a {family}, which takes no images "
            f"here. Use one built on {', '.join(_DECODERS)}."
        )
    decoder = _DECODERS[family]
    model_config = decoder.describe(
        HfConfig({**_LLAMA_7B, **decoder.defaults, **text, "model_type": family})
    )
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


def _check_mrope(config: HfConfig) -> Unsupported:
    rope = config["rope_parameters"]
    sections = rope.get("mrope_section", MROPE_SECTIONS)
    if not config.family.startswith("qwen2_5_vl"):  # text_config names a family without M-RoPE
        if "mrope_section" in rope:
            yield "mrope_section", sections
    elif sum(sections) != config["hidden_size"] // config["num_attention_heads"] // 2:
        yield "mrope_section", f"{sections}, not half a head in all"


FAMILIES = {
    "llava": Family(_describe),
    "llava_next": Family(_describe),
    "qwen2_5_vl": Family(_describe, _check_mrope, rope_options=("mrope_section",)),
}
