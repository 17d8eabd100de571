"""One rank's shard of a model, and the slices that it takes of a checkpoint's tensors."""

from dataclasses import dataclass
from itertools import accumulate
from math import gcd, prod
from typing import NamedTuple, Self

from stepscope.config import RunConfig
from stepscope.models.quantization.formats import Quantization, WeightFormat

WHOLE_AXIS = slice(None)


@dataclass(frozen=True)
class Shard:
    """A rank among tensor (tp), pipeline (pp) and expert (ep) parallel ones.

    Ranks are numbered by pipeline stage, then by expert group, then by tensor slice.
    """

    tp: int = 1
    pp: int = 1
    ep: int = 1
    rank: int = 0

    @classmethod
    def of(cls, config: RunConfig, rank: int = 0) -> Self:
        return cls(config.tp, config.pp, config.ep, rank)

    @property
    def ranks(self) -> int:
        return self.pp * self.stage_ranks

    @property
    def stage_ranks(self) -> int:
        return self.tp * self.ep

    @property
    def stage(self) -> int:
        return self.rank // self.stage_ranks

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp

    def layers(self, count: int) -> range:
        return _chunk(count, self.pp, self.stage)

    def experts(self, count: int) -> range:
        return _chunk(count, self.ep, self.rank // self.tp % self.ep)

    def width(self, size: int) -> slice:
        chunk = _chunk(size, self.tp, self.tp_rank)
        return slice(chunk.start, chunk.stop)

    def vocabulary(self, size: int) -> slice:
        """The first stage has the LM head too: rank 0 samples, and a tied head is held once."""
        chunk = _chunk(size, self.stage_ranks, self.rank)
        return slice(chunk.start, chunk.stop)


UNSHARDED = Shard()


def _chunk(count: int, parts: int, index: int) -> range:
    size = -(-count // parts)
    return range(count)[index * size : (index + 1) * size]


class Piece(NamedTuple):
    """A checkpoint's tensor, and the slice of it that a rank takes."""

    name: str
    shape: tuple[int, ...]
    cut: tuple[slice, ...] = ()

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def sliced_shape(self) -> tuple[int, ...]:
        cut = (len(range(size)[part]) for size, part in zip(self.shape, self.cut, strict=False))
        return (*cut, *self.shape[len(self.cut) :])


class Weight(NamedTuple):
    """Pieces stacked by rows, so that projections of one input are a single matmul."""

    pieces: list[Piece]
    experts: range | None = None
    """Gives it a leading axis. Each fills the `{}` in the pieces' names."""
    float32: bool = False
    quantizable: bool = False
    """The kernels that multiply by it take quantized weights too."""
    format: WeightFormat | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = [piece.sliced_shape for piece in self.pieces]
        shape = (sum(rows for rows, *_ in shapes), *shapes[0][1:])
        return shape if self.experts is None else (len(self.experts), *shape)

    @property
    def stored_pieces(self) -> list[Piece]:
        """Expert after expert, each piece under its name in the checkpoint."""
        experts = self.experts or [None]
        return [each._replace(name=each.name.format(n)) for n in experts for each in self.pieces]

    @property
    def group(self) -> int:
        """The columns that share a scale on this rank, in a quantized weight."""
        assert self.format
        inputs, whole = self.shape[-1], self.pieces[0].shape[-1]
        if self.format.group is None:
            return inputs
        keeps_groups = inputs == whole or self.format.scattered
        return self.format.group if keeps_groups else gcd(self.format.group, inputs)

    def quantized(self, quantization: Quantization | None) -> "Weight":
        """With the format in which it is held. Pieces of unlike formats are held dequantized."""
        if not (quantization and self.quantizable) or self.shape[-1] % 2:
            return self
        format, *others = {quantization.format_of(each.module.format(0)) for each in self.pieces}
        return self if others else self._replace(format=format)

    def nbytes(self, element_bytes: int) -> int:
        if self.format is None:
            return prod(self.shape) * (4 if self.float32 else element_bytes)
        *rows, inputs = self.shape
        grouped = self.pieces[0].shape[-1] if self.format.scattered else inputs
        groups = -(-grouped // self.group)
        tables = sum(self.format.table_bytes(each.shape[0], inputs, groups) for each in self.pieces)
        held = self.format.nbytes(rows[-1], inputs, groups, element_bytes) + tables
        return prod(rows[:-1]) * held


Weights = dict[str, Weight]


def whole(name: str, *shape: int, float32: bool = False) -> Weight:
    return Weight([Piece(name, shape)], float32=float32)


def column_parallel(
    role: str, outputs: dict[str, int], inputs: int, bias: bool, shard: Shard
) -> Weights:
    """These modules' projections, fused. Each rank has a slice of every one's outputs."""

    def stack(kind: str, *columns: int) -> Weight:
        pieces = [
            Piece(f"{module}.{kind}", (size, *columns), (shard.width(size),))
            for module, size in outputs.items()
        ]
        return Weight(pieces, quantizable=kind == "weight")

    return {role: stack("weight", inputs)} | ({f"{role}_bias": stack("bias")} if bias else {})


def fused_column_parallel(
    role: str, module: str, outputs: list[int], inputs: int, shard: Shard
) -> Weights:
    """As `column_parallel`, for projections that the checkpoint holds as one tensor."""
    pieces = []
    for first, size in zip(accumulate(outputs, initial=0), outputs, strict=False):
        rows = shard.width(size)
        cut = slice(first + rows.start, first + rows.stop)
        pieces.append(Piece(f"{module}.weight", (sum(outputs), inputs), (cut,)))
    return {role: Weight(pieces, quantizable=True)}


def row_parallel(
    role: str, module: str, outputs: int, inputs: int, bias: bool, shard: Shard
) -> Weights:
    """A projection of which each rank has a slice of the inputs. The first adds the bias."""
    piece = Piece(f"{module}.weight", (outputs, inputs), (WHOLE_AXIS, shard.width(inputs)))
    weights = {role: Weight([piece], quantizable=True)}
    if bias and not shard.tp_rank:
        weights[f"{role}_bias"] = whole(f"{module}.bias", outputs)
    return weights
