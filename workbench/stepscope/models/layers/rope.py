"""Rotary position embedding (RoPE) as a table, with transformers' own scaling formulas."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from stepscope.models.layers.specs.attention import RopeScaling, RopeSpec

FIXED_ROPE_TYPES = ("default", "linear", "yarn", "llama3", "proportional")
"""These give a position the same angle however long its request grows."""
SCALED_ROPE_TYPES = ("dynamic", "longrope")


def rope_settings(config: PreTrainedConfig, spec: RopeSpec) -> dict[str, Any]:
    settings: Any = config.rope_parameters
    return dict((settings.get(spec.layer_type) if spec.layer_type else settings) or {})


class Rope:
    """The kernels rotate each column of a head's first half with its twin in the second."""

    def __init__(
        self,
        config: PreTrainedConfig,
        spec: RopeSpec,
        head_size: int,
        scaling: RopeScaling | None,
        device: torch.device,
    ) -> None:
        self._head_size, self._interleaved, self._scaling = head_size, spec.interleaved, scaling
        self._settings = rope_settings(config, spec)
        # The formulas read one head size and one set of settings, and a model may have several.
        single = PreTrainedConfig()
        single.update({"head_dim": head_size, "hidden_size": head_size, "num_attention_heads": 1})
        single.rope_parameters = self._settings
        single.max_position_embeddings = config.max_position_embeddings
        frequencies, self._scale = _frequencies(single, length=None)
        self._frequencies = frequencies.to(device)
        """One for each rotated pair of columns. Partial RoPE has fewer than the head has pairs."""
        if scaling and scaling.recomputes:
            self._long_frequencies = _frequencies(single, scaling.original + 1)[0].to(device)

    def is_fixed(self, max_length: int) -> bool:
        return self._scaling is None or max_length <= self._scaling.original

    def table(self, max_length: int) -> Tensor:
        """float32 [positions, head_size]: cosines, then sines."""
        positions = torch.arange(max_length, device=self._frequencies.device)
        return self._table(positions, self._frequencies)

    def scaled_table(self, positions: Tensor, lengths: Tensor | None) -> Tensor:
        """A row for each token, with the frequencies of its own length or of `lengths`, if more."""
        assert self._scaling
        lengths = positions + 1 if lengths is None else lengths.maximum(positions + 1)
        if self._scaling.recomputes:
            is_long = (lengths > self._scaling.original)[:, None]
            return self._table(positions, self._long_frequencies.where(is_long, self._frequencies))
        growth = (lengths / self._scaling.original).clamp(min=1)[:, None]
        pairs, factor = len(self._frequencies), self._settings["factor"]
        exponents = torch.arange(pairs, device=positions.device) / (pairs - 1)
        return self._table(positions, self._frequencies / (factor * (growth - 1) + 1) ** exponents)

    def arrange(self, rows: Tensor) -> None:
        """Reorder each head's rows of a projection or a norm, so that rotated pairs are twins.

        Queries and keys are reordered alike, which leaves their dot products as they were.
        """
        columns, rotary_dim = torch.arange(self._head_size), 2 * len(self._frequencies)
        rotated, kept = columns[:rotary_dim], columns[rotary_dim:].view(2, -1)
        pairs = rotated.view(-1, 2).T if self._interleaved else rotated.view(2, -1)
        if not (order := torch.cat([pairs, kept], dim=1).flatten()).equal(columns):
            heads = torch.unflatten(rows, 0, (-1, self._head_size))
            heads.copy_(heads[:, order])

    def _table(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        angles = positions[:, None] * frequencies
        unrotated = (0, self._head_size // 2 - len(self._frequencies))
        cos, sin = angles.cos() * self._scale, angles.sin() * self._scale
        return torch.cat([F.pad(cos, unrotated, value=1), F.pad(sin, unrotated)], dim=1)


def _frequencies(config: PreTrainedConfig, length: int | None) -> tuple[Tensor, float]:
    """Also the factor of the cosines and sines."""
    settings = config.rope_parameters
    if settings["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[settings["rope_type"]](config, seq_len=length)
    rotary_dim = int(config.head_dim * settings.get("partial_rotary_factor", 1))
    exponents = torch.arange(0, rotary_dim, 2) / rotary_dim
    return 1.0 / settings["rope_theta"] ** exponents, 1.0
