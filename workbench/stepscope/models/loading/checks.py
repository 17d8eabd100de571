"""Refusing, by name, the settings and tensors of a checkpoint that would otherwise be ignored.

These checks hold for every family. A family's own checks and exceptions are in its `Family`.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

from transformers import CONFIG_MAPPING, PreTrainedConfig

from stepscope.errors import InputError
from stepscope.models.families import FAMILIES
from stepscope.models.families.base import Family, HfConfig, Unsupported
from stepscope.models.layers.rope import FIXED_ROPE_TYPES, SCALED_ROPE_TYPES, rope_settings
from stepscope.models.model_config import ModelConfig

# Configs carry all sorts of notes. A key that the family does not define matters if it names
# a part of the computation.
NAMES_ARCHITECTURE = re.compile(
    r"attn|attention|qkv|rope|rotary|alibi|window|softcap|norm|bias|scal(e|ing)|multiplier"
    r"|expert|moe|residual|quantiz|compression"
)
HARMLESS = re.compile(
    r"_.*|attn_implementation|use_flash_.*|output_attentions|.*dropout.*|rope_(theta|scaling)"
    r"|partial_rotary_factor|attention_bias|router_aux_loss_coef"
    r"|(quantization|compression)_config"
)
# No native family can have these turned off.
ALWAYS_ON = ("is_causal", "rms_norm", "embeddings_scale_by_sqrt_dim")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
HEAD_SIZES = range(2, 513, 2)

# Older checkpoints store these, which follow from the config, and some not as floats.
BUFFERS = re.compile(
    r".*\.(inv_freq|(cos|sin)_cached|position_ids|(attn|attention)\.(masked_)?bias)"
)
# Calibrated for an FP8 cache or FP8 attention with one scale a layer.
ATTENTION_SCALES = re.compile(r".*\.(k|v|kv|q|prob)_(scale|zero_point)")
# Heads for speculation: Medusa-2's, which the drafter reads, and multi-token prediction (MTP).
DRAFT_HEADS = re.compile(r"medusa_head\..*|(model\.)?mtp[._].*")
TOWERS = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|model)|embed_(vision|audio)|vqmodel|image_newline"
    r"|(multi_modal|mm)_projector|connector)\b.*"
)


def refuse(model: str, name: str, value: Any) -> NoReturn:
    raise InputError(
        f"{model} sets {name} to {str(value)[:80]}, which Stepscope does not implement. "
        "Use a checkpoint without it."
    )


def refuse_adapters(model: str, folder: Path) -> None:
    for name in (name for name in ADAPTER_FILES if (folder / name).exists()):
        raise InputError(
            f"{model} holds a LoRA or other adapter ({name}), which Stepscope does not apply. "
            "Merge it with PEFT's merge_and_unload, and save the result in a new folder."
        )


def refuse_unloadable(model: str, raw: Mapping[str, Any]) -> None:
    """Refuse what neither backend can load. `raw` is the config.json as written."""
    family, text = str(raw.get("model_type")), HfConfig(raw).section("text_config") or raw
    if text.get("index_topk"):
        raise InputError(
            f"{model} uses sparse attention, in which an indexer picks the tokens to attend to "
            "(index_topk), and Stepscope does not implement that. Use GLM-4.7-Flash or "
            "DeepSeek-V2-Lite, which have the same latent cache with dense attention."
        )
    if text.get("dual_chunk_attention_config"):
        raise InputError(
            f"{model} uses dual chunk attention, which Stepscope does not implement. Within its "
            "original_max_position_embeddings the model needs none: in a copy of its folder, set "
            "max_position_embeddings to that, and delete dual_chunk_attention_config."
        )
    if family not in FAMILIES and family not in CONFIG_MAPPING:
        if raw.get("auto_map"):
            raise InputError(
                f"{model} needs code of its own (auto_map), and Stepscope runs no remote code. "
                "Use a checkpoint of a family that transformers has built in."
            )
        raise InputError(
            f"{model} has the model_type {family!r}, which this version of transformers does not "
            "know. Check config.json, or upgrade transformers."
        )


def refuse_unsupported(
    model: str, raw: Mapping[str, Any], config: PreTrainedConfig, model_config: ModelConfig
) -> None:
    """Check a native family's config. `config` is what transformers made of `raw`."""
    family, text = FAMILIES[raw["model_type"]], config.get_text_config()
    ending = "ForCausalLM" if text is config else "ForConditionalGeneration"
    if not all(name.endswith(ending) for name in config.architectures or ()):
        refuse(model, "architectures", config.architectures)
    for name, value in chain(
        _unsupported_attention(family, text, model_config),
        _unsupported(family, raw.get("text_config") or raw, text),
    ):
        refuse(model, name, value)


def _unsupported(family: Family, raw: Mapping[str, Any], config: PreTrainedConfig) -> Unsupported:
    completed = HfConfig(config.to_dict(), model_type=config.model_type)
    for name, allowed in family.supported.items():
        if completed.get(name, allowed[0]) not in allowed:
            yield name, completed[name]
    yield from ((name, False) for name in ALWAYS_ON if raw.get(name) is False)
    for kind in completed.items_of("layer_types"):
        if kind not in family.layer_types:
            yield "layer_types", kind
    yield from family.check(completed)
    known = {
        *type(config)().to_dict(),
        *config.attribute_map,
        *family.extra_keys,
        *family.supported,
    }
    for name, value in raw.items():
        unknown = name not in known and not HARMLESS.fullmatch(name)
        if value and unknown and NAMES_ARCHITECTURE.search(name):
            yield name, value


def _unsupported_attention(
    family: Family, config: PreTrainedConfig, model_config: ModelConfig
) -> Unsupported:
    for spec in model_config.attention():
        if spec.heads % spec.kv_heads:
            yield "num_key_value_heads", f"{spec.kv_heads}, no divisor of the heads"
        if spec.rope_size not in HEAD_SIZES:
            yield "head_dim", spec.rope_size
        if spec.rope is None:
            continue
        rope = rope_settings(config, spec.rope)
        scaled = SCALED_ROPE_TYPES if model_config.rope_scaling else ()
        if rope.get("rope_type") not in (*FIXED_ROPE_TYPES, *scaled):
            yield "rope_type", rope.get("rope_type")
        if rope.get("partial_rotary_factor") == 1 or rope.get("rope_type") == "proportional":
            rope.pop("partial_rotary_factor", None)
        for name in ("partial_rotary_factor", "mrope_section", "llama_4_scaling_beta"):
            if name in rope and name not in family.rope_options:
                yield name, rope[name]


def refuse_leftovers(model: str, config: PreTrainedConfig, names: Iterable[str]) -> None:
    """Refuse unread tensors, except those known not to change the output."""
    for name in sorted(names):
        is_known = any(kind.fullmatch(name) for kind in (BUFFERS, ATTENTION_SCALES, DRAFT_HEADS))
        if is_known or _in_mtp_layer(name, config):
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
    count = getattr(text, "num_nextn_predict_layers", None) or getattr(text, "num_mtp_layers", 0)
    layer = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", name)
    return layer is not None and 0 <= int(layer[1]) - text.num_hidden_layers < count
