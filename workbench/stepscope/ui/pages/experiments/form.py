"""Starting an experiment: any grid of settings, or the built-in comparison of caches."""

from functools import partial
from typing import Any, NoReturn

import streamlit as st

from stepscope.config import RunConfig
from stepscope.config.groups import LabelSettings, ModelSettings
from stepscope.errors import InputError
from stepscope.experiments.control import start, static_against_dynamic
from stepscope.experiments.plan import DEFAULT, VARIABLE_SETTINGS, Plan, setting_values
from stepscope.formatting import format_count
from stepscope.store import open_store
from stepscope.ui.widgets.address import start_and_open
from stepscope.ui.widgets.form.draft import Draft, open_draft
from stepscope.ui.widgets.form.fields import check_field, help_of, submit_button, text_field
from stepscope.ui.widgets.form.settings import FIRST_PROMPT, run_form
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
    start_and_open("experiments", partial(start, open_store(), plan))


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
    draft = open_draft("experiment")
    base = run_form(draft, RunConfig(prompts=(FIRST_PROMPT,)))
    names_column, repeats_column = st.columns([4, 1])
    names, key = draft.field("vary", ["concurrency" if base["url"] else "cache"])
    names_column.multiselect(
        "Settings to vary", VARIABLE_SETTINGS, names, select_all=False, key=key
    )
    with repeats_column:
        repeats = text_field(draft, "repeats", "Repeats", "5")
    texts = {name: _values_field(draft, name) for name in names}
    label = "Warm up: run each combination once first, uncounted"
    warmup = check_field(draft, "warmup", label, True)
    # Always there, with one label: a button that changed under a click would lose it.
    with st.container(horizontal=True, vertical_alignment="center"):
        submit_button(draft, "Start")
        size = st.empty()
    with draft.submission() as submitted:
        vary = {name: setting_values(name, text) for name, text in texts.items()}
        plan = Plan.parse({"base": base, "vary": vary, "repeats": repeats, "warmup": warmup})
        size.caption(format_count(_valid_runs(plan), "run"))
        if submitted:
            begin = partial(start, open_store(), plan)
            start_and_open("experiments", draft.spending(begin, *LabelSettings.model_fields))
    return base


def _values_field(draft: Draft, name: str) -> str:
    is_switch = RunConfig.model_fields[name].annotation is bool
    return text_field(
        draft,
        f"vary.{name}",
        literal(f"Values of {name}"),
        "off, on" if is_switch else _SUGGESTED.get(name, ""),
        placeholder=f'With commas between; "quote" a value that has one; {DEFAULT} leaves it unset',
        help=help_of(name),
    )


def _valid_runs(plan: Plan) -> int:
    """Warns of the combinations that cannot run."""
    combinations = plan.combinations()
    invalid = [combination for combination in combinations if combination.error]
    if len(invalid) == len(combinations):
        raise InputError(invalid[0].error)
    if invalid:
        skipped = f"{format_count(len(invalid), 'combination')} will be skipped."
        st.warning(literal(f"{skipped} {invalid[0].label}: {invalid[0].error}"))
    return (len(combinations) - len(invalid)) * (plan.repeats + plan.warmup)
