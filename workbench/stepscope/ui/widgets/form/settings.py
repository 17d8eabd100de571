"""The settings of a run: model, input and cache in view, and all the others folded away."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, get_args

import streamlit as st

from stepscope.analysis.comparison.settings import setting_text
from stepscope.config import RunConfig
from stepscope.config.base import Settings
from stepscope.config.combinations import PARALLEL_SIZES, PREFIX_SETTINGS, ruled_out
from stepscope.config.groups import (
    ENGINE_SETTINGS,
    FIRST_RUN_MODEL,
    SETTING_GROUPS,
    CacheKind,
    ModelSettings,
    ShardingSettings,
)
from stepscope.config.plugins import allowed, plugins_in
from stepscope.config.remote import is_url_given
from stepscope.config.run import SOURCES, with_implied_settings
from stepscope.errors import InputError
from stepscope.formatting import one_line
from stepscope.models.loading.configs import find_model_config
from stepscope.models.model_config import ModelConfig
from stepscope.models.shapes import SHAPES
from stepscope.ui.widgets.form.draft import Draft, open_draft
from stepscope.ui.widgets.form.fields import (
    choice_field,
    default_of,
    help_of,
    segments,
    setting_field,
    text_field,
)
from stepscope.ui.widgets.form.images import choose_images
from stepscope.ui.widgets.form.model import model_field, served_model_field, url_field
from stepscope.ui.widgets.form.workload import choose_workload
from stepscope.ui.widgets.text import literal

FIRST_PROMPT = "Explain in a few sentences why the sky is blue."
INPUT_SETTINGS = (*SOURCES, "prompt_column")
ARRIVAL_SETTINGS = ("limit", "turns", "rate", "concurrency", "time_scale")
CAPACITIES = ("kv_tokens", "kv_memory")
FIELDS_IN_A_ROW = 3
TWO_LINES_PX = 48


def run_form(
    draft: Draft, initial: RunConfig | None, unfolded: Sequence[str] = ()
) -> dict[str, Any]:
    """Show the form, and return values for `RunConfig.parse`. `unfolded` names more to show."""
    initial = initial and _without_unnamed_plugins(initial)
    start = {name: default_of(name) for name in RunConfig.model_fields} | dict(initial or {})
    start["random_weights"] &= start["model"] not in SHAPES  # choosing a real model turns it off
    is_remote = is_url_given(draft.entries.get("url", start["url"]))
    model_column, cache_column = st.columns([3, 2])
    with model_column:
        if is_remote:
            values = served_model_field(draft, start["model"] if start["url"] else "")
        else:
            values = model_field(draft, start["model"] or FIRST_RUN_MODEL)
    with cache_column:
        values["cache"] = _cache(draft, start["cache"], disabled=is_remote)
    values |= url_field(draft, start)
    entered, suggested = _input(draft, initial, values["url"])
    values |= entered
    model_config = None if is_remote else _local_model_config(values)
    with st.container():  # always present, or the widgets below would be rebuilt
        values["image"] = choose_images(draft, start["image"], start["repeat_of"], model_config)
    for name, column in zip(unfolded, st.columns(len(unfolded)) if unfolded else (), strict=True):
        with column:
            values[name] = setting_field(
                draft, name, start[name], is_remote and name in ENGINE_SETTINGS
            )
    with st.expander("More settings", icon=":material/tune:"):
        folded = _other_settings(draft, start | suggested, values, model_config)
    _show_folded(draft, folded)
    return folded | values


def _without_unnamed_plugins(config: RunConfig) -> RunConfig:
    """A past run may have used code that this page does not offer."""
    for setting, reference in plugins_in(dict(config)).items():
        if reference not in allowed(setting):
            config = config.changed(**{setting: default_of(setting)})
            st.warning(
                literal(
                    f"That run's {setting} was {reference}, and is left out here. To use it, "
                    f"start the page with: stepscope --{setting} {reference}"
                ),
                icon=":material/warning:",
            )
    return config


def _show_folded(draft: Draft, folded: dict[str, Any]) -> None:
    """Name every folded setting that is not at its default, so that nothing runs unseen."""
    changed = {
        name: value
        for name, value in folded.items()
        if (tuple(value) if isinstance(value, list) else value) != default_of(name)
    }
    listed = ", ".join(f"{k}={one_line(setting_text(k, v), 40)}" for k, v in changed.items())
    text_column, button_column = st.columns([4, 1])
    # A list that grew would move the submit button from under the click that ended an edit.
    with text_column.container(height=TWO_LINES_PX, border=False, key="folded-settings"):
        st.caption(literal(f"Among them: {listed}." if listed else "All are at their defaults."))
    with button_column.container(horizontal_alignment="right"):
        st.button(
            "Undo my changes",
            type="tertiary",
            disabled=draft.entries.keys().isdisjoint(folded),
            on_click=_undo,
            args=[draft.name, list(folded)],
        )


def _undo(form: str, names: list[str]) -> None:
    open_draft(form).forget(*names)


def without_unsupported_prefix_cache(config: RunConfig) -> RunConfig:
    """Turn a recurrent model's prefix cache off, which the form cannot do before a download."""
    if config.prefix_cache:
        # If the hub fails, the run meets the same fault and records it.
        with suppress(InputError), st.spinner("Reading the model's config"):
            model_config = find_model_config(config, download=True)
            if model_config and model_config.is_recurrent:
                return config.changed(**dict.fromkeys(PREFIX_SETTINGS, False))
    return config


