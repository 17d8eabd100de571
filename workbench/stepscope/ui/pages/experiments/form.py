"""Starting an experiment: any grid of settings, or the built-in comparison of caches."""

from typing import Any, NoReturn

import streamlit as st

from stepscope.config import RunConfig
from stepscope.config.groups import ModelSettings
from stepscope.errors import InputError
from stepscope.experiments.control import start, static_against_dynamic
from stepscope.experiments.plan import DEFAULT, VARIABLE_SETTINGS, Plan, split_values
from stepscope.formatting import format_count
from stepscope.store import open_store
from stepscope.ui.widgets.form.settings import FIRST_PROMPT, run_form
from stepscope.ui.widgets.links import open_page
from stepscope.ui.widgets.text import input_errors_shown, literal

_SUGGESTED = {
    "cache": "static, dynamic",
    "batching": "static, continuous",
    "pressure": "evict, reserve",
    "dtype": "float32, bfloat16",
    "attention": "sdpa, triton",
    "max_batch": "1, 2, 4, 8",
    "block_size": "16, 64, 256",
    "step_tokens": "64, 256, 1024",
    "concurrency": "1, 2, 4, 8",
    "speculate": "none, ngram, lookahead",
}


def runs_on_gpu(device: str | None) -> bool:
    return device != "cpu" and any(worker.gpus for worker in open_store().workers.alive())


def open_experiment(plan: Plan) -> NoReturn:
    open_page("experiments", id=start(open_store(), plan))


def static_against_dynamic_button(values: dict[str, Any]) -> None:
    """The experiment takes its model and device from the settings in `values`."""
    if st.button(
        "Compare static and dynamic",
        icon=":material/compare_arrows:",
        help="Runs eight built-in requests on this model with the static and the dynamic (paged) "
        "KV cache, in the same memory, five times over. It takes about a minute on a CPU.",
    ):
        model = {name: values[name] for name in ModelSettings.model_fields if name in values}
        with input_errors_shown():
            open_experiment(static_against_dynamic(model))


def experiment_form() -> dict[str, Any]:
    """Show the form, and return the settings that the runs would share."""
    base = run_form(RunConfig(prompts=(FIRST_PROMPT,)), key="experiment")
    names_column, repeats_column = st.columns([4, 1])
    names = names_column.multiselect(
        "Settings to vary", VARIABLE_SETTINGS, ["cache"], select_all=False, key="vary"
    )
    repeats = repeats_column.number_input("Repeats", min_value=1, value=5)
    texts = {name: _values_field(name) for name in names}
    warmup = st.checkbox("Warm up: run each combination once first, uncounted", True)
    with input_errors_shown():
        vary = {name: split_values(text) for name, text in texts.items()}
        plan = Plan.parse({"base": base, "vary": vary, "repeats": repeats, "warmup": warmup})
        _offer_start(plan)
    return base


def _values_field(name: str) -> str:
    field = RunConfig.model_fields[name]
    return st.text_input(
        literal(f"Values of {name}"),
        "off, on" if field.annotation is bool else _SUGGESTED.get(name, ""),
        placeholder=f'With commas between; "quote" a value that has one; {DEFAULT} leaves it unset',
        help=literal(field.description or ""),
        key=f"vary.{name}",
    )


def _offer_start(plan: Plan) -> None:
    combinations = plan.combinations()
    invalid = [combination for combination in combinations if combination.error]
    if len(invalid) == len(combinations):
        raise InputError(invalid[0].error)
    if invalid:
        skipped = f"{format_count(len(invalid), 'combination')} will be skipped."
        st.warning(literal(f"{skipped} {invalid[0].label}: {invalid[0].error}"))
    runs = (len(combinations) - len(invalid)) * (plan.repeats + plan.warmup)
    if st.button(
        f"Start {format_count(runs, 'run')}", type="primary", icon=":material/play_arrow:"
    ):
        open_experiment(plan)
