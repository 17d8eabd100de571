"""What the specs of all sublayers have in common."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from stepscope.models.sharding import Shard, Weights, whole


class StateShape(NamedTuple):
    """The shapes of a recurrent sublayer's state for one request."""

    history: tuple[int, int]
    """The convolution's last inputs, in the model's dtype."""
    hidden: tuple[int, ...]
    """In float32."""


@dataclass(frozen=True)
class LayerSpec(ABC):
    """One sublayer of a decoder layer. It adds f(RMSNorm(x)) to the residual stream x.

    `module` and the norms are the checkpoint's prefixes for their tensors.
    """

    module: str
    norm: str | None
    _: KW_ONLY
    post_norm: str | None = None
    """An RMSNorm of f's output."""
    multiplier: float = 1.0
    """Of what it adds."""
    stream_scale: str | None = None
    """The tensor of one number that multiplies the whole residual stream afterwards."""

    def weights(self, hidden: int, shard: Shard) -> Weights:
        norms = {"norm": self.norm, "post_norm": self.post_norm}
        weights = {role: whole(f"{name}.weight", hidden) for role, name in norms.items() if name}
        if self.stream_scale:
            weights["stream_scale"] = whole(self.stream_scale, 1)
        return weights | self._weights(hidden, shard)

    @property
    def state(self) -> StateShape | None:
        return None

    @property
    def unused_modules(self) -> tuple[str, ...]:
        """Those that a checkpoint may hold, though nothing reads them."""
        return ()

    @property
    @abstractmethod
    def activations(self) -> int:
        """Roughly its peak number of activation elements for each token."""

    @abstractmethod
    def _weights(self, hidden: int, shard: Shard) -> Weights: ...
