"""Deriving a ModelConfig, or a refusal, from a forward pass of transformers' class on `meta`."""

import copy
import inspect
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from stepscope.errors import InputError
from stepscope.formatting import one_line
from stepscope.models.families import vision
from stepscope.models.families.base import HfConfig
from stepscope.models.layers.rope import SCALED_ROPE_TYPES
from stepscope.models.layers.specs.attention import AttentionSpec, Window
from stepscope.models.loading.checks import HEAD_SIZES, refuse
from stepscope.models.loading.pretrained import quiet
from stepscope.models.model_config import ModelConfig
from stepscope.models.transformers_backend.capture import is_capturable
from stepscope.models.transformers_backend.hooks import ATTENTION, SplitModel, custom_attention

PROBE_ATTENTION = "stepscope_probe"
TOKENS = 3
# The arguments of a layer's attention that we honour, or that change no result.
SUPPORTED_OPTIONS = {
    *("scaling", "sliding_window", "dropout", "is_causal", "deterministic", "use_cache"),
    *("position_ids", "cache_position", "position_embeddings", "layer_type", "return_dict"),
    *("softcap", "s_aux"),
}
UNSUPPORTED_KEYS = ("num_kv_shared_layers", "attention_chunk_size")


def _tagged_mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Tensor:
    """Return a dummy mask tagged with its window. A model that alters the mask loses the tag."""
    mask = torch.empty(1, 1, TOKENS, TOKENS)
    if not use_vmap:  # which transformers needs for a mask of the model's own making
        vars(mask)["window"] = local_size
    return mask


AttentionInterface.register(PROBE_ATTENTION, custom_attention)
AttentionMaskInterface.register(PROBE_ATTENTION, _tagged_mask)


def probe_model_config(model: str, config: PreTrainedConfig) -> ModelConfig:
    text = config.get_text_config()
    hf_config = HfConfig(text.to_dict())
    hf_config |= {
        new: hf_config.get(old) for new, old in text.attribute_map.items() if old in hf_config
    }
    probe = _Probe(model, config.model_type, hf_config)
    probe.check_config(config)
    try:
        with quiet(), torch.device("meta"), torch.no_grad():
            modules = probe.run(config)
    except InputError:
        raise
    except Exception as error:  # any family's code may stumble, in any way
        probe.reject(f"it does not run on another attention ({one_line(error)})")
    scaling = hf_config.rope_scaling  # transformers would scale a step by its longest request
    with quiet(), torch.no_grad():
        capturable = not scaling and is_capturable(modules)  # it reads that length back
    return ModelConfig(
        family=config.model_type,
        vocab_size=len(modules.head.weight),
        max_positions=scaling.original if scaling else hf_config.max_positions,
        hidden_size=probe.hidden_size,
        layers=tuple((spec,) for spec in probe.specs),
        tied_embeddings=modules.is_tied,
        embedding=probe.names[modules.body.get_input_embeddings()],
        transformers_backend=True,
        capturable=capturable,
        transformers_parameters=sum(weight.numel() for weight in modules.parameters()),
        inactive_parameters=probe.inactive_parameters,
    )


