"""Rank 0's side: to the engine a sharded model is a Decoder like any other."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from stepscope.config import RunConfig
from stepscope.engine.devices import out_of_memory
from stepscope.engine.other_ranks import OtherRanks
from stepscope.engine.step import LaunchedStep
from stepscope.errors import InputError, RunError
from stepscope.models.batch import Batch
from stepscope.models.decoder import Decoder, NativeDecoder
from stepscope.models.memory import Memory, MemorySizes
from stepscope.parallel.messages import Status, StepSizes, pack, step_report
from stepscope.parallel.stage import Stage
from stepscope.parallel.world import Order, World, patience
from stepscope_kernels.operations import Operations
from stepscope_storage.run_file.rows import RankRow

LOADING_POLL_S = 0.05
# A dying process closes its sockets some time before the system tells how it ended.
LONGEST_EXIT_S = 5.0


@contextmanager
def ordered(world: World, order: Order, *numbers: int) -> Iterator[None]:
    """The block is rank 0's part in the order. If it is cut short, the ranks are out of step."""
    began = time.monotonic()
    try:
        world.order(order, *numbers)
        yield
    except BaseException as error:
        try:
            if isinstance(error, RuntimeError) and not out_of_memory(error):
                raise RunError(_cause(world, error, time.monotonic() - began)) from error
            raise
        finally:
            world.close()


def _cause(world: World, error: RuntimeError, waited_s: float) -> str:
    """The error is given whole: NCCL says what went wrong only in its last line."""
    said, seconds = " ".join(str(error).split()), patience().total_seconds()
    timed_out = waited_s >= seconds
    if fault := world.fault(wait_s=0 if timed_out else LONGEST_EXIT_S):
        advice = f"{fault} Run it again."
    elif timed_out:
        advice = (
            f"A rank did not answer in {seconds:.0f} s. Run it again; for steps that really take "
            "so long, raise STEPSCOPE_RANK_TIMEOUT_S."
        )
    elif "NCCL" in said:
        advice = "NCCL failed. Run it again with NCCL_DEBUG=INFO for its own account."
    elif "gloo" in said.lower():
        advice = "A rank died, or its connection broke. Run it again."
    else:
        advice = "Rank 0 failed."
    return f"{advice} Rank 0's error: {said}"


def statuses(world: World) -> list[Status]:
    with ordered(world, Order.STATUS):
        others = [Status(*world.receive_json(rank)) for rank in range(1, world.size)]
    device = world.device
    return [
        Status(str(device.torch), socket.gethostname(), device.memory()[1], False, None),
        *others,
    ]


def release(world: World, weights_too: bool) -> None:
    """Have the others let go of their caches."""
    with ordered(world, Order.RELEASE, weights_too):
        pass


def dismiss(world: World) -> None:
    if world.alive:
        with ordered(world, Order.LEAVE):
            world.close()


def announce(world: World, config: RunConfig, revision: str | None, keep_weights: bool) -> None:
    """Tell the others of a run. Unless they keep their weights, they begin to load."""
    settings = config.model_dump(mode="json", exclude={"requests", "workload", "served", "private"})
    with ordered(world, Order.LOAD, keep_weights):
        for rank in range(1, world.size):
            world.send_json([settings | {"prompts": ["unused"]}, revision], rank)


def await_loads(world: World, waiting: Callable[[], None]) -> None:
    while True:
        ranks = statuses(world)
        for rank, status in enumerate(ranks):
            if status.error is not None:
                raise InputError(f"Rank {rank}, on {status.host}, could not load. {status.error}")
        if not any(status.loading for status in ranks):
            return
        waiting()
        time.sleep(LOADING_POLL_S)


@dataclass
class ShardedMemory(Memory):
    world: World

    def move(self, sources: Tensor, targets: Tensor) -> None:
        with ordered(self.world, Order.MOVE, len(sources)):
            dist.broadcast(torch.stack([sources, targets]), 0)
        super().move(sources, targets)


class ShardedDecoder(Decoder, OtherRanks):
    """For one run."""

    def __init__(self, world: World, own: NativeDecoder, splits_tokens: bool) -> None:
        self.model_config, self.device, self.dtype = own.model_config, own.device, own.dtype
        self._world, self._own, self._splits_tokens = world, own, splits_tokens
        self.copies_head = own.shard.stage_ranks > 1
        self._head: Tensor | None = None if self.copies_head else own.head()

    def allocate(self, sizes: MemorySizes) -> Memory:
        with ordered(self._world, Order.ALLOCATE, *sizes):
            self._stage = Stage(self._world, self._own, self._splits_tokens)
            own = self._own.allocate(sizes)
        self._memory = ShardedMemory(own.kv, own.states, own.expert_tokens, own.rotary, self._world)
        return self._memory

    def forward(self, batch: Batch, hidden: Tensor) -> None:
        ids = batch.token_ids(self.model_config.vocab_size)
        with ordered(self._world, Order.FORWARD, *StepSizes.of(batch.layout)):
            dist.broadcast(pack(ids, batch.layout), 0)
            self._stage.forward(batch, ids, hidden)

    def logits(self, ops: Operations, hidden: Tensor, out: Tensor) -> None:
        with ordered(self._world, Order.LOGITS, len(hidden)):
            out.copy_(self._stage.logits(ops, hidden))

    def head(self) -> Tensor:
        """Medusa's heads draft on rank 0 alone, which then needs a whole copy."""
        if self._head is None:
            with ordered(self._world, Order.HEAD):
                self._head = self._stage.join_vocabulary(self._own.head())
        return self._head

    def head_inputs(self, hidden: Tensor) -> Tensor:
        return self._own.head_inputs(hidden)

    def report(self, step: LaunchedStep | None) -> list[RankRow]:
        with ordered(self._world, Order.REPORT):
            reports = self._world.gather(step_report(self._world, self._stage, self._memory))
        table = torch.stack(reports)
        if step and step.expert_tokens is not None:
            # A stage's ranks all count alike, and count nothing for another stage's layers.
            step.expert_tokens.view(-1).copy_(table[:, 4:].amax(0))
        return [
            RankRow(rank, compute_ms, communication_ms, int(used), int(free))
            for rank, (compute_ms, communication_ms, used, free) in enumerate(table[:, :4].tolist())
        ]

    def start_traces(self, first_step: int) -> None:
        with ordered(self._world, Order.START_TRACE, first_step):
            pass

    def synchronize(self) -> None:
        statuses(self._world)

    def stop_traces(self) -> None:
        if self._world.alive:
            with ordered(self._world, Order.STOP_TRACE):
                pass

    def traces(self) -> list[bytes]:
        if not self._world.alive:
            return []
        with ordered(self._world, Order.SEND_TRACE):
            return [self._world.receive(rank) for rank in range(1, self._world.size)]
