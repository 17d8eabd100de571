"""The formats of quantized weights, their sizes, and which of a model's modules have them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

EVERY_MODULE = ("Linear",)
# Where multimodal checkpoints, whose names the patterns are written for, keep the language model.
LANGUAGE_MODELS = ("model.", "model.language_model.", "language_model.model.")


class WeightFormat(NamedTuple):
    kind: Literal["fp8", "int4", "mxfp4", "nvfp4"]
    group: int | None = None
    """So many columns share a scale; or else the whole row does."""
    block_rows: int = 1
    """In the checkpoint, so many rows share it too. In memory each row has its own."""
    zeros: bool = False
    """Each group has its own zero point."""
    scattered: bool = False
    """A group's columns are not neighbours: GPTQ's activation order."""

    @property
    def name(self) -> str:
        name = {"fp8": "FP8", "int4": "int4", "mxfp4": "MXFP4", "nvfp4": "NVFP4"}[self.kind]
        return (
            f"{name} in groups of {self.group}" if self.group and "fp4" not in self.kind else name
        )

    def row_bytes(self, inputs: int, groups: int, element_bytes: int) -> int:
        """As the kernels' `Quantized` holds a row."""
        if self.kind == "fp8":
            return inputs + 4 * groups
        scale = element_bytes + self.zeros if self.kind == "int4" else 1
        return inputs // 2 + scale * groups + 4 * (self.kind == "nvfp4") + 4 * self.scattered


ROUNDED = {"fp8": WeightFormat("fp8"), "int4": WeightFormat("int4", 128, zeros=True)}
"""What the setting `quantize` gives."""


@dataclass(frozen=True)
class Quantization:
    method: str | None
    """The library whose tensors the checkpoint holds. None if they are rounded while loading."""
    rules: tuple[tuple[tuple[str, ...], WeightFormat], ...]
    """Patterns of modules, each with their format. The first that matches holds."""
    ignored: tuple[str, ...] = ()
    """Patterns of the modules that are left alone."""
    stored: frozenset[str] | None = None
    """Once the weights are here, the modules that really are quantized."""

    @property
    def name(self) -> str:
        formats = " and ".join(dict.fromkeys(format.name for _, format in self.rules))
        return f"{formats}, {f'from {self.method}' if self.method else 'rounded while loading'}"

    def format_of(self, module: str) -> WeightFormat | None:
        if _matches(module, self.ignored) if self.stored is None else module not in self.stored:
            return None
        fitting = (
            format
            for targets, format in self.rules
            if targets == EVERY_MODULE or _matches(module, targets)
        )
        return next(fitting, None)


def _matches(module: str, patterns: Iterable[str]) -> bool:
    """A pattern is a regular expression after "re:", or a glob for some of the name's parts."""
    names = dict.fromkeys(re.sub(r"^model\.", prefix, module) for prefix in LANGUAGE_MODELS)
    for pattern in patterns:
        if pattern.startswith("re:"):
            found = (bool(re.match(pattern[3:], name)) for name in names)
        elif "*" in pattern:
            found = (fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)
        else:
            found = (f".{pattern}." in f".{name}." for name in names)
        if any(found):
            return True
    return False
