"""One rank's part in a step. Every rank runs the same lines, and meets the others in them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from stepscope.engine.devices import Stopwatch
from stepscope.engine.profiling import label
from stepscope.models.batch import Batch
from stepscope.models.decoder import NativeDecoder
from stepscope.models.layers.base import Layer
from stepscope.models.layers.specs import MoeSpec
from stepscope.parallel.world import World
from stepscope_kernels.operations import Operations

Activity = Literal["all", "communication", "pipeline wait"]


class Times(NamedTuple):
    compute_ms: float
    communication_ms: float


class Stage:
    """Blocks know nothing of ranks: each adds its slice's work to zeros, and the sums meet here."""

    def __init__(self, world: World, decoder: NativeDecoder, splits_tokens: bool) -> None:
        self.decoder, self._world, self._shard = decoder, world, decoder.shard
        self._slices = world.neighbours(self._shard.tp)
        self._stage = world.neighbours(self._shard.stage_ranks)
        self._splits_tokens = splits_tokens
        self._stopwatches: list[tuple[Activity, Stopwatch]] = []

    def forward(self, batch: Batch, ids: Tensor, hidden: Tensor) -> None:
        """Leaves the last layer's output in rank 0's `hidden`."""
        shard, rank = self._shard, self._shard.rank
        with self.timed("all"):
            if shard.stage:
                self._receive(hidden, rank - shard.stage_ranks)
            else:
                self._embed(ids, hidden)
            (self._run_split_tokens if self._splits_tokens else self._run)(batch, hidden)
            last_stage = shard.ranks - shard.stage_ranks
            if rank < last_stage or rank == last_stage > 0:
                with self.timed("communication"):
                    dist.send(hidden, (rank + shard.stage_ranks) % shard.ranks)
            if rank == 0 < last_stage:
                self._receive(hidden, last_stage)

    def logits(self, ops: Operations, hidden: Tensor) -> Tensor:
        """For the first stage's ranks. Rank 0 gives the hidden states."""
        with self.timed("all"):
            with self.timed("communication"):
                dist.broadcast(hidden, 0, self._stage)
            own = hidden.new_empty(len(hidden), len(self.decoder.head()))
            self.decoder.logits(ops, hidden, own)
            return self.join_vocabulary(own.T).T

    def join_vocabulary(self, own: Tensor) -> Tensor:
        """The first stage's slices of a [vocabulary, n] tensor, put together."""
        size, ranks = self.decoder.model_config.vocab_size, self._shard.stage_ranks
        return self._gather(_padded(own, -(-size // ranks)), ranks, self._stage)[:size]

    def take_times(self) -> Times:
        """Since the last call. Waits for the device."""
        totals = {"all": 0.0, "communication": 0.0, "pipeline wait": 0.0}
        for activity, stopwatch in self._stopwatches:
            totals[activity] += stopwatch.wait_ms()
        self._stopwatches.clear()
        everything, communication, waiting = totals.values()
        return Times(everything - communication - waiting, communication)

    @contextmanager
    def timed(self, activity: Activity) -> Iterator[None]:
        stopwatch = self._world.device.stopwatch()
        stopwatch.start()
        with label("stage" if activity == "all" else activity):
            yield
        stopwatch.stop()
        self._stopwatches.append((activity, stopwatch))

    def _embed(self, ids: Tensor, hidden: Tensor) -> None:
        table = self.decoder.embedding
        own = ids - self._shard.vocabulary(self.decoder.model_config.vocab_size).start
        rows = own.clamp(0, len(table) - 1)
        torch.mul(table[rows], (rows == own)[:, None], out=hidden)
        self._sum(hidden, self._stage)

    def _run(self, batch: Batch, hidden: Tensor) -> None:
        for block in self.decoder.blocks:
            group = self._group_of(block)
            if group.size() == 1:
                block.add(hidden, hidden, batch)
            else:
                block.add(spec := torch.zeros_like(hidden), hidden, batch)
                hidden += self._sum(spec, group)

    def _run_split_tokens(self, batch: Batch, hidden: Tensor) -> None:
        """Between blocks, each rank keeps only its run of the residual stream's tokens."""
        tp, place, tokens = self._shard.tp, self._shard.tp_rank, len(hidden)
        own = _padded(hidden, -(-tokens // tp) * tp).chunk(tp)[place].clone()
        for block in self.decoder.blocks:
            x = self._gather(own, tp, self._slices)
            spec = torch.zeros_like(x)
            block.add(spec[:tokens], x[:tokens], batch)
            if (group := self._group_of(block)) is not self._slices:
                own += self._sum(spec, group).chunk(tp)[place]
                continue
            with self.timed("communication"):
                dist.reduce_scatter(mine := torch.empty_like(own), [*spec.chunk(tp)], group=group)
            own += mine
        hidden.copy_(self._gather(own, tp, self._slices)[:tokens])

    def _group_of(self, block: Layer[Any]) -> Any:
        """The ranks among which the block is divided. Expert groups each repeat all the others."""
        return self._stage if isinstance(block.spec, MoeSpec) else self._slices

    def _sum(self, spec: Tensor, group: Any) -> Tensor:
        if group.size() > 1:
            with self.timed("communication"):
                dist.all_reduce(spec, group=group)
        return spec

    def _gather(self, own: Tensor, ranks: int, group: Any) -> Tensor:
        whole = own.new_empty(ranks * len(own), own.shape[1])
        with self.timed("communication"):
            dist.all_gather([*whole.chunk(ranks)], own.contiguous(), group)
        return whole

    def _receive(self, hidden: Tensor, rank: int) -> None:
        with self.timed("pipeline wait"):
            dist.recv(hidden, rank)


def _padded(table: Tensor, rows: int) -> Tensor:
    return F.pad(table, (0, 0, 0, rows - len(table)))
