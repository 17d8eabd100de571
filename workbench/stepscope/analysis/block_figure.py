"""The block map as a picture: a cell for each block, in the pool's order, like lines of text."""

import math
from typing import Any

import numpy as np
import plotly.graph_objects as go

from stepscope.analysis import figures
from stepscope.analysis.block_map import BlockMap, Flags, Ints
from stepscope.analysis.figures import base_figure, translucent

OWNER_COLOURS = (
    figures.BLUE,
    figures.ORANGE,
    figures.GREEN,
    figures.PINK,
    figures.YELLOW,
    "#38bdf8",
    figures.RED,
    "#b5794a",
)
"""No teal, violet or grey: those mean cached, shared and free."""
SHARED, CACHED, FREE = range(len(OWNER_COLOURS), len(OWNER_COLOURS) + 3)
_COLOURS = (*OWNER_COLOURS, "#7c3aed", figures.CACHED, figures.GREY)
_SOLID = [translucent(colour, 1) for colour in _COLOURS[:CACHED]]
_SOLID += [translucent(figures.CACHED, 0.55), translucent(figures.GREY, 0.13)]
_PALE = [translucent(colour, 0.28) for colour in _COLOURS[:CACHED]] + _SOLID[CACHED:]

MOST_GAUGES = 1024
"""Up to here a cell is a gauge that shows its fill; beyond, cells are too small for that."""
MOST_LABELLED = 256
_WIDTH_TO_HEIGHT = 3.5


def block_map_figure(blocks: BlockMap) -> go.Figure:
    """Each point's customdata begins with its block's number."""
    columns = _columns(blocks)
    rows = math.ceil(blocks.blocks / columns)
    figure = base_figure(
        height=min(max(rows * 30, 72), 400) + 48,
        barmode="overlay",
        hovermode="closest",
        legend={"itemclick": False, "itemdoubleclick": False, "traceorder": "normal"},
        xaxis={"visible": False, "autorange": True},
        yaxis={"visible": False, "autorange": "reversed"},
    )
    draw = _gauges if blocks.blocks <= MOST_GAUGES else _tiles
    return figure.add_traces([*draw(blocks, columns), *_legend(blocks)])


def _columns(blocks: BlockMap) -> int:
    """A power of two. A cell is as wide as its block is long, so a static slot is a long bar."""
    cell_width = max(blocks.block_size / 16, 1) if blocks.blocks <= MOST_GAUGES else 1
    ideal = math.sqrt(blocks.blocks * _WIDTH_TO_HEIGHT / cell_width)
    return min(1 << max(round(math.log2(ideal)), 0), blocks.blocks)


def _kinds(blocks: BlockMap) -> Ints:
    """By block, its place in the list of colours."""
    states = [blocks.holders > 1, blocks.cached, blocks.free]
    return np.select(states, [SHARED, CACHED, FREE], blocks.owner % len(OWNER_COLOURS))


def _gauges(blocks: BlockMap, columns: int) -> list[go.Bar]:
    """A pale bar for each block, and over it a solid one as long as its fill."""
    numbers = np.arange(blocks.blocks)
    row, column = np.divmod(numbers, columns)
    kinds = _kinds(blocks)
    length = 1 - 0.003 * max(columns, 3)
    bars: dict[str, Any] = {"orientation": "h", "y": row, "base": column, "width": 0.86}
    cells = go.Bar(
        **bars,
        x=np.full(blocks.blocks, length),
        marker={"color": kinds, "line_width": 0, **_scale(_PALE, "cmin", "cmax")},
        customdata=[[block] for block in range(blocks.blocks)],
        hovertext=[describe_block(blocks, block) for block in range(blocks.blocks)],
        hoverinfo="text",
        showlegend=False,
    )
    fills = go.Bar(
        **bars,
        x=length * blocks.fill * (blocks.holders > 0) / blocks.block_size,
        marker={"color": kinds, "line_width": 0, **_scale(_SOLID, "cmin", "cmax")},
        hoverinfo="skip",
        showlegend=False,
    )
    if blocks.blocks > MOST_LABELLED:
        return [cells, fills]
    held = np.flatnonzero(blocks.holders)
    labels = go.Scatter(
        x=column[held] + length / 2,
        y=row[held],
        text=[_label(blocks, block, roomy=columns <= 8) for block in held],
        mode="text",
        textfont={"size": 12},
        hoverinfo="skip",
        showlegend=False,
    )
    return [cells, fills, labels]


def _label(blocks: BlockMap, block: int, *, roomy: bool) -> str:
    if blocks.holders[block] > 1:
        return f"shared by {blocks.holders[block]}" if roomy else f"×{blocks.holders[block]}"
    if roomy:
        return f"request {blocks.owner[block]}: {blocks.fill[block]:,}/{blocks.block_size:,}"
    return str(blocks.owner[block])


def describe_block(blocks: BlockMap, block: int) -> str:
    if blocks.cached[block]:
        return f"Block {block:,}: cached, for a later prompt that begins alike"
    if not blocks.holders[block]:
        return f"Block {block:,}: free"
    owners = blocks.owners(block)
    listed = ", ".join(map(str, owners[:8])) + (", …" if len(owners) > 8 else "")
    who = f"shared by requests {listed}" if len(owners) > 1 else f"request {listed}"
    return f"Block {block:,}: {who}; {blocks.fill[block]:,} of {blocks.block_size:,} slots filled"


def _tiles(blocks: BlockMap, columns: int) -> list[go.Heatmap]:
    """One flat colour for each block, pale if it is less than half full."""
    shades = _kinds(blocks) + len(_SOLID) * (2 * blocks.fill < blocks.block_size)
    facts = np.column_stack([np.arange(blocks.blocks), blocks.owner, blocks.holders, blocks.fill])
    padding = -blocks.blocks % columns
    facts = np.pad(facts.astype(np.int32), ((0, padding), (0, 0))).reshape(-1, columns, 4)

    def layer(shown: Flags, words: str) -> go.Heatmap:
        z = np.pad(np.where(shown, shades, np.nan), (0, padding), constant_values=np.nan)
        return go.Heatmap(
            z=z.astype(np.float32).reshape(-1, columns),
            customdata=facts if "customdata[1]" in words else facts[..., :1],
            hovertemplate=f"Block %{{customdata[0]:,}}: {words}<extra></extra>",
            hoverongaps=False,
            showscale=False,
            xgap=int(columns <= 128),
            ygap=int(columns <= 128),
            **_scale(_SOLID + _PALE, "zmin", "zmax"),
        )

    held = "request %{customdata[1]}, holders %{customdata[2]}; %{customdata[3]} slots filled"
    layers = [(blocks.holders > 0, held), (blocks.cached, "cached"), (blocks.free, "free")]
    return [layer(shown, words) for shown, words in layers if shown.any()]


def _scale(colours: list[str], least: str, most: str) -> dict[str, Any]:
    """A colour scale on which the value i is exactly colours[i]."""
    return {"colorscale": colours, least: 0, most: len(colours) - 1}


def _legend(blocks: BlockMap) -> list[go.Scatter]:
    empty = "Allocated, empty" if blocks.blocks <= MOST_GAUGES else "Under half full"
    entries = {
        "Filled (a colour for each request)": _SOLID[0],
        empty: _PALE[0],
        "Shared": _SOLID[SHARED],
        "Cached": _SOLID[CACHED],
        "Free": _SOLID[FREE],
    }
    return [
        go.Scatter(
            x=[None],
            y=[None],
            name=name,
            mode="markers",
            marker={"symbol": "square", "size": 13, "color": colour},
        )
        for name, colour in entries.items()
    ]
