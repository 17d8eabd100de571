"""Refusing, by name, what a checkpoint asks for and our forward pass does not do."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from transformers import CONFIG_MAPPING, PreTrainedConfig

from stepscope.errors import InputError
from stepscope.models.families import FAMILIES
from stepscope.models.layers.rope import QWEN_SECTIONS, ROTARY_TYPES
from stepscope.models.loading.hub import QUANTIZATION_FILES

# Configs carry all sorts of notes. A key that the family does not define matters if it names
# a part of the computation.
NAMES_ARCHITECTURE = re.compile(
    r"attn|attention|qkv|rope|rotary|alibi|window|softcap|norm|bias|scal(e|ing)|multiplier"
    r"|expert|moe|residual|quantiz|compression"
)
HARMLESS = re.compile(
    r"_.*|attn_implementation|use_flash_.*|output_attentions|.*dropout.*|rope_(theta|scaling)"
    r"|partial_rotary_factor|attention_bias"
)
# Keys that published checkpoints kept from their first code, and that restate what we do.
RESTATED = {
    "mamba": {"rms_norm", "fused_add_norm"},
    "mamba2": {"rms_norm", "fused_add_norm", "norm_before_gate", "time_step_scale"},
    "bamba": {"attn_rotary_emb"},
    "recurrent_gemma": {"embeddings_scale_by_sqrt_dim"},
    "qwen3_moe": {"num_experts", "num_local_experts", "max_window_layers", "use_qk_norm"},
}
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
PARTLY_ROTARY = ("bamba", "recurrent_gemma")
HEAD_SIZES = range(2, 257, 2)

Settings = Iterator[tuple[str, Any]]


def refuse(model: str, name: str, value: Any) -> NoReturn:
    raise InputError(
        f"{model} sets {name} to {str(value)[:80]}, which Stepscope does not implement. "
        "Use a checkpoint without it."
    )


def refuse_side_files(model: str, folder: Path) -> None:
    """Files beside the weights that change what they mean."""
    for name in (name for name in QUANTIZATION_FILES if (folder / name).exists()):
        raise InputError(f"{model} is quantised ({name}). Use its unquantised checkpoint.")
    for name in (name for name in ADAPTER_FILES if (folder / name).exists()):
        raise InputError(
            f"{model} holds a LoRA or other adapter ({name}), which Stepscope does not apply. "
            "Merge it with PEFT's merge_and_unload, and save the result in a new folder."
        )


def refuse_unloadable(model: str, stated: Mapping[str, Any]) -> None:
    """What rules out a model of any family. `stated` is the config.json as written."""
    family = str(stated.get("model_type"))
    if stated.get("auto_map") and (family in FAMILIES or family not in CONFIG_MAPPING):
        raise InputError(
            f"{model} needs code of its own (auto_map), and Stepscope runs no remote code. "
            "Use a checkpoint of a family that transformers has built in."
        )
    if family not in CONFIG_MAPPING:
        raise InputError(
            f"{model} has the model_type {family!r}, which this version of transformers does not "
            "know. Check config.json, or upgrade transformers."
        )
    for name in filter(stated.get, ("quantization_config", "quantization", "compression_config")):
        raise InputError(f"{model} is quantised ({name}). Use its unquantised checkpoint.")


def refuse_unsupported(model: str, stated: Mapping[str, Any], config: PreTrainedConfig) -> None:
    """For our own families. `config` is what transformers made of `stated`."""
    text = config.get_text_config()
    ending = "ForCausalLM" if text is config else "ForConditionalGeneration"
    if not all(name.endswith(ending) for name in config.architectures or ()):
        refuse(model, "architectures", config.architectures)
    stated_text = stated.get("text_config") or stated
    for name, value in (*_of_layers(stated_text, text), *_foreign(stated_text, text)):
        refuse(model, name, value)


def _of_layers(stated: Mapping[str, Any], config: PreTrainedConfig) -> Settings:
    if config.model_type == "recurrent_gemma":
        if config.hidden_activation != "gelu_pytorch_tanh":
            yield "hidden_activation", config.hidden_activation
    elif config.hidden_act not in ("silu", "swish"):
        yield "hidden_act", config.hidden_act
    for name in ("is_causal", "rms_norm", "embeddings_scale_by_sqrt_dim"):
        if stated.get(name) is False:
            yield name, False
    if hasattr(config, "rope_parameters"):
        yield from _of_attention(stated, config)


def _of_attention(stated: Mapping[str, Any], config: PreTrainedConfig) -> Settings:
    for kind in stated.get("layer_types") or ():
        if kind not in ("full_attention", "sliding_attention"):
            yield "layer_types", kind
    if config.num_attention_heads % config.num_key_value_heads:
        yield "num_key_value_heads", f"{config.num_key_value_heads}, no divisor of the heads"
    if (getattr(config, "head_dim", None) or 2) not in HEAD_SIZES:
        yield "head_dim", config.head_dim

    rotary = config.rope_parameters
    if rotary.get("rope_type") not in ROTARY_TYPES:
        yield "rope_type", rotary.get("rope_type")
    if rotary.get("partial_rotary_factor", 1) != 1 and config.model_type not in PARTLY_ROTARY:
        yield "partial_rotary_factor", rotary["partial_rotary_factor"]
    half_head = config.hidden_size // config.num_attention_heads // 2
    if config.model_type.startswith("qwen2_5_vl"):
        if sum(sections := rotary.get("mrope_section", QWEN_SECTIONS)) != half_head:
            yield "mrope_section", f"{sections}, not half a head in all"
    elif "mrope_section" in rotary:
        yield "mrope_section", rotary["mrope_section"]
    if (stated.get("attn_rotary_emb") or half_head) != half_head:
        yield "attn_rotary_emb", stated["attn_rotary_emb"]
    if "llama_4_scaling_beta" in rotary:
        yield "llama_4_scaling_beta", rotary["llama_4_scaling_beta"]


def _foreign(stated: Mapping[str, Any], config: PreTrainedConfig) -> Settings:
    defined = type(config)().to_dict().keys() | RESTATED.get(config.model_type, set())
    for name, value in stated.items():
        foreign = name not in defined and not HARMLESS.fullmatch(name)
        if value and foreign and NAMES_ARCHITECTURE.search(name):
            yield name, value