class _Probe:
    def __init__(self, model: str, family: str, hf_config: HfConfig) -> None:
        self._model, self._family, self._hf_config = model, family, hf_config
        self.specs: list[AttentionSpec] = []
        self.inactive_parameters = 0

    def reject(self, reason: str) -> NoReturn:
        raise InputError(
            f"{self._model} ({self._family}) cannot be served: {reason}. "
            "Choose a model of another family, such as Llama, Qwen, Gemma, Mistral or OLMo."
        ) from None

    def check_config(self, config: PreTrainedConfig) -> None:
        hf_config = self._hf_config
        if config.is_encoder_decoder or hf_config.get("add_cross_attention"):
            self.reject("it is an encoder with a decoder")
        if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not hf_config.get(
            "is_decoder"
        ):
            self.reject("it is an encoder")
        if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and "vision_config" in config:
            self.reject(f"of the models that take images, only {', '.join(vision.FAMILIES)} can")
        if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            self.reject("it is an encoder, or some other model that predicts no next token")
        generating = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]
        for name in config.architectures or ():
            if name != generating and not name.endswith("ForConditionalGeneration"):
                self.reject(f"its architectures name {name}, and only {generating} generates")
        for kind in hf_config.items_of("layer_types"):
            if kind not in ("full_attention", "sliding_attention"):
                self.reject(f"it has {kind} layers")
        for kind, rope in hf_config.rope.items():
            if isinstance(rope, dict) and rope.get("rope_type") in SCALED_ROPE_TYPES:
                self.reject(f"its {kind} layers have {rope['rope_type']} RoPE of their own")
        if hf_config.get("use_bidirectional_attention") not in (None, False, "vision"):
            self.reject("its tokens attend to later ones (use_bidirectional_attention)")
        for name in filter(hf_config.get, UNSUPPORTED_KEYS):
            refuse(self._model, name, hf_config[name])

    def run(self, config: PreTrainedConfig) -> SplitModel:
        layers = self._hf_config.layers  # refuses a count that would take hours to build
        whole = AutoModelForCausalLM.from_config(
            _without_data_dependence(config), attn_implementation="eager"
        ).eval()
        if not whole._supports_attention_backend:
            self.reject("its class does not take another attention")
        whole.set_attn_implementation(PROBE_ATTENTION)
        whole.set_experts_implementation("batched_mm")
        self.names = {module: name for name, module in whole.named_modules()}
        for module, name in self.names.items():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(self._count_idle_experts)
        modules = SplitModel(whole)
        if any(isinstance(module, nn.Conv1d) for module in modules.body.modules()):
            self.reject("it keeps a state beside its attention")
        if "position_ids" not in inspect.signature(modules.body.forward).parameters:
            self.reject("it cannot be told its tokens' positions")
        ids = torch.zeros(1, TOKENS, dtype=torch.int64)
        inputs = dict.fromkeys(("input_ids", "position_ids", "attention_mask"), ids)
        hidden = modules.body(**inputs, use_cache=False, attend=self._attend).last_hidden_state[0]
        self.hidden_size = hidden.shape[1]
        modules.logits(hidden)
        if len(self.specs) != len(layers):
            self.reject("it does not attend once in each layer")
        modules.body.set_attn_implementation(ATTENTION)
        return modules

    def _count_idle_experts(self, experts: nn.Module, inputs: tuple[Any, ...]) -> None:
        """Count idle parameters. transformers stacks its experts, and passes them top-k ids."""
        if len(inputs) > 1 and getattr(inputs[1], "dtype", None) == torch.int64:
            stacks, top_k = experts.parameters(recurse=False), inputs[1].shape[-1]
            self.inactive_parameters += sum(stack[top_k:].numel() for stack in stacks)

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        (_, heads, _, head_size), kv_heads = query.shape, key.shape[1]
        if not options.get("is_causal", getattr(module, "is_causal", True)):
            self.reject("it is an encoder, whose tokens attend to later ones")
        if not hasattr(mask := options.pop("attention_mask"), "window"):
            self.reject("its attention needs a mask or bias of its own")
        for name, given in options.items():
            if given is not None and given is not False and name not in SUPPORTED_OPTIONS:
                self.reject(f"its attention needs {name}")
        if value.shape != key.shape or key.shape[2] != TOKENS:
            self.reject("its values and keys differ in shape, as in latent attention")
        sinks = options.get("s_aux")
        if sinks is not None and not (isinstance(sinks, nn.Parameter) and sinks.shape == (heads,)):
            self.reject("its attention sinks are not one weight for each head")
        if head_size not in HEAD_SIZES or heads % kv_heads:
            self.reject(f"it has {heads} heads of {head_size} over {kv_heads} for keys")
        window = mask.window and Window(mask.window)
        spec = AttentionSpec("", "", heads, kv_heads, head_size, window, sinks=sinks is not None)
        self.specs.append(
            replace(spec, scale=options.get("scaling"), softcap=options.get("softcap"))
        )
        return query.transpose(1, 2)


def _without_data_dependence(config: PreTrainedConfig) -> PreTrainedConfig:
    """These RoPE types read the positions' values, which meta tensors do not have."""
    config = copy.deepcopy(config)
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") in SCALED_ROPE_TYPES:
        rope["rope_type"] = "default"
    return config
