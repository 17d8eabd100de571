"""The settings that a model or a machine rules out, refused before anything is downloaded.

`RunConfig` itself refuses the settings that rule out each other.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

from stepscope.config.groups import ENGINE_SETTINGS, MAX_RANKS
from stepscope.config.run import RunConfig
from stepscope.errors import InputError

IMAGE_MODELS = "SmolVLM, Idefics3, Qwen3-VL, Qwen3.5, Qwen2.5-VL or LLaVA"
PARALLEL_SIZES = ("tp", "pp", "ep")
PREFIX_SETTINGS = ("prefix_cache", "warm_prefix")
_PAGED_SETTINGS = ("block_size", *PREFIX_SETTINGS, "pressure", "reserve_fraction")


class Divisible(NamedTuple):
    """What one of tp, pp and ep must divide."""

    description: str
    number: int

    @property
    def sizes(self) -> list[int]:
        candidates = range(1, min(self.number, MAX_RANKS) + 1)
        return [size for size in candidates if self.number % size == 0]


class ModelTraits(Protocol):
    """What the rules need to know of a model. `ModelConfig` provides it."""

    @property
    def family(self) -> str: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def takes_images(self) -> bool: ...
    @property
    def has_unused_tower(self) -> bool: ...
    @property
    def is_recurrent(self) -> bool: ...
    @property
    def has_kv_cache(self) -> bool: ...
    @property
    def why_unshardable(self) -> str | None: ...
    @property
    def divisible(self) -> dict[str, Divisible]: ...


def refuse_combinations(config: RunConfig, traits: ModelTraits) -> None:
    model = f"{config.model} ({traits.family})"
    if config.image and not traits.takes_images:
        cause = f"{model} takes no images"
        if traits.has_unused_tower:
            cause = f"Stepscope runs {model} on text only, without its vision tower"
        raise InputError(f"{cause}. Drop image, or use {IMAGE_MODELS}.")
    if config.image and config.ranks > 1:
        raise InputError("A run with images cannot be sharded. Drop image, or tp, pp and ep.")
    for name in ("speculate", "prefix_cache") if traits.is_recurrent else ():
        if getattr(config, name):
            raise InputError(
                f"{name} needs a cache that can be cut back to an earlier token, and {model} "
                f"keeps a recurrent state, which cannot. Drop {name}."
            )
    if config.kv_memory and not traits.has_kv_cache:
        raise InputError(f"{model} has no KV cache for kv_memory to size. Use max_batch.")
    if config.kv_dtype and not traits.has_kv_cache:
        raise InputError(f"{model} has no KV cache for kv_dtype to quantize. Drop kv_dtype.")
    if config.ranks > 1 and (obstacle := traits.why_unshardable):
        raise InputError(f"tp, pp and ep cannot split {model}: {obstacle}. Leave them at 1.")
    for name, divisible in traits.divisible.items():
        if divisible.number % (size := getattr(config, name)):
            sizes = ", ".join(map(str, divisible.sizes))
            raise InputError(
                f"{name} {size} does not divide {divisible.description}. Sizes that work: {sizes}."
            )


def ruled_out(values: Mapping[str, Any], traits: ModelTraits | None) -> Collection[str]:
    """The settings that a form disables, given what it holds so far."""
    if values.get("url"):
        return ENGINE_SETTINGS
    if values["cache"] != "dynamic":
        return _PAGED_SETTINGS
    if traits and traits.is_recurrent:
        return PREFIX_SETTINGS
    sharded = any(str(values[name]).strip() != "1" for name in PARALLEL_SIZES)
    return ("warm_prefix",) if sharded else ()


class NamedModel(NamedTuple):
    name: str
    traits: ModelTraits
    vocabulary: dict[str, int] | None
    """Its tokenizer's, if it has one."""


def refuse_draft_model(draft: NamedModel, target: NamedModel) -> None:
    """Token ids must mean the same to both. A series may pad its tables to different sizes."""
    if draft.traits.is_recurrent:
        raise InputError(
            f"The draft model {draft.name} keeps a recurrent state, from which a rejected draft "
            "cannot be taken back. Use a model with attention alone."
        )
    sizes = draft.traits.vocab_size, target.traits.vocab_size
    if draft.vocabulary and target.vocabulary:
        fits, cause = draft.vocabulary == target.vocabulary, "its vocabulary is another"
    else:
        fits, cause = sizes[0] == sizes[1], f"its vocab_size is {sizes[0]:,}, not {sizes[1]:,}"
    if not fits:
        raise InputError(
            f"The draft model {draft.name} does not fit {target.name}: {cause}. "
            "Use a smaller model with the same tokenizer."
        )


def refuse_missing_gpus(ranks: int, gpus: int) -> None:
    """`gpus` are counted from the run's device on."""
    if ranks > gpus:
        raise InputError(
            f"tp, pp and ep make {ranks} ranks, and this machine has {gpus} GPU(s) for them. Use "
            f"sizes whose product is {gpus} or less, or the device torchrun for more machines."
        )


def refuse_missing_triton(config: RunConfig, why: str | None = None) -> None:
    """`why` says what keeps a GPU from running Triton kernels. Without it, the device is a CPU."""
    if config.attention == "triton":
        why = why or "It needs an NVIDIA GPU, and the device is the CPU."
        raise InputError(f"Triton attention cannot run here, so set attention to auto. {why}")
