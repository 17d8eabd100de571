"""RunConfig: the one description of a run behind the flags, the form, the store and Python."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Self

from pydantic import model_validator

from stepscope.config.groups import (
    ENGINE_SETTINGS,
    FIRST_RUN_MODEL,
    MAX_PROFILED_STEPS,
    MAX_RANKS,
    MODEL_DEFAULTS,
    TORCHRUN,
    CacheSettings,
    ExecutionSettings,
    InputSettings,
    LabelSettings,
    MirrorSettings,
    ModelSettings,
    RepeatSettings,
    SchedulingSettings,
    ServingSettings,
    ShardingSettings,
    SpeculationSettings,
)
from stepscope.config.plugins import allow, plugins_in
from stepscope.config.presets import with_builtin_settings
from stepscope.config.remote import ImportSettings, RemoteSettings, is_url_given
from stepscope.config.requests.chat import PLAIN_CHAT, ChatSettings
from stepscope.config.requests.json_values import with_files_read
from stepscope.config.requests.output import OutputSettings
from stepscope.config.simulation import SimulationSettings
from stepscope.config.slo import SloSettings

SOURCES = ("prompts", "requests", "workload", "served", "imported")


class RunConfig(
    LabelSettings,
    MirrorSettings,
    RepeatSettings,
    ServingSettings,
    SimulationSettings,
    SloSettings,
    ShardingSettings,
    ExecutionSettings,
    SpeculationSettings,
    SchedulingSettings,
    CacheSettings,
    OutputSettings,
    InputSettings,
    ModelSettings,
    ImportSettings,  # these two are validated first, since the model depends on them
    RemoteSettings,
):
    """Every setting of a run. Settings that rule each other out are refused here."""

    def __new__(cls, **settings: Any) -> Self:
        """`RunConfig(policy=...)` allows a plugin. `parse`, which reads stored runs, does not."""
        allow(settings)  # pydantic would call an __init__ from `parse` too
        return super().__new__(cls)

    def changed(self, **changes: Any) -> Self:
        """A validated copy with some settings replaced. A plugin that is new in it is allowed."""
        plugins = plugins_in(changes).items()
        allow({name: plugin for name, plugin in plugins if plugin != getattr(self, name)})
        return self.parse(with_changes(dict(self), changes))

    @property
    def host_device(self) -> str:
        """The device that the run takes on this machine."""
        return "cpu" if self.simulate or self.url else self.device

    @property
    def output(self) -> OutputSettings:
        """The output settings of a request that has none of its own."""
        values = {name: getattr(self, name) for name in OutputSettings.model_fields}
        return OutputSettings.parse(values)

    @model_validator(mode="before")
    @classmethod
    def _add_implied_settings(cls, given: Any) -> Any:
        is_mapping = isinstance(given, Mapping)
        return with_files_read(with_implied_settings(given)) if is_mapping else given

    @model_validator(mode="after")
    def _check_remote(self) -> Self:
        for name in ENGINE_SETTINGS if self.url else ():
            if getattr(self, name) != RunConfig.model_fields[name].default:
                raise ValueError(
                    f"{name} is for our own engine, and with url the server's engine answers. "
                    f"Drop {name}, or url."
                )
        return self

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if not (self.model.strip() or self.url):
            raise ValueError(f"The model is empty. Give a folder or a hub id: {FIRST_RUN_MODEL}.")
        if not re.fullmatch(rf"auto|cpu|cuda(:\d+)?|{TORCHRUN}", self.device):
            raise ValueError(
                f"There is no device {self.device!r}. Use auto, cpu, cuda, cuda:N or {TORCHRUN}."
            )
        if self.device == TORCHRUN and (self.served or self.ranks == 1):
            raise ValueError(
                "A server runs on one machine, so its device cannot be torchrun. Use another."
                if self.served
                else "The device torchrun is for sharded runs. Set tp, pp or ep to fit its ranks."
            )
        return self

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        sources = [name for name in SOURCES if getattr(self, name)]
        if not sources:
            raise ValueError("There is nothing to run. Give a prompt or a workload.")
        if len(sources) > 1:
            raise ValueError(f"Both {sources[0]} and {sources[1]} are given. Keep one of them.")
        if not all(self.prompts):
            raise ValueError("The prompt is empty. Write something for the model to answer.")
        if self.raw and self.system is not None:
            raise ValueError("A system message needs the chat template. Drop raw or system.")
        for name in ChatSettings.model_fields if self.raw else ():
            if getattr(self, name) != getattr(PLAIN_CHAT, name):
                raise ValueError(f"{name} needs the chat template. Drop raw or {name}.")
        if self.prompts:
            self.check_tool_choice()
        if self.image and self.clip:
            raise ValueError("clip could cut an image in two. Drop clip, or image.")
        return self

    @model_validator(mode="after")
    def _check_cache(self) -> Self:
        if self.kv_tokens and self.kv_memory:
            raise ValueError("kv_tokens and kv_memory both set the capacity. Keep one of them.")
        if self.cache != "dynamic" and (self.prefix_cache or self.pressure != "evict"):
            setting = "prefix_cache" if self.prefix_cache else "pressure"
            raise ValueError(
                f"{setting} is for the dynamic cache only, and cache is {self.cache}. "
                f"Drop {setting}, or use the dynamic cache."
            )
        if self.warm_prefix and not self.prefix_cache:
            raise ValueError("warm_prefix needs prefix_cache. Turn that on too.")
        return self

    @model_validator(mode="after")
    def _check_speculation(self) -> Self:
        if self.speculate and self.cache == "none":
            raise ValueError("speculate needs a cache, and cache is none. Use dynamic or static.")
        for kind, setting in (("draft", "draft_model"), ("medusa", "medusa_heads")):
            if self.speculate == kind and not getattr(self, setting):
                raise ValueError(f"speculate {kind} needs {setting}. Give a folder or a hub id.")
        return self

    @model_validator(mode="after")
    def _check_sharding(self) -> Self:
        if self.sp and self.tp == 1:
            raise ValueError("sp splits the tokens between tp's ranks, and tp is 1. Raise tp.")
        if self.ranks > MAX_RANKS:
            raise ValueError(f"tp, pp and ep make {self.ranks:,} ranks. The limit is {MAX_RANKS}.")
        if self.ranks > 1 and self.warm_prefix:
            raise ValueError("warm_prefix works on one rank only. Drop it, or tp, pp and ep.")
        return self

    @model_validator(mode="after")
    def _check_replicas(self) -> Self:
        if self.replicas > 1 and not self.simulate:
            raise ValueError("replicas are simulated only. Set simulate too, or drop replicas.")
        if self.replicas > 1 and self.route == "prefix" and not self.prefix_cache:
            raise ValueError("route prefix needs prefix_cache. Turn that on too.")
        return self

    @model_validator(mode="after")
    def _check_serving(self) -> Self:
        if self.private and not self.served:
            raise ValueError("private is for `stepscope serve` only. Drop it.")
        texts = {name: getattr(self, name) for name in ("system", "stop", "json_schema", "tools")}
        variables = (self.chat_template_kwargs or {}).values()
        texts["chat_template_kwargs"] = not all(isinstance(v, int | float) for v in variables)
        for name, has_text in texts.items():
            if self.private and has_text:
                raise ValueError(
                    f"{name} would be recorded, and private is on. Let clients send it."
                )
        if self.served and self.image:
            raise ValueError("A server's images come from its clients. Drop image.")
        return self

    @model_validator(mode="after")
    def _check_profile(self) -> Self:
        if self.profile:
            first, end = self.profile
            if first < 0 or not 0 < end - first <= MAX_PROFILED_STEPS:
                raise ValueError(
                    f"profile {first}:{end} must cover 1 to {MAX_PROFILED_STEPS} steps. "
                    "10:14 is steps 10 to 13."
                )
        return self


def with_implied_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, on top of what its built-in workload, its url and being served imply."""
    settings = with_builtin_settings(given)
    if given.get("served") and "temperature" not in given:
        settings["model_defaults"] = [name for name in MODEL_DEFAULTS if name not in given]
    if not is_url_given(given.get("url")):
        return settings
    # The empty model stands for the server's first. A preset's max_length goes with its cache.
    return {"model": "", **_without(settings, (*ENGINE_SETTINGS, "max_length")), **given}


def with_changes(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """To give a url confirms it, and leaves the settings of our own engine behind."""
    if "url" in changes:
        stale = ["url_unconfirmed", *(ENGINE_SETTINGS if is_url_given(changes["url"]) else ())]
        settings = _without(settings, stale if settings.get("model") else [*stale, "model"])
    return {**settings, **changes}


def _without(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}
