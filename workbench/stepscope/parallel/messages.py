"""The messages between ranks: a step's inputs as one tensor, a status, and a step report."""

import socket
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from stepscope.engine.devices import Device
from stepscope.models.batch import Batch
from stepscope.models.memory import Memory
from stepscope.parallel.stage import Stage
from stepscope.parallel.world import World
from stepscope_kernels.inputs import ROW, SPAN_FIELDS, StepLayout


class Status(NamedTuple):
    device: str
    host: str
    free_bytes: int
    loading: bool
    error: str | None
    """Why its last load failed."""

    @classmethod
    def of(cls, device: Device, loading: bool = False, error: str | None = None) -> "Status":
        return cls(str(device.torch), socket.gethostname(), device.memory()[1], loading, error)


class StepSizes(NamedTuple):
    tokens: int
    spans: int
    table_width: int
    tables: int
    node_width: int
    block_size: int
    single_tokens: int
    rope_lengths: int

    @classmethod
    def of(cls, batch: Batch) -> "StepSizes":
        layout = batch.layout
        _, table_width, tables = layout.block_table.shape
        return cls(
            tokens=len(layout.slots),
            spans=len(layout.spans),
            table_width=table_width,
            tables=tables,
            node_width=0 if layout.nodes is None else layout.nodes.shape[1],
            block_size=layout.block_size,
            single_tokens=layout.single_tokens,
            rope_lengths=0 if batch.rope_lengths is None else len(batch.rope_lengths),
        )

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of the parts, in the order of `pack`."""
        return [
            (self.tokens,),
            (self.tokens,),
            (self.tokens, self.tables),
            (self.spans, len(SPAN_FIELDS)),
            (self.spans, self.table_width, self.tables),
            (self.tokens, self.node_width),
            (self.rope_lengths,),
        ]

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(sum(map(prod, self.shapes)), dtype=torch.int32, device=device)


def pack(ids: Tensor, batch: Batch) -> Tensor:
    """Only the spans' own rows of the block table travel, so the other ranks keep no tables."""
    layout = batch.layout
    spans, table = layout.spans.clone(), layout.block_table[layout.spans[:, ROW]]
    spans[:, ROW] = torch.arange(len(spans), device=spans.device)
    parts = [ids, layout.positions, layout.slots, spans, table, layout.nodes, batch.rope_lengths]
    return torch.cat([part.flatten().int() for part in parts if part is not None])


def unpack(packed: Tensor, sizes: StepSizes) -> tuple[Tensor, StepLayout, Tensor | None]:
    """The ids, the layout and the RoPE lengths."""
    parts = zip(packed.split([prod(shape) for shape in sizes.shapes]), sizes.shapes, strict=True)
    # Copies, because Triton compiles a kernel anew for a pointer that is less aligned.
    copies = (part.view(shape).clone() for part, shape in parts)
    ids, positions, slots, spans, table, nodes, rope_lengths = copies
    layout = StepLayout(
        spans=spans,
        block_table=table,
        block_size=sizes.block_size,
        positions=positions,
        slots=slots.long(),
        last_tokens=slots.new_empty(0),
        single_tokens=bool(sizes.single_tokens),
        nodes=nodes if sizes.node_width else None,
    )
    return ids.long(), layout, rope_lengths if sizes.rope_lengths else None


def step_report(world: World, stage: Stage, memory: Memory) -> Tensor:
    """Times, bytes in use and free, and then the counts of the experts' tokens."""
    readings = torch.tensor([*stage.take_times(), *world.device.memory()], dtype=torch.float64)
    return torch.cat([readings, memory.expert_tokens.flatten().cpu()])
