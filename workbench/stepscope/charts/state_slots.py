"""The slots of recurrent state, coloured by the request that holds each."""

import math

import numpy as np

from stepscope.analysis.memory.block_map import Ints
from stepscope.charts.block_map import OWNER_COLOURS
from stepscope.charts.style import GREY, Spec, base_layout, translucent
from stepscope_storage.run_file.rows import NO_REQUEST

MAX_LABELLED = 256


def slots_figure(owners: Ints) -> Spec:
    """A cell for each slot, in the colour that its request has in the block map."""
    columns = min(1 << math.ceil(math.log2(len(owners)) / 2), len(owners))
    row, column = np.divmod(np.arange(len(owners)), columns)
    holders = [None if owner == NO_REQUEST else owner for owner in owners.tolist()]
    words = ["free" if each is None else f"request {each}" for each in holders]
    labels = words if columns <= 4 else ["" if each is None else str(each) for each in holders]
    colours = [
        translucent(GREY, 0.13) if each is None else OWNER_COLOURS[each % len(OWNER_COLOURS)]
        for each in holders
    ]
    cells = {
        "type": "bar",
        "orientation": "h",
        "x": [1 - 0.005 * max(columns, 3)] * len(owners),
        "y": row.tolist(),
        "base": column.tolist(),
        "width": 0.86,
        "marker": {"color": colours, "line": {"width": 0}},
        "text": labels,
        "textposition": "inside" if len(owners) <= MAX_LABELLED else "none",
        "insidetextanchor": "middle",
        "textangle": 0,
        "textfont": {"size": 12, "color": [GREY if e is None else "#10151f" for e in holders]},
        "hovertext": [f"Slot {slot:,}: {holder}" for slot, holder in enumerate(words)],
        "hoverinfo": "text",
    }
    layout = base_layout(
        height=min(max((int(row[-1]) + 1) * 30, 72), 400) + 48,
        margin={"l": 0, "r": 0},
        barmode="overlay",
        hovermode="closest",
        xaxis={"visible": False, "range": [0, columns]},
        yaxis={"visible": False, "autorange": "reversed"},
    )
    return {"data": [cells], "layout": layout}
