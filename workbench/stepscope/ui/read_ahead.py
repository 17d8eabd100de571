"""Reading a run while the browser is still loading the page that will ask for it."""

from contextlib import suppress

from stepscope.analysis.block_figure import block_map_of_step
from stepscope.analysis.memory import fullest_step
from stepscope.analysis.step_figure import step_figure
from stepscope.store import open_store
from stepscope.ui.run_view import view_of
from stepscope_storage.errors import StoreError


def read_ahead(run_id: str) -> None:
    """What the run page shows first. If that cannot be read, the page will say why."""
    with suppress(StoreError):
        run = open_store().run(run_id)
        if run.ended and (view := view_of(run)):
            view.read(step_figure, 0, view.steps)
            if view.setup.kv_bytes_per_token:
                view.read(block_map_of_step, view.read(fullest_step), False)
