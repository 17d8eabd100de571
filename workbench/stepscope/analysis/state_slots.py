"""The slots of recurrent state: who holds each at a step, and their picture."""

import math

import numpy as np
from sqlalchemy import func, select

from stepscope.analysis.block_figure import OWNER_COLOURS
from stepscope.analysis.block_map import Ints
from stepscope.analysis.figures import GREY, Spec, base_layout, translucent
from stepscope_storage import schema
from stepscope_storage.reader import RunReader
from stepscope_storage.rows import NO_REQUEST, RunSetup

MOST_LABELLED = 256


def slot_owners(reader: RunReader, setup: RunSetup, step: int) -> Ints:
    """By slot: the running or paused request that holds it, or NO_REQUEST."""
    holding = reader.spans_at([step])[:, 1]
    slots = schema.state_slots.c
    # Beside max(), SQLite takes the other columns from the row that holds the maximum.
    latest = reader.frame(
        select(slots.request, slots.slot, func.max(slots.step).label("step"))
        .where(slots.step <= int(step), slots.request >= int(min(holding, default=0)))
        .group_by(slots.request)
    )
    held = latest[latest["request"].isin(holding)]
    owners = np.full(setup.max_batch, NO_REQUEST, np.int32)
    owners[held["slot"]] = held["request"]
    return owners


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
        "textposition": "inside" if len(owners) <= MOST_LABELLED else "none",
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
