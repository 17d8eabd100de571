"""One rank's share of a model, and the tensors that it takes from a checkpoint."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple, Self

from stepscope.config import RunConfig

WHOLE_AXIS = slice(None)


@dataclass(frozen=True)
class Shard:
    """Ranks are numbered by stage, then by expert group, then by tensor slice."""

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
        return _run(count, self.pp, self.stage)

    def experts(self, count: int) -> range:
        return _run(count, self.ep, self.rank // self.tp % self.ep)

    def width(self, size: int) -> slice:
        run = _run(size, self.tp, self.tp_rank)
        return slice(run.start, run.stop)

    def vocabulary(self, size: int) -> slice:
        """The first stage has both tables: rank 0 samples, and tied ones are then held once."""
        run = _run(size, self.stage_ranks, self.rank)
        return slice(run.start, run.stop)


UNSHARDED = Shard()


def _run(count: int, parts: int, index: int) -> range:
    size = -(-count // parts)
    return range(count)[index * size : (index + 1) * size]


class Piece(NamedTuple):
    """A checkpoint's tensor, and the part of it that a rank takes."""

    name: str
    shape: tuple[int, ...]
    cut: tuple[slice, ...] = ()

    @property
    def taken(self) -> tuple[int, ...]:
        cut = (len(range(size)[part]) for size, part in zip(self.shape, self.cut, strict=False))
        return (*cut, *self.shape[len(self.cut) :])


class Weight(NamedTuple):
    """Pieces stacked by rows, so that products which share an input are one product."""

    pieces: list[Piece]
    experts: range | None = None
    """Gives it a leading axis. Each fills the `{}` in the pieces' names."""
    float32: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (sum(piece.taken[0] for piece in self.pieces), *self.pieces[0].taken[1:])
        return shape if self.experts is None else (len(self.experts), *shape)

    def nbytes(self, element_bytes: int) -> int:
        return prod(self.shape) * (4 if self.float32 else element_bytes)


Weights = dict[str, Weight]


def whole(name: str, *shape: int, float32: bool = False) -> Weight:
    return Weight([Piece(name, shape)], float32=float32)


def column_parallel(
    role: str, outputs: dict[str, int], inputs: int, bias: bool, shard: Shard
) -> Weights:
    """The products of these modules, each rank with a slice of every one's outputs."""

    def stack(kind: str, *columns: int) -> Weight:
        return Weight(
            [
                Piece(f"{module}.{kind}", (size, *columns), (shard.width(size),))
                for module, size in outputs.items()
            ]
        )

    return {role: stack("weight", inputs)} | ({f"{role}_bias": stack("bias")} if bias else {})


def row_parallel(
    role: str, module: str, outputs: int, inputs: int, bias: bool, shard: Shard
) -> Weights:
    """A product of which each rank sums a slice of the inputs. The first adds the bias."""
    piece = Piece(f"{module}.weight", (outputs, inputs), (WHOLE_AXIS, shard.width(inputs)))
    shift = {f"{role}_bias": whole(f"{module}.bias", outputs)} if bias and not shard.tp_rank else {}
    return {role: Weight([piece])} | shift
