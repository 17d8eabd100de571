"""The two types that a family's file is written with: `HfConfig` and `Family`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from stepscope.errors import InputError
from stepscope.models.layers.specs.attention import RopeScaling, Window
from stepscope.models.model_config import ModelConfig

MAX_LAYERS = 1024
# For a model with no limit of its own: each request in the batch has a row of this many tokens.
UNBOUNDED_POSITIONS = 2**20
FULL, SLIDING = "full_attention", "sliding_attention"
SILU = {"hidden_act": ("silu", "swish")}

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

    def number(self, name: str, default: float = 1.0) -> float:
        number = default if self.get(name) is None else self[name]
        if not (isinstance(number, int | float) and 0 <= number < 2**31):
            raise InputError(f"The model's config.json needs a number for {name}: {number!r}.")
        return number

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

    def layer_type(self, layer: int, usual: str = SLIDING, period: int | None = None) -> str:
        """Without `layer_types`, every layer is `usual` but the last of each `period`."""
        if kinds := self.items_of("layer_types"):
            return str(kinds[layer % len(kinds)])
        return FULL if period and (layer + 1) % period == 0 else usual

    def window(self, layer: int, period: int | None = None) -> Window | None:
        usual = FULL if self.get("use_sliding_window") is False else SLIDING
        if self.layer_type(layer, usual, period) != SLIDING or not self.get("sliding_window"):
            return None
        size = self.size("sliding_window")
        return Window(size) if size < self.max_positions else None

    @property
    def rope(self) -> "HfConfig":
        """The RoPE settings, from either layout, with a `rope_type`."""
        rope = self.section("rope_parameters") or self.section("rope_scaling")
        return HfConfig({"rope_type": rope.get("type", "default")} | rope)

    @property
    def max_positions(self) -> int:
        """Recipes for long contexts often leave max_position_embeddings as it was."""
        limit, factor = self.size("max_position_embeddings"), self.rope.number("factor")
        match self.rope["rope_type"]:
            case "yarn" | "linear":
                return max(limit, int(self._original_positions * factor))
            case "dynamic":
                return max(limit, int(limit * factor))
        return limit

    @property
    def rope_scaling(self) -> RopeScaling | None:
        match self.rope["rope_type"]:
            case "longrope":
                return RopeScaling(self._original_positions, recomputes=True)
            case "dynamic":
                return RopeScaling(self.size("max_position_embeddings"), recomputes=False)
        return None

    @property
    def _original_positions(self) -> int:
        name = "original_max_position_embeddings"
        return self.rope.size(name, self.size(name, self.size("max_position_embeddings")))


class Stacking(NamedTuple):
    """How a checkpoint lays out a tensor that stacks all of a layer's experts."""

    transposed: bool = False
    """Inputs come before outputs. Where the shapes show that, it need not be said."""
    interleaved: bool = False
    """The rows of the gate and of the up projection alternate."""


class Family(NamedTuple):
    """A family's layers, and where it departs from the checks in `loading/checks.py`."""

    describe: Callable[[HfConfig], ModelConfig]
    check: Callable[[HfConfig], Unsupported] = lambda _: ()
    """Its own checks, given the language model's config as transformers completes it."""
    defaults: Mapping[str, Any] = {}
    """transformers' values for keys that a config.json may leave out."""
    supported: Mapping[str, tuple[Any, ...]] = SILU
    """Keys of which only these values are implemented."""
    layer_types: tuple[str, ...] = (FULL, SLIDING)
    rope_options: tuple[str, ...] = ()
    """Optional keys of `rope_parameters` that it implements."""
    extra_keys: tuple[str, ...] = ()
    """Keys that it accepts though transformers' config class does not define them."""
    tensor_aliases: Mapping[str, str] = {}
    """Patterns of other tensor names in published checkpoints, with their replacements."""
    stacking: Stacking = Stacking()
    config_type: str | None = None
    """The `model_type` whose config class reads it, if transformers has none for its own."""
