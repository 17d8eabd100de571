"""A model as a list of parts, and the memory that follows from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import prod

from stepscope.models.parts import AttentionPart, ExpertsPart, Part, StateShape
from stepscope.models.share import WHOLE, Piece, Share, Weight, Weights, whole
from stepscope.setting_groups import DType

ELEMENT_BYTES: dict[DType, int] = {"float32": 4, "bfloat16": 2, "float16": 2}
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class ModelShape:
    family: str
    vocab_size: int
    max_positions: int
    hidden_size: int
    layers: tuple[tuple[Part, ...], ...] = field(repr=False)
    tied_embeddings: bool
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"

    norm_eps: float = field(default=1e-6, compare=False)
    norm_offset: float = 0.0
    """Added to every norm's gains."""
    scales_embeddings: bool = False
    float32_residual: bool = False
    logit_cap: float | None = None

    borrowed: bool = False
    """transformers' own class runs it, and `layers` only tell of its attention."""
    sees_images: bool = False
    tower_activations: int = 0
    """Roughly the most numbers that its vision tower holds at once for each image token."""
    borrowed_parameters: int = 0
    """Of transformers' modules: a borrowed model, or a vision tower. `open_checkpoint` counts
    them; a plain config.json does not tell."""
    idle_parameters: int = 0
    """Those of a borrowed model's experts that one token is not routed to."""

    def untied(self) -> "ModelShape":
        head = self.vocab_size * self.hidden_size if self.borrowed else 0
        return replace(
            self, tied_embeddings=False, borrowed_parameters=self.borrowed_parameters + head
        )

    def parts(self, share: Share = WHOLE) -> Iterator[Part]:
        for layer in share.layers(len(self.layers)):
            yield from self.layers[layer]

    def attention(self, share: Share = WHOLE) -> list[AttentionPart]:
        return [part for part in self.parts(share) if isinstance(part, AttentionPart)]

    @property
    def experts(self) -> list[ExpertsPart]:
        return [part for part in self.parts() if isinstance(part, ExpertsPart)]

    @property
    def states(self) -> list[StateShape]:
        return [part.state for part in self.parts() if part.state]

    def tables(self, share: Share = WHOLE) -> Weights:
        """The weights outside the layers."""
        if share.stage:
            return {}
        names = {"embedding": f"{self.embedding}.weight"}
        names |= {} if self.tied_embeddings else {"head": HEAD}
        shape, cut = (self.vocab_size, self.hidden_size), (share.vocabulary(self.vocab_size),)
        tables = {role: Weight([Piece(name, shape, cut)]) for role, name in names.items()}
        return tables | {"norm": whole(f"{self.final_norm}.weight", self.hidden_size)}

    def weight_bytes(self, dtype: DType, share: Share = WHOLE) -> int:
        size = ELEMENT_BYTES[dtype]
        groups = [] if self.borrowed else [self.tables(share), *self._part_weights(share)]
        ours = sum(weight.nbytes(size) for group in groups for weight in group.values())
        return ours + self.borrowed_parameters * size

    def step_weight_bytes(self, dtype: DType, share: Share = WHOLE) -> int:
        """What every step reads: no vision tower, no untied embedding, one token's experts."""
        size = ELEMENT_BYTES[dtype]
        unread = (self.idle_parameters if self.borrowed else self.borrowed_parameters) * size
        if "head" in (tables := self.tables(share)):
            unread += tables["embedding"].nbytes(size)
        for part in self.parts(share):
            if isinstance(part, ExpertsPart):
                weights = part.weights(self.hidden_size, share).values()
                held = sum(weight.nbytes(size) for weight in weights if weight.experts)
                unread += held * (part.experts - part.chosen) // part.experts
        return self.weight_bytes(dtype, share) - unread

    def kv_bytes_per_token(self, dtype: DType, share: Share = WHOLE) -> int:
        numbers = sum(2 * part.kv_heads * part.head_size for part in self.attention(share))
        return numbers // share.tp * ELEMENT_BYTES[dtype]

    def state_bytes_per_slot(self, dtype: DType) -> int:
        size = ELEMENT_BYTES[dtype]
        return sum(prod(history) * size + prod(hidden) * 4 for history, hidden in self.states)

    @property
    def activations(self) -> int:
        """Roughly the most numbers that a step holds at once for each token."""
        widest = max(sum(part.activations for part in layer) for layer in self.layers)
        return max(widest, 12 * self.hidden_size * self.borrowed) + 3 * self.hidden_size

    def _part_weights(self, share: Share) -> Iterator[Weights]:
        return (part.weights(self.hidden_size, share) for part in self.parts(share))
