"""The families that take images: transformers' vision tower before a native decoder."""

from dataclasses import replace

from stepscope.errors import InputError
from stepscope.models.families.base import MAX_LAYERS, Family, HfConfig, Unsupported
from stepscope.models.families.dense import llama, qwen
from stepscope.models.families.moe import qwen_moe
from stepscope.models.families.recurrent import qwen_next
from stepscope.models.families.wrappers import around
from stepscope.models.model_config import ModelConfig

# How many M-RoPE frequencies follow time, height and width, by default.
MROPE_SECTIONS = {
    "qwen2_5_vl": [16, 24, 24],
    "qwen3_vl": [24, 20, 20],
    "qwen3_vl_moe": [24, 20, 20],
    "qwen3_5": [11, 11, 10],
    "qwen3_5_moe": [11, 11, 10],
}
# Roughly what a tower's layer holds at its peak for each patch, in multiples of its width.
_PATCH_ACTIVATIONS = 12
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


def _language_model(config: HfConfig, family: str | None = None) -> ModelConfig:
    text = config.section("text_config") or config
    family = family or str(text.get("model_type", "llama"))
    if family not in _DECODERS:
        raise InputError(
            f"The language model in this {config.family} is a {family}, which takes no images "
            f"here. Use one built on {', '.join(_DECODERS)}."
        )
    decoder = _DECODERS[family]
    model_config = decoder.describe(
        HfConfig({**_LLAMA_7B, **decoder.defaults, **text, "model_type": family})
    )
    is_tied = model_config.tied_embeddings or config.flag("tie_word_embeddings")
    return replace(model_config, family=config.family, tied_embeddings=is_tied)


def _llava(config: HfConfig) -> ModelConfig:
    tower = config.section("vision_config")
    held = _PATCH_ACTIVATIONS + tower.size("num_hidden_layers", 24)  # it keeps each layer's output
    activations = held * tower.size("hidden_size", 1024)
    return replace(_language_model(config), tower_activations=activations)


def _smolvlm(config: HfConfig) -> ModelConfig:
    patches = config.size("scale_factor", 2) ** 2  # to a token
    width = config.section("vision_config").size("hidden_size", 1152)
    return replace(_language_model(config), tower_activations=_PATCH_ACTIVATIONS * patches * width)


def _with_qwen_tower(model_config: ModelConfig, tower: HfConfig) -> ModelConfig:
    patches = tower.size("spatial_merge_size", 2) ** 2  # to a token
    return replace(
        model_config,
        tower_activations=_PATCH_ACTIVATIONS * patches * tower.size("hidden_size", 1152),
        rope_scaling=None,  # M-RoPE reads a fixed table, so the checks refuse the other kinds
    )


def _qwen2_5(config: HfConfig) -> ModelConfig:
    return _with_qwen_tower(_language_model(config, "qwen2"), config.section("vision_config"))


def _check_qwen2_5_mrope(config: HfConfig) -> Unsupported:
    rope = config["rope_parameters"]
    sections = rope.get("mrope_section", MROPE_SECTIONS["qwen2_5_vl"])
    if not config.family.startswith("qwen2_5_vl"):  # text_config names a family without M-RoPE
        if "mrope_section" in rope:
            yield "mrope_section", sections
    elif sum(sections) != config["hidden_size"] // config["num_attention_heads"] // 2:
        yield "mrope_section", f"{sections}, not half a head in all"


def _qwen3(wrapper: Family, deepstack: bool) -> Family:
    """Without a `vision_config`, it is the wrapper's language model alone."""

    def describe(config: HfConfig) -> ModelConfig:
        if not (tower := config.section("vision_config")):
            return wrapper.describe(config)
        model_config = _with_qwen_tower(wrapper.describe(config), tower)
        return replace(model_config, deepstack_layers=_tapped_layers(tower) if deepstack else 0)

    def check(config: HfConfig) -> Unsupported:
        yield from wrapper.check(config)
        sections = config.rope.items_of("mrope_section")
        if sections and list(map(type, sections)) != [int] * 3:
            yield "mrope_section", f"{sections}, not three counts"

    rope_options = (*wrapper.rope_options, "mrope_section")
    return wrapper._replace(describe=describe, check=check, rope_options=rope_options)


def _tapped_layers(tower: HfConfig) -> int:
    name = "deepstack_visual_indexes"
    tapped = tower.items_of(name) if name in tower else [8, 16, 24]
    return sum(layer in tapped for layer in range(tower.size("depth", 27, maximum=MAX_LAYERS)))


_SMOLVLM = Family(_smolvlm, tensor_aliases={r"^model\.text_model\.": "model."})

FAMILIES = {
    "llava": Family(_llava),
    "llava_next": Family(_llava),
    "qwen2_5_vl": Family(_qwen2_5, _check_qwen2_5_mrope, rope_options=("mrope_section",)),
    "qwen3_vl": _qwen3(around(qwen.QWEN3, "qwen3_vl_text"), deepstack=True),
    "qwen3_vl_moe": _qwen3(
        around(qwen_moe.QWEN3_MOE, "qwen3_vl_moe_text", norm_topk_prob=True), deepstack=True
    ),
    "qwen3_5": _qwen3(around(qwen_next.QWEN3_5, "qwen3_5_text"), deepstack=False),
    "qwen3_5_moe": _qwen3(around(qwen_next.QWEN3_5_MOE, "qwen3_5_moe_text"), deepstack=False),
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
}
