"""How long ten thousand runs take to list, search and sort: python benchmarks/history.py"""

import argparse
import io
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import redirect_stdout
from dataclasses import MISSING, asdict, fields
from functools import partial
from tempfile import TemporaryDirectory

from sqlalchemy import bindparam, update

from stepscope.analysis.history.filters import find_runs
from stepscope.analysis.history.table import history_table
from stepscope.analysis.results import Summary
from stepscope.cli import main as command
from stepscope.config import RunConfig
from stepscope.config.stored import new_run
from stepscope.store import open_store
from stepscope.ui.pages.history import USUAL_COLUMNS
from stepscope_storage.gc_pause import gc_paused
from stepscope_storage.run_file.rows import RunSetup
from stepscope_storage.schema import runs

REPEATS = 5
ENVIRONMENT = {"device_name": "A CPU", **{f"library_{n}": "1.2.3" for n in range(10)}}
SETUP = RunSetup(
    **{field.name: 16 for field in fields(RunSetup) if field.default_factory is MISSING}
)


def fill_catalog(count: int) -> None:
    """Listing opens no run's file, so the catalog's rows are all that it needs."""
    store, rng = open_store(), random.Random(0)
    configs = (
        RunConfig(
            prompts=(f"Question {n}: explain in a few sentences why the sky is blue.",),
            cache=rng.choice(["static", "dynamic"]),
            tag=(f"group {n % 100}",),
        )
        for n in range(count)
    )
    ids = store.queue.submit(list(map(new_run, configs)))
    rows = [
        {"run": run_id, "summary": {name: rng.randrange(10**4) for name in asdict(Summary())}}
        for run_id in ids
    ]
    finish = update(runs).where(runs.c.id == bindparam("run"))
    with store.catalog.write() as connection:
        connection.execute(
            finish.values(status="finished", environment=ENVIRONMENT, setup=SETUP), rows
        )


@gc_paused()
def page_table(**query: object) -> None:
    history_table(find_runs(open_store().runs(with_setups=False), **query), USUAL_COLUMNS)


def runs_command(*flags: str) -> None:
    with redirect_stdout(io.StringIO()):
        command(["runs", *flags])


def new_process(*flags: str) -> None:
    arguments = [sys.executable, "-m", "stepscope", "runs", *flags]
    subprocess.run(arguments, stdout=subprocess.DEVNULL, check=True)


CASES = {
    "the page's table": page_table,
    "searched, filtered and sorted": partial(
        page_table, search="sky", conditions=["cache=static", "steps>10"], sort="ttft_p50_ms"
    ),
    "stepscope runs": runs_command,
    "stepscope runs --json": partial(runs_command, "--json"),
    "stepscope runs, with Python's start": new_process,
    "stepscope runs --json, with Python's start": partial(new_process, "--json"),
}


def clocks() -> tuple[float, float]:
    return time.perf_counter(), sum(os.times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=REPEATS)
    args = parser.parse_args()
    with TemporaryDirectory() as home:
        os.environ["STEPSCOPE_HOME"] = home
        fill_catalog(args.runs)
        print(f"{args.runs:,} runs, median of {args.repeats}")
        for name, case in CASES.items():
            spent = []
            for _ in range(args.repeats):
                before = clocks()
                case()
                spent.append([end - start for start, end in zip(before, clocks(), strict=True)])
            wall, cpu = map(statistics.median, zip(*spent, strict=True))
            print(f"{name:<45}{wall:6.2f} s ({cpu:.2f} s of CPU)")


if __name__ == "__main__":
    main()
