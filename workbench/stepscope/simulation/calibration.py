"""A profile from recorded runs, and the runs that cover every shape of step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from stepscope.config import RunConfig
from stepscope.config.groups import DType
from stepscope.config.simulation import unpriced_setting
from stepscope.config.stored import known_config
from stepscope.errors import InputError
from stepscope.models.loading.verdict import inspect_model
from stepscope.simulation.fitting import MIN_STEPS, TimedStep, fit_costs
from stepscope.simulation.profile import Calibration, Profile
from stepscope.simulation.throttling import RecentLoad
from stepscope.simulation.work import ModelWork, step_work
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.reader import Int32s, RunReader
from stepscope_storage.run_file.rows import RunSetup, StepRow
from stepscope_storage.store import Store

CPU_SHRINKS_BY = 8


def measure(
    model: dict[str, Any], on_gpu: bool, execute: Callable[[RunConfig], RunInfo]
) -> list[RunInfo]:
    """`model` has the model's settings. A CPU gets smaller sizes, so that it takes minutes."""
    shrink, rng = 1 if on_gpu else CPU_SHRINKS_BY, np.random.default_rng(0)

    def run(
        name: str, arrivals_s: Sequence[float], prompts: tuple[int, int], output: int, **more: int
    ) -> RunInfo:
        lengths = rng.permutation(np.geomspace(*prompts, len(arrivals_s))) / shrink
        requests = [
            {
                "prompt_length": max(int(length), 2),
                "output_length": int(rng.integers(2, output)),
                "arrival_s": arrival_s,
            }
            for length, arrival_s in zip(lengths, arrivals_s, strict=True)
        ]
        labels = {"name": f"Calibration: {name}", "tag": ["calibration"]}
        return execute(
            RunConfig.parse(model | labels | more | {"requests": requests, "clip": True})
        )

    batch, chat = 256 // shrink, ((64, 4096), 512 // shrink)
    full = run("a full batch that drains", [0] * batch, *chat)
    # A GPU's clock falls with the power that it draws, so steps are timed in traffic of every load.
    # The rate rises evenly from nothing to about 1.7 times the full batch's.
    assert full.summary
    rising = 1.75 * full.summary["duration_s"] * np.sqrt(np.sort(rng.uniform(size=3 * batch // 2)))
    chunks = {"step_tokens": 256 // shrink, "concurrency": 32 // shrink}
    return [
        full,
        run("rising traffic", (rising - rising[0]).tolist(), *chat, max_batch=batch),
        run("short chunks", [0] * (48 // shrink), (256, 4096), 128 // shrink, **chunks),
        run("long contexts", [0] * 5, (8192, 32_768), 64, concurrency=3),
        run(
            "short chunks of long contexts", [0] * 2, (8192, 16_384), 64, step_tokens=512 // shrink
        ),
        run("a light load", [0] * 24, (8, 512), 32, concurrency=2),
    ]


def fit_profile(store: Store, runs: Sequence[RunInfo], before: Profile | None = None) -> Profile:
    """Runs of one model are fitted together. `before` keeps its other models."""
    by_model: dict[ModelWork, list[RunInfo]] = defaultdict(list)
    for run in runs:
        by_model[_model_of(run)].append(run)
    devices = [str(run.environment.get("device_name")) for run in runs]
    refuse_two_devices(devices, before)
    kept = [each for each in before.calibrations if each.model not in by_model] if before else []
    fitted = [_calibrate(store, model, own) for model, own in by_model.items()]

    setup, last = _setup_of(runs[0]), store.reader(runs[0].id).last_step()
    assert last
    held = setup.weight_bytes + last.kv_capacity_tokens * setup.kv_bytes_per_token
    held += setup.max_batch * setup.state_bytes_per_slot
    return Profile(
        device_name=devices[0],
        is_gpu=setup.device != "cpu",
        memory_bytes=last.memory_bytes + last.memory_free_bytes,
        overhead_bytes=max(last.memory_bytes - held, 0),
        bandwidth_bytes_per_s=setup.bandwidth_bytes_per_s,
        calibrations=(*kept, *fitted),
    )


def refuse_two_devices(devices: Sequence[str], before: Profile | None) -> None:
    if len(names := sorted({*devices, before.device_name} if before else set(devices))) > 1:
        raise InputError(f"A profile is of one device, and these are two: {names[0]}; {names[1]}.")


def _setup_of(run: RunInfo) -> RunSetup:
    if not (run.ended and run.setup and (run.summary or {}).get("steps")):
        raise InputError(f"Run {run.id} has no steps to fit, or has not ended. Leave it out.")
    return run.setup


def _model_of(run: RunInfo) -> ModelWork:
    setup, config = _setup_of(run), known_config(run)
    plain = config.model_copy(update={"profile": None, "warm_prefix": False, "served": False})
    apart = {"simulate": config.simulate, "tp, pp or ep": config.ranks > 1}
    if setting := next(filter(apart.get, apart), unpriced_setting(plain)):
        raise InputError(
            f"Run {run.id} has {setting} set, so its steps are no guide. Leave it out."
        )
    verdict = inspect_model(config, download=True)
    if not (verdict and verdict.model_config):
        raise InputError(f"The model of run {run.id} cannot be read. {verdict and verdict.problem}")
    return ModelWork.of(verdict.model_config, cast(DType, setup.dtype), config.kv_dtype)


def _calibrate(store: Store, model: ModelWork, runs: list[RunInfo]) -> Calibration:
    steps, longest = list[TimedStep](), 0
    for run in runs:
        reader = store.reader(run.id)
        spans = reader.spans()
        steps += _timed_steps(reader, spans, _setup_of(run), model)
        longest = max(longest, int(spans[:, 2:].sum(1).max()))
    config = known_config(runs[0])
    name, prefills = _name(config), sum(step.work.has_prefill for step in steps)
    if len(steps) < MIN_STEPS or prefills in (0, len(steps)):
        raise InputError(
            f"The runs of {name} have {len(steps):,} usable steps, {prefills:,} of them with a "
            f"prefill. A fit needs {MIN_STEPS}, of both kinds. Give more runs, or none."
        )
    costs, error = fit_costs(steps)
    return Calibration(
        name=name,
        model=model,
        random_weights=config.random_weights,
        costs=costs,
        max_batch=max(step.work.requests for step in steps),
        max_length=longest,
        error=error,
    )


def _name(config: RunConfig) -> str:
    weights = f" in {config.quantize}" if config.quantize else ""
    return config.model + weights + " with an FP8 KV cache" * bool(config.kv_dtype)


def _timed_steps(
    reader: RunReader, spans: Int32s, setup: RunSetup, model: ModelWork
) -> Iterator[TimedStep]:
    rows, load = list(map(StepRow._make, reader.steps().itertuples(index=False))), RecentLoad()
    max_step_tokens = min(setup.step_tokens, setup.max_batch * setup.max_length)
    largest = (setup.max_batch, max_step_tokens) if setup.graphs else None
    spans = spans[spans[:, -1] > 0]
    for own in np.split(spans, np.flatnonzero(np.diff(spans[:, 0])) + 1):
        (step, *_), _, starts, counts = own.T.tolist()
        row, work = rows[step], step_work(model, starts, counts, largest)
        start_s = row.time_s - row.step_ms / 1000
        if not (row.compiled or row.profiled):
            yield TimedStep(work, row.step_ms, load.before(start_s))
        if setup.device != "cpu":
            load.add(start_s, row.step_ms, work.tflop(model))
