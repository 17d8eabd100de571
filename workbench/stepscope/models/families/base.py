"""The two types that a family's file is written with: `HfConfig` and `Family`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from stepscope.errors import InputError
from stepscope.models.model_config import ModelConfig

MAX_LAYERS = 1024
# For a model with no limit of its own: each request in the batch has a row of this many tokens.
UNBOUNDED_POSITIONS = 2**20

Unsupported = Iterable[tuple[str, Any]]
"""The name and value of each setting that must be refused."""


class HfConfig(dict[str, Any]):
    """A config.json, whose getters raise an InputError that names a bad value."""

    @property
    def family(self) -> str:
        return str(self.get("model_type"))

    @property
    def layers(self) -> range:
        return range(self.size("num_hidden_layers", maximum=MAX_LAYERS))

    def size(self, name: str, default: int | None = None, maximum: int = 2**31) -> int:
        size = self.get(name) or default
        if not isinstance(size, int) or not 0 < size <= maximum:
            raise InputError(
                f"The model's config.json needs a {name} from 1 to {maximum:,}; it has {size!r}."
            )
        return size

    def divisor(self, name: str, of: int, default: int | None = None) -> int:
        if of % (size := self.size(name, default)):
            raise InputError(
                f"The model's config.json needs a {name} that divides {of:,}: not {size}."
            )
        return size

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.get(name, default))

    def items_of(self, name: str) -> list[Any]:
        items = self.get(name) or []
        if not isinstance(items, list | tuple):
            raise InputError(f"The model's config.json needs a list for {name}; it has {items!r}.")
        return list(items)

    def section(self, name: str) -> "HfConfig":
        section = self.get(name) or {}
        if not isinstance(section, Mapping):
            raise InputError(f"The model's config.json needs an object for {name}: {section!r}.")
        return HfConfig(section)

    def window(self, layer: int) -> int | None:
        kinds = self.items_of("layer_types")
        slides = not kinds or kinds[layer % len(kinds)] == "sliding_attention"
        return self.size("sliding_window") if slides and self.get("sliding_window") else None

    @property
    def max_positions(self) -> int:
        limit = self.size("max_position_embeddings")
        rope = self.section("rope_parameters") or self.section("rope_scaling")
        original = rope.size(
            "original_max_position_embeddings", self.size("original_max_position_embeddings", limit)
        )
        match rope.get("rope_type", rope.get("type")):
            case "yarn":  # Qwen's long-context recipe leaves max_position_embeddings as it was
                factor = rope.get("factor") or 1
                if not (isinstance(factor, int | float) and 0 < factor < 2**31):
                    raise InputError(f"The model's config.json has {factor!r} for YaRN's factor.")
                return max(limit, int(original * factor))
            case "longrope":  # past this it changes every angle, cached ones too
                return original
        return limit


class Family(NamedTuple):
    """A family's layers, and where it departs from the checks in `loading/checks.py`."""

    describe: Callable[[HfConfig], ModelConfig]
    check: Callable[[HfConfig], Unsupported] = lambda _: ()
    """Its own checks, given the language model's config as transformers completes it."""
    activation_key: str = "hidden_act"
    activations: tuple[str, ...] = ("silu", "swish")
    rope_options: tuple[str, ...] = ()
    """Optional keys of `rope_parameters` that it implements."""
    extra_keys: tuple[str, ...] = ()
    """Keys that it accepts though transformers' config class does not define them."""
    tensor_aliases: Mapping[str, str] = {}
    """Patterns of other tensor names in published checkpoints, with their replacements."""
