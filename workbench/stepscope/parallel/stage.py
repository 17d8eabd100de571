"""One rank's forward pass, with its collectives. Every rank runs the same code."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from stepscope.engine.devices import Stopwatch
from stepscope.engine.profiling import label
from stepscope.models.batch import Batch
from stepscope.models.decoder import NativeDecoder
from stepscope.models.layers.base import Layer
from stepscope.models.layers.specs.feed_forward import MoeSpec
from stepscope.parallel.world import World
from stepscope_kernels.operations import Operations

Activity = Literal["all", "communication", "pipeline wait"]


class Stage:
    """Sublayers know nothing of ranks: each gives a partial sum, which is all-reduced here."""

    def __init__(self, world: World, decoder: NativeDecoder, sequence_parallel: bool) -> None:
        self.decoder, self._world, self._shard = decoder, world, decoder.shard
        self._tp_group = world.subgroup(self._shard.tp)
        self._stage_group = world.subgroup(self._shard.stage_ranks)
        self._sequence_parallel = sequence_parallel
        self._stopwatches: list[tuple[Activity, Stopwatch]] = []

    def forward(self, batch: Batch, ids: Tensor, hidden: Tensor) -> None:
        """Leaves the last layer's output in rank 0's `hidden`."""
        shard, rank = self._shard, self._shard.rank
        batch = replace(batch, sum_over_tp=partial(self._all_reduce, group=self._tp_group))
        with self.timed("all"):
            if shard.stage:
                self._receive(hidden, rank - shard.stage_ranks)
            else:
                self._embed(ids, hidden)
            (self._run_sequence_parallel if self._sequence_parallel else self._run)(batch, hidden)
            last_stage = shard.ranks - shard.stage_ranks
            if rank < last_stage or rank == last_stage > 0:
                with self.timed("communication"):
                    dist.send(hidden, (rank + shard.stage_ranks) % shard.ranks)
            if rank == 0 < last_stage:
                self._receive(hidden, last_stage)

    def logits(self, ops: Operations, hidden: Tensor) -> Tensor:
        """The logits, on the first stage's ranks, of the hidden states that rank 0 gives."""
        with self.timed("all"):
            with self.timed("communication"):
                dist.broadcast(hidden, 0, self._stage_group)
            local = hidden.new_empty(len(hidden), len(self.decoder.head()))
            self.decoder.logits(ops, hidden, local)
            return self.gather_vocabulary(local.T).T

    def gather_vocabulary(self, local: Tensor) -> Tensor:
        """All-gather the first stage's slices of a [vocabulary, n] tensor."""
        size, ranks = self.decoder.model_config.vocab_size, self._shard.stage_ranks
        return self._all_gather(_padded(local, -(-size // ranks)), self._stage_group)[:size]

    def take_times(self) -> tuple[float, float]:
        """Compute and communication milliseconds since the last call. Waits for the device."""
        totals = {"all": 0.0, "communication": 0.0, "pipeline wait": 0.0}
        for activity, stopwatch in self._stopwatches:
            totals[activity] += stopwatch.wait_ms()
        self._stopwatches.clear()
        everything, communication, waiting = totals.values()
        return everything - communication - waiting, communication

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
        local = ids - self._shard.vocabulary(self.decoder.model_config.vocab_size).start
        rows = local.clamp(0, len(table) - 1)
        torch.mul(table[rows], (rows == local)[:, None], out=hidden)
        self.decoder.scale_embeddings(self._all_reduce(hidden, self._stage_group))

    def _run(self, batch: Batch, hidden: Tensor) -> None:
        for sublayer in self.decoder.sublayers:
            group = self._group_of(sublayer)
            if group.size() == 1:
                sublayer.add(hidden, batch)
            else:
                output = self._all_reduce(sublayer.output(hidden, batch), group)
                sublayer.merge(hidden, output, batch)

    def _run_sequence_parallel(self, batch: Batch, hidden: Tensor) -> None:
        """Between sublayers, each rank keeps only its chunk of the residual stream's tokens."""
        tp, tp_rank, tokens = self._shard.tp, self._shard.tp_rank, len(hidden)
        local = _padded(hidden, -(-tokens // tp) * tp).chunk(tp)[tp_rank].clone()
        for sublayer in self.decoder.sublayers:
            x = self._all_gather(local, self._tp_group)
            own = _padded(sublayer.output(x[:tokens], batch), len(x))
            if (group := self._group_of(sublayer)) is self._tp_group:
                output = own.new_empty(len(local), own.shape[1])
                with self.timed("communication"):
                    dist.reduce_scatter(output, [*own.chunk(tp)], group=group)
            else:
                output = self._all_reduce(own, group).chunk(tp)[tp_rank]
            sublayer.merge(local, output, batch)
        hidden.copy_(self._all_gather(local, self._tp_group)[:tokens])

    def _group_of(self, sublayer: Layer[Any]) -> Any:
        """The ranks that shard a sublayer. Expert groups each replicate all but the MoE."""
        return self._stage_group if isinstance(sublayer.spec, MoeSpec) else self._tp_group

    def _all_reduce(self, own: Tensor, group: Any) -> Tensor:
        if group.size() > 1:
            with self.timed("communication"):
                dist.all_reduce(own, group=group)
        return own

    def _all_gather(self, local: Tensor, group: Any) -> Tensor:
        whole = local.new_empty(group.size() * len(local), local.shape[1])
        with self.timed("communication"):
            dist.all_gather([*whole.chunk(group.size())], local.contiguous(), group)
        return whole

    def _receive(self, hidden: Tensor, rank: int) -> None:
        with self.timed("pipeline wait"):
            dist.recv(hidden, rank)


def _padded(table: Tensor, rows: int) -> Tensor:
    return F.pad(table, (0, 0, 0, rows - len(table)))
