"""Which request holds each slot of recurrent state at a step."""

import numpy as np
from sqlalchemy import func, select

from stepscope.analysis.memory.block_map import Ints
from stepscope_storage import schema
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import NO_REQUEST, RunSetup


def slot_owners(reader: RunReader, setup: RunSetup, step: int) -> Ints:
    """By slot: the running or paused request that holds it, or NO_REQUEST."""
    _, holding, _, _ = reader.spans_at([step]).T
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
