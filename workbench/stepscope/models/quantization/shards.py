"""From whole quantized matrices to a rank's weight: its slice of each, stacked by rows."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from stepscope.models.sharding import Piece, Weight
from stepscope_kernels.quantized import Quantized, pack_nibbles, unpack_nibbles

TABLES = {"row_orders": "column_groups", "row_blocks": "scales"}
"""Tensors that give each row a place in a table, and those tables."""


def assemble(weight: Weight, matrices: Iterable[tuple[Piece, Quantized]]) -> Quantized:
    """`matrices` has every piece of every expert in turn. Only one is held whole at a time."""
    held: dict[str, Tensor] = {}
    tables: dict[str, list[Tensor]] = defaultdict(list)
    *leading, _ = weight.shape
    filled = listed = 0
    for piece, whole in matrices:
        part = _cut(whole, piece, weight.group)
        for name, rows in part.by_row.items():
            if table := TABLES.get(name):
                tables[table].append(getattr(part, table))
                rows, listed = rows + listed, listed + len(tables[table][-1])
            if name not in held:
                held[name] = rows.new_empty(*leading, *rows.shape[1:])
            held[name].flatten(0, len(leading) - 1)[filled : filled + len(rows)] = rows
        filled += len(part)
    held |= {name: torch.cat(parts).contiguous() for name, parts in tables.items()}
    return replace(part, **held)  # type: ignore[arg-type]


def _cut(matrix: Quantized, piece: Piece, group: int) -> Quantized:
    """A group that a rank's columns cut through becomes smaller groups with the same scale."""
    rows, *others = piece.cut or [slice(None)]
    matrix = matrix[rows]
    if piece.sliced_shape[1] == piece.shape[1]:
        return matrix
    (columns,) = others
    if matrix.kind == "fp8":
        matrix = replace(matrix, codes=matrix.codes[:, columns])
    else:
        matrix = replace(matrix, codes=pack_nibbles(unpack_nibbles(matrix.codes)[:, columns]))
    if matrix.column_groups is not None:
        return replace(matrix, column_groups=matrix.column_groups[:, columns])
    own = torch.arange(columns.start, columns.stop, group, device=matrix.device) // matrix.group
    zeros = None if matrix.zeros is None else matrix.zeros[:, own]
    return replace(matrix, group=group, scales=matrix.scales[:, own], zeros=zeros)