def _local_model_config(values: dict[str, Any]) -> ModelConfig | None:
    """None for a model that is not downloaded, or is faulty, which the preview reports."""
    try:
        model = {name: values[name] for name in ModelSettings.model_fields if name in values}
        return find_model_config(ModelSettings.parse(model), download=False)
    except InputError:
        return None


def _cache(draft: Draft, initial: str, disabled: bool) -> str:
    if disabled:
        draft, initial = Draft(f"{draft.name}.disabled"), default_of("cache")
    return choice_field(
        draft,
        "cache",
        "Cache",
        get_args(CacheKind),
        initial,
        lambda kind: "dynamic (paged)" if kind == "dynamic" else kind,
        segments,
        width="stretch",
        help=help_of("cache"),
        disabled=disabled,
    )


def input_field(draft: Draft, kinds: list[str]) -> str:
    return choice_field(
        draft, "input", "Input", kinds, kinds[0], widget=segments, label_visibility="collapsed"
    )


def _input(
    draft: Draft, initial: RunConfig | None, url: str | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that were entered here, and suggestions that suit them for the others."""
    defaults = {name: default_of(name) for name in INPUT_SETTINGS}
    typed = initial is None or len(initial.prompts) == 1
    kind = input_field(draft, ["Same requests"] * (not typed) + ["Prompt", "Workload"])
    if kind == "Workload":
        entered, suggested = _workload(draft, initial, url)
        return defaults | entered, suggested
    if kind == "Same requests":
        return {name: getattr(initial, name) for name in INPUT_SETTINGS}, {}
    first = initial.prompts[0] if initial and initial.prompts else FIRST_PROMPT
    prompt = text_field(draft, "prompt", "Prompt", first, height=130, label_visibility="collapsed")
    # A follow-up can reuse the history only if this turn leaves it in the prefix cache.
    return defaults | {"prompts": [prompt]}, {} if initial else {"prefix_cache": True}


def _workload(
    draft: Draft, initial: RunConfig | None, url: str | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    entered = choose_workload(draft, initial)
    as_before = initial and entered["workload"] == initial.workload
    capacity = {name: draft.entries[name] for name in CAPACITIES if draft.entries.get(name)}
    implied = with_implied_settings(entered | capacity | {"url": url})
    suggested = dict(initial or {}) if as_before else implied
    suggested = {name: value for name, value in suggested.items() if name not in capacity}
    names = (*ARRIVAL_SETTINGS, "clip")
    for name, column in zip(
        names, st.columns(len(names), vertical_alignment="bottom"), strict=True
    ):
        with column:
            entered[name] = setting_field(draft, name, suggested.get(name, default_of(name)))
    return entered, suggested


def _other_settings(
    draft: Draft, start: dict[str, Any], shown: dict[str, Any], model_config: ModelConfig | None
) -> dict[str, Any]:
    titles = [str(group.__doc__) for group in SETTING_GROUPS]
    tabs = dict(zip(SETTING_GROUPS, st.tabs(titles), strict=True))
    with tabs.pop(ShardingSettings):  # first, since the sizes rule other settings out
        values = _group_fields(
            draft, ShardingSettings, start, shown, ENGINE_SETTINGS if shown["url"] else ()
        )
        st.caption(_about_sharding(model_config))
    unused = ruled_out(shown | values, model_config)
    for group, tab in tabs.items():
        with tab:
            values |= _group_fields(draft, group, start, shown, unused)
    return values


def _about_sharding(model_config: ModelConfig | None) -> str:
    if model_config and (obstacle := model_config.why_unshardable):
        return f"This model cannot be sharded: {obstacle}."
    ranks = "The run takes tp × pp × ep ranks: a GPU for each, or on a CPU a process."
    if model_config is None:
        return ranks
    shards = model_config.shardings()
    sizes = (
        f"{name} {', '.join(map(str, sorted({getattr(shard, name) for shard in shards})))}"
        for name in PARALLEL_SIZES
    )
    return f"{ranks} Sizes that divide this model: {'; '.join(sizes)}."


def _group_fields(
    draft: Draft,
    group: type[Settings],
    start: dict[str, Any],
    shown: Collection[str],
    unused: Collection[str],
) -> dict[str, Any]:
    values = {}
    names = [name for name in group.model_fields if name not in shown]
    names.sort(key=lambda name: name not in ("speculate", "policy"))  # others depend on them
    switches = [name for name in names if group.model_fields[name].annotation is bool]
    for index, name in enumerate(name for name in names if name not in switches):
        if index % FIELDS_IN_A_ROW == 0:
            row = st.columns(FIELDS_IN_A_ROW)
        with row[index % FIELDS_IN_A_ROW]:
            values[name] = setting_field(draft, name, start[name], name in unused)
    with st.container(horizontal=True, gap="medium"):
        for name in switches:
            values[name] = setting_field(draft, name, start[name], name in unused)
    return values
