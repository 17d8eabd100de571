"""The settings of a run: model, input and cache in view, and all the others folded away."""

from collections.abc import Collection
from typing import Any, get_args

import streamlit as st

from stepscope.config import SOURCES, RunConfig
from stepscope.models.shape import SHAPES
from stepscope.setting_groups import FIRST_RUN_MODEL, SETTING_GROUPS, CacheKind
from stepscope.store import open_store
from stepscope.ui.setting_fields import default_of, setting_field, widget_options
from stepscope.ui.workload_picker import choose_workload
from stepscope.workloads.builtin import with_builtin_settings

FIRST_PROMPT = "Explain in a few sentences why the sky is blue."
ARRIVAL_SETTINGS = ("limit", "turns", "rate", "concurrency", "time_scale")
DYNAMIC_ONLY = ("block_size", "prefix_cache", "warm_prefix", "pressure", "reserve_fraction")
FIELDS_IN_A_ROW = 3
RECENT_RUNS_FOR_MODELS = 50


def run_form(initial: RunConfig | None, key: str) -> dict[str, Any]:
    """Draw the form, and return values for `RunConfig.parse`."""
    start = {name: default_of(name) for name in RunConfig.model_fields} | dict(initial or {})
    start["random_weights"] &= start["model"] not in SHAPES  # it must not outlast the shape
    model_column, cache_column = st.columns([3, 2])
    with model_column:
        values = model_field(start["model"], key)
    with cache_column:
        values["cache"] = _cache(start["cache"], key)
    entered, suggested = _input(initial, key)
    values |= entered
    unused = () if values["cache"] == "dynamic" else DYNAMIC_ONLY
    with st.expander("More settings", icon=":material/tune:"):
        return _other_settings(start | suggested, values, unused, key) | values


def model_field(initial: str, key: str) -> dict[str, Any]:
    recent = [
        run.config["model"] for run in open_store().runs(limit=RECENT_RUNS_FOR_MODELS) if run.setup
    ]
    models = list(dict.fromkeys([initial, FIRST_RUN_MODEL, *sorted(recent), *SHAPES]))
    hint = "Choose one, or type a hub id or the path of a folder and press Enter."
    options: dict[str, Any] = widget_options("model", initial, key) | {"help": hint}
    chosen = st.selectbox(
        "Model",
        models,
        format_func=lambda name: f"{name} (random weights)" if name in SHAPES else name,
        accept_new_options=True,
        **options,
    )
    model = (chosen or "").strip()
    return {"model": model, "random_weights": True} if model in SHAPES else {"model": model}


def _cache(initial: str, key: str) -> Any:
    return st.segmented_control(
        "Cache",
        get_args(CacheKind),
        default=initial,
        required=True,
        width="stretch",
        **widget_options("cache", initial, key),
    )


def _input(initial: RunConfig | None, key: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that were entered here, and initial values that suit them for the others."""
    nothing = {name: default_of(name) for name in SOURCES}
    typed = initial is None or len(initial.prompts) == 1
    kinds = ["Prompt", "Workload"] if typed else ["Same requests", "Prompt", "Workload"]
    kind = st.segmented_control(
        "Input",
        kinds,
        default=kinds[0],
        required=True,
        label_visibility="collapsed",
        key=f"{key}.input",
        persist_state="session",
    )
    if kind == "Workload":
        entered, suggested = _workload(initial, key)
        return nothing | entered, suggested
    if kind == "Same requests":
        return {name: getattr(initial, name) for name in SOURCES}, {}
    first = initial.prompts[0] if initial and initial.prompts else FIRST_PROMPT
    prompt = st.text_area(
        "Prompt",
        first,
        height=130,
        label_visibility="collapsed",
        **widget_options("prompts", first, key),
    )
    # A follow-up can reuse the history only if this turn leaves it in the prefix cache.
    return nothing | {"prompts": [prompt]}, {} if initial else {"prefix_cache": True}


def _workload(initial: RunConfig | None, key: str) -> tuple[dict[str, Any], dict[str, Any]]:
    before = initial.workload if initial else None
    entered: dict[str, Any] = {"workload": choose_workload(f"{key}.workload", before)}
    as_before = initial and entered["workload"] == before
    suggested = dict(initial or {}) if as_before else with_builtin_settings(entered)
    names = (*ARRIVAL_SETTINGS, "clip")
    for name, column in zip(
        names, st.columns(len(names), vertical_alignment="bottom"), strict=True
    ):
        with column:
            entered[name] = setting_field(name, suggested.get(name, default_of(name)), key)
    return entered, suggested


def _other_settings(
    start: dict[str, Any], shown: Collection[str], unused: Collection[str], key: str
) -> dict[str, Any]:
    values = {}
    tabs = st.tabs([str(group.__doc__) for group in SETTING_GROUPS])
    for group, tab in zip(SETTING_GROUPS, tabs, strict=True):
        names = [name for name in group.model_fields if name not in shown]
        names.sort(key=lambda name: name != "speculate")  # the rest of its group depend on it
        switches = [name for name in names if group.model_fields[name].annotation is bool]
        for index, name in enumerate(name for name in names if name not in switches):
            if index % FIELDS_IN_A_ROW == 0:
                row = tab.columns(FIELDS_IN_A_ROW)
            with row[index % FIELDS_IN_A_ROW]:
                values[name] = setting_field(name, start[name], key, name in unused)
        with tab.container(horizontal=True, gap="medium"):
            for name in switches:
                values[name] = setting_field(name, start[name], key, name in unused)
    return values
