"""A model's layers and sizes, and the memory that follows from them. No torch."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from math import gcd, prod

from stepscope.config.combinations import PARALLEL_SIZES, Divisible
from stepscope.config.groups import MAX_RANKS, DType, ModelSettings
from stepscope.errors import InputError
from stepscope.models.layers.specs.attention import AttentionSpec, RopeScaling
from stepscope.models.layers.specs.base import LayerSpec, StateShape
from stepscope.models.layers.specs.feed_forward import LayerEmbeddingSpec, MlpSpec, MoeSpec
from stepscope.models.quantization.formats import ROUNDED, Quantization, Rule
from stepscope.models.sharding import UNSHARDED, Piece, Shard, Weight, Weights, whole

ELEMENT_BYTES: dict[DType, int] = {"float32": 4, "bfloat16": 2, "float16": 2}
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    max_positions: int
    hidden_size: int
    layers: tuple[tuple[LayerSpec, ...], ...] = field(repr=False)
    """Each decoder layer, as its sublayers in order."""
    tied_embeddings: bool
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"

    norm_eps: float = field(default=1e-6, compare=False)
    norm_offset: float = 0.0
    """Added to every norm's gains."""
    embedding_scale: float = 1.0
    """It is rounded to the model's dtype."""
    float32_residual: bool = False
    logit_divisor: float = 1.0
    logit_softcap: float | None = None
    rope_scaling: RopeScaling | None = None

    quantization: Quantization | None = None

    transformers_backend: bool = False
    """transformers' own class runs it, and `layers` describes only its attention."""
    capturable: bool = True
    """Whether a CUDA graph can hold its steps. Only some of transformers' classes rule that out."""
    tower_activations: int = 0
    """Roughly the vision tower's peak number of activation elements for each image token."""
    deepstack_layers: int = 0
    """So many of the first layers have more of the tower's features added to their output."""
    has_unused_tower: bool = field(default=False, compare=False)
    """The checkpoint has a vision tower, and runs on text only. `open_checkpoint` finds out."""
    transformers_parameters: int = 0
    """Parameters in transformers' modules: the whole model on that backend, or a vision tower.
    `open_checkpoint` counts them; a plain config.json does not give them."""
    inactive_parameters: int = 0
    """On the Transformers backend, the parameters of experts that one token is not routed to."""

    def untied(self) -> "ModelConfig":
        head = self.vocab_size * self.hidden_size if self.transformers_backend else 0
        return replace(
            self, tied_embeddings=False, transformers_parameters=self.transformers_parameters + head
        )

    def quantized(self, settings: ModelSettings) -> "ModelConfig":
        """As the setting `quantize` has it loaded."""
        if settings.quantize is None:
            return self
        if self.quantization:
            raise InputError(
                f"{settings.model} is already quantized: {self.quantization.name}. Drop quantize."
            )
        if self.transformers_backend:
            raise InputError(
                f"quantize needs the native backend, and {settings.model} ({self.family}) runs on "
                "the Transformers backend. Drop quantize."
            )
        rules = (Rule(ROUNDED[settings.quantize]),)
        return replace(self, quantization=Quantization(None, rules))

    def layer_specs(self, shard: Shard = UNSHARDED) -> Iterator[LayerSpec]:
        for layer in shard.layers(len(self.layers)):
            yield from self.layers[layer]

    def attention(self, shard: Shard = UNSHARDED) -> list[AttentionSpec]:
        return [spec for spec in self.layer_specs(shard) if isinstance(spec, AttentionSpec)]

    @property
    def takes_images(self) -> bool:
        return bool(self.tower_activations)

    @property
    def experts(self) -> list[MoeSpec]:
        return [spec for spec in self.layer_specs() if isinstance(spec, MoeSpec)]

    @property
    def layer_embedding_size(self) -> int:
        """Of a token's per-layer embedding in each layer. Most models have none."""
        sizes = (spec.size for spec in self.layers[0] if isinstance(spec, LayerEmbeddingSpec))
        return next(sizes, 0)

    @property
    def states(self) -> list[StateShape]:
        return [spec.state for spec in self.layer_specs() if spec.state]

    @property
    def is_recurrent(self) -> bool:
        return bool(self.states)

    @property
    def has_kv_cache(self) -> bool:
        return bool(self.attention())

    @property
    def why_unshardable(self) -> str | None:
        if self.is_recurrent:
            return "it keeps a recurrent state"
        if self.layer_embedding_size:
            return "it has per-layer embeddings"
        if any(spec.shares_cache_of is not None for spec in self.attention()):
            return "its layers share their KV caches"
        return "it runs on the Transformers backend" if self.transformers_backend else None

    @property
    def divisible(self) -> dict[str, Divisible]:
        """The sizes that tp, pp and ep must each divide."""
        if not (attention := self.attention()):
            return {}
        heads, layers = attention[0].heads, len(self.layers)
        kv_heads = gcd(*(spec.kv_heads for spec in attention))
        specs = [*self.layer_specs(), *(spec.shared for spec in self.experts)]
        widths = {spec.width for spec in specs if isinstance(spec, MlpSpec | MoeSpec)}
        widest = max(widths, default=0)
        experts = self.experts[0].experts if self.experts else 0
        return {
            "tp": Divisible(
                f"the model's {heads} heads, {kv_heads} KV heads and MLP of {widest:,}",
                gcd(heads, kv_heads, *widths),
            ),
            "pp": Divisible(f"the model's {layers} layers", layers),
            "ep": Divisible(
                f"the model's {experts} experts" if experts else "a model without experts",
                experts or 1,
            ),
        }

    def shardings(self) -> list[Shard]:
        """Every sharding that works, as its rank 0. Fewest ranks first, then shortest pipeline."""
        if self.why_unshardable or not (divisible := self.divisible):
            return [UNSHARDED]
        every = (Shard(*sizes) for sizes in product(*(divisible[n].sizes for n in PARALLEL_SIZES)))
        shards = [shard for shard in every if shard.ranks <= MAX_RANKS]
        return sorted(shards, key=lambda shard: (shard.ranks, shard.pp, shard.ep))

    def outer_weights(self, shard: Shard = UNSHARDED) -> Weights:
        """The weights outside the layers: the embedding, the LM head and the final norm."""
        if shard.stage:
            return {}
        names = {"embedding": f"{self.embedding}.weight"}
        names |= {} if self.tied_embeddings else {"head": HEAD}
        shape, cut = (self.vocab_size, self.hidden_size), (shard.vocabulary(self.vocab_size),)
        tables = {role: Weight([Piece(name, shape, cut)]) for role, name in names.items()}
        if size := self.layer_embedding_size:
            width = len(self.layers) * size
            tables |= {
                "layer_embedding": whole(
                    "model.embed_tokens_per_layer.weight", self.vocab_size, width
                ),
                "layer_projection": whole(
                    "model.per_layer_model_projection.weight", width, self.hidden_size
                ),
                "layer_norm": whole("model.per_layer_projection_norm.weight", size),
            }
        return tables | {"norm": whole(f"{self.final_norm}.weight", self.hidden_size)}

    def weights_of(self, spec: LayerSpec, shard: Shard) -> Weights:
        weights = spec.weights(self.hidden_size, shard)
        return {role: weight.quantized(self.quantization) for role, weight in weights.items()}

    def weights(self, shard: Shard = UNSHARDED) -> Iterator[Weight]:
        """Every weight that the native backend loads on this rank."""
        yield from self.outer_weights(shard).values()
        for spec in self.layer_specs(shard):
            yield from self.weights_of(spec, shard).values()

    def weight_bytes(self, dtype: DType, shard: Shard = UNSHARDED) -> int:
        size = ELEMENT_BYTES[dtype]
        native = () if self.transformers_backend else self.weights(shard)
        return sum(weight.nbytes(size) for weight in native) + self._held_parameters(shard) * size

    def _held_parameters(self, shard: Shard) -> int:
        """Those in transformers' modules. A sharded run takes no images, and loads no tower."""
        return self.transformers_parameters if shard.ranks == 1 else 0

    def step_weight_bytes(self, dtype: DType, shard: Shard = UNSHARDED) -> int:
        """The bytes that every step reads: no vision tower or untied embedding, top-k experts."""
        size = ELEMENT_BYTES[dtype]
        idle = (
            self.inactive_parameters if self.transformers_backend else self._held_parameters(shard)
        )
        unread = idle * size
        if "head" in (outer := self.outer_weights(shard)):
            unread += outer["embedding"].nbytes(size)
        if "layer_embedding" in outer:
            unread += outer["layer_embedding"].nbytes(size)
        for spec in self.layer_specs(shard):
            if isinstance(spec, MoeSpec):
                weights = self.weights_of(spec, shard).values()
                held = sum(weight.nbytes(size) for weight in weights if weight.experts)
                unread += held * (spec.experts - spec.top_k) // spec.experts
        return self.weight_bytes(dtype, shard) - unread

    def state_bytes_per_slot(self, dtype: DType) -> int:
        size = ELEMENT_BYTES[dtype]
        return sum(prod(history) * size + prod(hidden) * 4 for history, hidden in self.states)

    @property
    def activations(self) -> int:
        """Roughly a step's peak number of activation elements for each token."""
        widest = max(sum(spec.activations for spec in layer) for layer in self.layers)
        held = 3 * self.hidden_size + 2 * len(self.layers) * self.layer_embedding_size
        return max(widest, 12 * self.hidden_size * self.transformers_backend) + held
