"""The formats of quantized weights, their sizes, and which of a model's modules have them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

EVERY_MODULE = "Linear"
# Where multimodal checkpoints, whose names the patterns are written for, keep the language model.
LANGUAGE_MODELS = ("model.", "model.language_model.", "language_model.model.")


class WeightFormat(NamedTuple):
    kind: Literal["fp8", "int4", "mxfp4", "nvfp4"]
    group: int | None = None
    """So many columns share a scale; or else the whole row does."""
    block_rows: int = 1
    """So many rows share it too."""
    zeros: bool = False
    """Each group has its own zero point."""
    scattered: bool = False
    """A group's columns are not neighbours: GPTQ's activation order."""

    @property
    def name(self) -> str:
        name = {"fp8": "FP8", "int4": "int4", "mxfp4": "MXFP4", "nvfp4": "NVFP4"}[self.kind]
        if self.block_rows > 1:
            return f"{name} in blocks of {self.block_rows}×{self.group}"
        is_usual = self.group is None or "fp4" in self.kind
        return name if is_usual else f"{name} in groups of {self.group}"

    def nbytes(self, rows: int, inputs: int, groups: int, element_bytes: int) -> int:
        """As the kernels' `Quantized` holds these rows, without the tables that they share."""
        if self.kind == "fp8":
            return rows * (inputs + 4 * (groups if self.block_rows == 1 else 1))
        scale = element_bytes + self.zeros if self.kind == "int4" else 1
        return rows * (inputs // 2 + scale * groups + 4 * (self.kind == "nvfp4" or self.scattered))

    def table_bytes(self, outputs: int, inputs: int, groups: int) -> int:
        """Of one stored matrix's order of columns, or of its blocks' scales."""
        if self.block_rows > 1:
            return 4 * -(-outputs // self.block_rows) * groups
        return 4 * inputs * self.scattered


ROUNDED = {"fp8": WeightFormat("fp8"), "int4": WeightFormat("int4", 128, zeros=True)}
"""What the setting `quantize` gives."""


class Rule(NamedTuple):
    format: WeightFormat
    targets: tuple[str, ...] = (EVERY_MODULE,)
    """Patterns of the modules that have it."""


@dataclass(frozen=True)
class Quantization:
    method: str | None
    """The library whose tensors the checkpoint holds. None if they are rounded while loading."""
    rules: tuple[Rule, ...]
    """The first that matches a module holds."""
    ignored: tuple[str, ...] = ()
    """Patterns of the modules that are left alone."""
    stored: frozenset[str] | None = None
    """Once the weights are here, the modules that really are quantized."""

    @property
    def name(self) -> str:
        formats = " and ".join(dict.fromkeys(rule.format.name for rule in self.rules))
        return f"{formats}, {f'from {self.method}' if self.method else 'rounded while loading'}"

    @property
    def bits(self) -> Literal[4, 8]:
        """Of its narrowest format."""
        return 8 if all(rule.format.kind == "fp8" for rule in self.rules) else 4

    def format_of(self, module: str) -> WeightFormat | None:
        if _matches(module, self.ignored) if self.stored is None else module not in self.stored:
            return None
        for format, targets in self.rules:
            if EVERY_MODULE in targets or _matches(module, targets):
                return format
        return None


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
