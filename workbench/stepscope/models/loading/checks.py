"""Refusing, by name, the settings and tensors of a checkpoint that would otherwise be ignored.

These checks hold for every family. A family's own checks and exceptions are in its `Family`.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from transformers import CONFIG_MAPPING, PreTrainedConfig

from stepscope.errors import InputError
from stepscope.models.families import FAMILIES
from stepscope.models.families.base import Family, HfConfig, Unsupported
from stepscope.models.layers.rope import ROPE_TYPES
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
# No native family can have these turned off.
ALWAYS_ON = ("is_causal", "rms_norm", "embeddings_scale_by_sqrt_dim")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
HEAD_SIZES = range(2, 257, 2)

# Older checkpoints store these, which follow from the config, and some not as floats.
BUFFERS = re.compile(
    r".*\.(inv_freq|(cos|sin)_cached|position_ids|(attn|attention)\.(masked_)?bias)"
)
# Heads for speculation: Medusa-2's, which the drafter reads, and multi-token prediction (MTP).
DRAFT_HEADS = re.compile(r"medusa_head\..*|(model\.)?mtp[._].*")
TOWERS = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|model)|vqmodel|multi_modal_projector|image_newline)"
    r"\b.*"
)


def refuse(model: str, name: str, value: Any) -> NoReturn:
    raise InputError(
        f"{model} sets {name} to {str(value)[:80]}, which Stepscope does not implement. "
        "Use a checkpoint without it."
    )


def refuse_side_files(model: str, folder: Path) -> None:
    """Refuse files beside the weights that change what the weights mean."""
    for name in (name for name in QUANTIZATION_FILES if (folder / name).exists()):
        raise InputError(f"{model} is quantized ({name}). Use its unquantized checkpoint.")
    for name in (name for name in ADAPTER_FILES if (folder / name).exists()):
        raise InputError(
            f"{model} holds a LoRA or other adapter ({name}), which Stepscope does not apply. "
            "Merge it with PEFT's merge_and_unload, and save the result in a new folder."
        )


def refuse_unloadable(model: str, raw: Mapping[str, Any]) -> None:
    """Refuse what neither backend can load. `raw` is the config.json as written."""
    family = str(raw.get("model_type"))
    if raw.get("auto_map") and (family in FAMILIES or family not in CONFIG_MAPPING):
        raise InputError(
            f"{model} needs code of its own (auto_map), and Stepscope runs no remote code. "
            "Use a checkpoint of a family that transformers has built in."
        )
    if family not in CONFIG_MAPPING:
        raise InputError(
            f"{model} has the model_type {family!r}, which this version of transformers does not "
            "know. Check config.json, or upgrade transformers."
        )
    for name in filter(raw.get, ("quantization_config", "quantization", "compression_config")):
        raise InputError(f"{model} is quantized ({name}). Use its unquantized checkpoint.")


def refuse_unsupported(model: str, raw: Mapping[str, Any], config: PreTrainedConfig) -> None:
    """Check a native family's config. `config` is what transformers made of `raw`."""
    family, text = FAMILIES[raw["model_type"]], config.get_text_config()
    ending = "ForCausalLM" if text is config else "ForConditionalGeneration"
    if not all(name.endswith(ending) for name in config.architectures or ()):
        refuse(model, "architectures", config.architectures)
    for name, value in _unsupported(family, raw.get("text_config") or raw, text):
        refuse(model, name, value)


def _unsupported(family: Family, raw: Mapping[str, Any], config: PreTrainedConfig) -> Unsupported:
    if (activation := getattr(config, family.activation_key)) not in family.activations:
        yield family.activation_key, activation
    yield from ((name, False) for name in ALWAYS_ON if raw.get(name) is False)
    if hasattr(config, "rope_parameters"):
        yield from _unsupported_attention(family, raw, config)
    yield from family.check(HfConfig(config.to_dict(), model_type=config.model_type))
    known = {*type(config)().to_dict(), *family.extra_keys}
    for name, value in raw.items():
        unknown = name not in known and not HARMLESS.fullmatch(name)
        if value and unknown and NAMES_ARCHITECTURE.search(name):
            yield name, value


def _unsupported_attention(
    family: Family, raw: Mapping[str, Any], config: PreTrainedConfig
) -> Unsupported:
    for kind in raw.get("layer_types") or ():
        if kind not in ("full_attention", "sliding_attention"):
            yield "layer_types", kind
    if config.num_attention_heads % config.num_key_value_heads:
        yield "num_key_value_heads", f"{config.num_key_value_heads}, no divisor of the heads"
    if (getattr(config, "head_dim", None) or 2) not in HEAD_SIZES:
        yield "head_dim", config.head_dim
    rope = config.rope_parameters
    if rope.get("rope_type") not in ROPE_TYPES:
        yield "rope_type", rope.get("rope_type")
    for name in ("partial_rotary_factor", "mrope_section", "llama_4_scaling_beta"):
        is_set = rope.get(name, 1) != 1 if name == "partial_rotary_factor" else name in rope
        if is_set and name not in family.rope_options:
            yield name, rope[name]


def refuse_leftovers(model: str, config: PreTrainedConfig, names: Iterable[str]) -> None:
    """Refuse unread tensors, except those known not to change the output."""
    for name in sorted(names):
        if BUFFERS.fullmatch(name) or DRAFT_HEADS.fullmatch(name) or _in_mtp_layer(name, config):
            continue
        if hasattr(config, "auto_map"):
            raise InputError(
                f"{model} has the tensor {name}, which only its own code knows how to use. "
                "Stepscope runs no code from a checkpoint: choose another model."
            )
        raise InputError(
            f"{model} has a tensor {name}, which Stepscope does not implement. "
            "Use a checkpoint without it."
        )


def outside_towers(names: Iterable[str]) -> set[str]:
    return {name for name in names if not TOWERS.fullmatch(name)}


def _in_mtp_layer(name: str, config: PreTrainedConfig) -> bool:
    """GLM and DeepSeek number their MTP layers on from the last ordinary one."""
    text = config.get_text_config()
    count = getattr(text, "num_nextn_predict_layers", None) or 0
    layer = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", name)
    return layer is not None and 0 <= int(layer[1]) - text.num_hidden_layers < count
