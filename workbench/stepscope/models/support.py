"""Refusing, by name, what a checkpoint asks for and our forward pass does not do."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedConfig

from stepscope.errors import InputError
from stepscope.models.rotary import ROTARY_TYPES

# Configs carry all sorts of notes. A key that the family does not define matters if it names
# a part of the computation.
NAMES_ARCHITECTURE = re.compile(
    r"attn|attention|qkv|rope|rotary|alibi|window|softcap|norm|bias|scal(e|ing)|multiplier"
    r"|expert|moe|residual|quantiz|compression"
)
HARMLESS = re.compile(
    r"_.*|attn_implementation|use_flash_.*|output_attentions|.*dropout.*|rope_(theta|scaling)"
)
HEAD_SIZES = range(2, 257, 2)


def refuse_unsupported(model: str, stated: Mapping[str, Any], config: PreTrainedConfig) -> None:
    """`stated` is the config.json as written, and `config` what transformers made of it."""
    for name, value in _unsupported(stated, config):
        raise InputError(
            f"{model} sets {name} to {str(value)[:80]}, which Stepscope does not implement. "
            "Use a checkpoint without it."
        )


def _unsupported(stated: Mapping[str, Any], config: PreTrainedConfig) -> Iterator[tuple[str, Any]]:
    if stated.get("auto_map"):
        yield "auto_map (code of its own)", stated["auto_map"]
    if not all(name.endswith("ForCausalLM") for name in config.architectures or ()):
        yield "architectures", config.architectures
    if config.hidden_act not in ("silu", "swish"):
        yield "hidden_act", config.hidden_act
    if stated.get("is_causal") is False:
        yield "is_causal", False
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
    if rotary.get("partial_rotary_factor", 1) != 1:
        yield "partial_rotary_factor", rotary["partial_rotary_factor"]
    for name in rotary.keys() & {"mrope_section", "llama_4_scaling_beta"}:
        yield name, rotary[name]

    defined = type(config)().to_dict().keys() | {"partial_rotary_factor", "attention_bias"}
    for name, value in stated.items():
        foreign = name not in defined and not HARMLESS.fullmatch(name)
        if value and foreign and NAMES_ARCHITECTURE.search(name):
            yield name, value
