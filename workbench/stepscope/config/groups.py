"""Every setting of a run, in groups. A group's docstring is its title in the help and the form."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
)

from stepscope.config.base import Settings
from stepscope.config.medusa_choices import choices_text, parse_choices
from stepscope.config.plugins import Reference, choice_or_reference
from stepscope.config.presets import PRESETS
from stepscope.config.remote import RemoteSettings
from stepscope.config.requests.chat import MAX_IMAGES, ChatSettings
from stepscope.config.requests.json_values import JSON_SETTINGS
from stepscope.config.requests.output import (
    MAX_TREE_NODES,
    LookaheadSettings,
    PrioritySettings,
    SamplingSettings,
    Texts,
    listed,
)
from stepscope.config.requests.spec import RequestSpec
from stepscope.config.simulation import SimulationSettings
from stepscope.config.slo import SloSettings
from stepscope_storage.catalog.labels import clean_tags
from stepscope_storage.catalog.records import ID_PATTERN

FIRST_RUN_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# An eager step adds up to 5 MB of JSON to a trace.
MAX_PROFILED_STEPS = 50
MAX_RANKS = 256
TORCHRUN = "torchrun"
MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")

AttentionKind = Literal["auto", "triton", "sdpa"]
CacheKind = Literal["dynamic", "static", "none"]
ClipSide = Literal["end", "start"]
DrafterKind = Literal["lookahead", "medusa", "ngram", "draft"]
DType = Literal["float32", "bfloat16", "float16"]
PathText = Annotated[str, BeforeValidator(str)]
PolicyKind = Literal["fifo", "shortest-first", "priority"]


def _step_window(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if window := re.fullmatch(r"(\d+):(\d+)", value):
        return window.groups()
    raise ValueError(f"profile cannot be {value!r}. Write FIRST:END; 10:14 is steps 10 to 13.")


def _check_size_text(value: Any) -> Any:
    """ByteSize ignores what follows the first odd character: it takes 1,5GiB for one byte."""
    if isinstance(value, str) and not re.fullmatch(r"(\d*\.)?\d[\d_]*\s*[A-Za-z]*", value.strip()):
        raise ValueError(f"kv_memory cannot be {value!r}. Write it like 512MiB or 1.5GiB.")
    return value


def _absolute_if_path(name: str) -> str:
    """A file or folder gets its full path: a worker, or a repeat of a run, may start elsewhere."""
    path = os.path.expanduser(name)  # noqa: PTH111 (Path's raises for an unknown user)
    return str(Path(path).absolute()) if name not in PRESETS and os.access(path, os.F_OK) else name


NameOrPath = Annotated[PathText, AfterValidator(_absolute_if_path)]


def _model_name(name: str, info: ValidationInfo) -> str:
    """Another engine's name for its model is no path here, whatever files there are."""
    return name if info.data.get("url") or info.data.get("imported") else _absolute_if_path(name)


def _canonical_choices(value: Any) -> str:
    return choices_text(parse_choices(value))


OFF_BY_DEFAULT = ("quantize", "speculate", "url", "imported", *JSON_SETTINGS)
"""Unset, these are "none". Other settings are then chosen for the user."""


def _unset_if_none(value: Any) -> Any:
    return None if value == "none" else value


def _or_plugin(setting: str, built_in: Any) -> BeforeValidator:
    return BeforeValidator(choice_or_reference(setting, get_args(built_in)))


class ModelSettings(Settings):
    """Model"""

    model: Annotated[PathText, AfterValidator(_model_name)] = Field(
        FIRST_RUN_MODEL,
        description="A hub id (OWNER/NAME or OWNER/NAME@REVISION), a folder or, with random "
        "weights, a built-in shape.",
    )
    random_weights: bool = Field(
        False, description="Download no weights: speed and memory are real, the text is noise."
    )
    device: str = Field(
        "auto", description="auto, cpu, cuda, cuda:N, or torchrun for a worker on several machines."
    )
    dtype: DType | None = Field(
        None,
        description="Number format (default: float32 on a CPU, bfloat16 on a GPU, float16 "
        "on one before Ampere).",
    )
    quantize: Annotated[Literal["fp8", "int4"] | None, BeforeValidator(_unset_if_none)] = Field(
        None,
        description="Quantize the layers' weights while loading. A checkpoint that is already "
        "quantized needs no setting.",
    )


class InputSettings(Settings):
    """Input"""

    prompts: Texts = Field((), description="Prompts, each a request of its own.")
    requests: tuple[RequestSpec, ...] = Field((), description="Requests given in full.")
    image: Annotated[tuple[NameOrPath, ...], BeforeValidator(listed)] = Field(
        (), max_length=MAX_IMAGES, description="An image file to show with every prompt."
    )
    raw: bool = Field(False, description="Use prompts as they are, with no chat template.")
    system: str | None = Field(None, description="A system message for every chat.")
    workload: NameOrPath | None = Field(
        None,
        description="A workload file, a built-in's name, or lengths such as "
        "synthetic:requests=256,input=100-1024,output=100-1024.",
    )
    prompt_column: str | None = Field(
        None,
        description="The column or key of a workload file that holds the prompt; in a table "
        "with no header, its number.",
    )
    limit: PositiveInt | None = Field(None, description="Use only the first N requests.")
    turns: PositiveInt = Field(
        1, description="Turns of each conversation to send, each after the model's own answer."
    )
    clip: bool = Field(False, description="Shorten requests that do not fit; do not reject them.")
    clip_side: ClipSide = Field(
        "end", description="The side that clip cuts from a raw prompt or a chat's last message."
    )
    rate: PositiveFloat | None = Field(None, description="Random arrivals, in requests a second.")
    burstiness: float = Field(
        1.0,
        ge=0.01,
        le=1e6,
        description="With rate, the gamma shape of the intervals, as in vLLM: 1 is Poisson, less "
        "comes in bursts, and more is steadier.",
    )
    concurrency: PositiveInt | None = Field(
        None, description="Most requests in flight; the next is sent when one ends."
    )
    time_scale: float = Field(
        1.0, ge=0, description="Multiply arrival times: 0.5 is twice as fast, 0 all at once."
    )


class CacheSettings(Settings):
    """Cache"""

    cache: CacheKind = Field(
        "dynamic",
        description="dynamic: paged, with blocks on demand. static: a full-length slot for each "
        "request. none: recompute everything for each token.",
    )
    kv_tokens: PositiveInt | None = Field(
        None, description="Capacity in tokens (default: fits the workload and the free memory)."
    )
    kv_memory: Annotated[ByteSize | None, Field(gt=0), BeforeValidator(_check_size_text)] = Field(
        None, description="Capacity in bytes, such as 2GiB."
    )
    kv_dtype: Literal["fp8"] | None = Field(
        None, description="Number format of the KV cache (default: the model's dtype)."
    )
    block_size: PositiveInt = Field(
        16, description="Tokens in a block of the dynamic (paged) cache."
    )
    max_length: PositiveInt | None = Field(
        None,
        description="Most tokens in a prompt and its answer together (default: the least of the "
        "model's limit, the capacity and what the workload needs).",
    )
    prefix_cache: bool = Field(
        False, description="Prefix caching: reuse the blocks of prompts that begin alike."
    )
    warm_prefix: bool = Field(
        False, description="Start with the blocks that the worker's previous run left cached."
    )
    pressure: Literal["evict", "reserve"] = Field(
        "evict",
        description="When the cache is full. evict: preempt a request (under fifo, the newest) "
        "and recompute it later. reserve: pause requests, and keep blocks back so that the oldest "
        "can finish.",
    )
    reserve_fraction: float = Field(
        0.1, ge=0, le=1, description="Fraction of the blocks that the reserve policy keeps back."
    )


class SchedulingSettings(PrioritySettings):
    """Scheduling"""

    policy: Annotated[PolicyKind | Reference, _or_plugin("policy", PolicyKind)] = Field(
        "fifo",
        description="Whom to admit, and whom to preempt: by arrival, by the length of prompt and "
        "answer, by each request's priority, or by your own class.",
    )
    max_batch: PositiveInt = Field(256, description="Most requests running at once.")
    step_tokens: PositiveInt | None = Field(
        None,
        description="Token budget of a step; longer prompts get chunked prefill "
        "(default: 512 on a CPU, 4096 on a GPU).",
    )
    batching: Literal["continuous", "static"] = Field(
        "continuous",
        description="continuous: requests join at any step that has room. "
        "static: the next batch waits for the whole of this one.",
    )


class SpeculationSettings(LookaheadSettings):
    """Speculation"""

    speculate: Annotated[
        DrafterKind | Reference | None,
        _or_plugin("speculate", DrafterKind),
        BeforeValidator(_unset_if_none),
    ] = Field(
        None,
        description="Speculative decoding: draft several tokens a step and verify them. "
        "The output stays the same.",
    )
    auto_speculate: bool = Field(
        False, description="Turn speculation off and on during the run, by whether it pays."
    )
    draft_tokens: int | None = Field(
        None,
        ge=1,
        lt=MAX_TREE_NODES,
        description="Most drafts for a request in a step "
        "(default: 8 for ngram, 4 for draft, the whole tree for medusa).",
    )
    draft_model: NameOrPath | None = Field(
        None, description="A smaller model with the same vocabulary, for the draft drafter."
    )
    medusa_heads: NameOrPath | None = Field(
        None, description="A folder or hub id of Medusa heads, such as train-medusa saves."
    )
    medusa_choices: Annotated[str, BeforeValidator(_canonical_choices)] | None = Field(
        None,
        description="Medusa's tree, as paths of ranks such as [[0],[1],[0,0]] "
        "(default: the heads' own, else a generic one).",
    )


class ExecutionSettings(Settings):
    """Execution"""

    attention: Annotated[AttentionKind | Reference, _or_plugin("attention", AttentionKind)] = Field(
        "auto", description="Attention kernel (auto: Triton on a GPU, torch's SDPA on a CPU)."
    )
    graphs: bool = Field(True, description="On a GPU, replay steps as CUDA graphs.")
    overlap: bool = Field(True, description="On a GPU, launch a step before reading the last.")
    profile: Annotated[tuple[int, int] | None, BeforeValidator(_step_window)] = Field(
        None, description="Steps to trace with torch.profiler: 10:14 is steps 10 to 13."
    )


class ShardingSettings(Settings):
    """Sharding"""

    tp: PositiveInt = Field(
        1, description="Tensor parallelism: split each layer over this many ranks."
    )
    pp: PositiveInt = Field(
        1, description="Pipeline parallelism: split the layers into this many stages."
    )
    ep: PositiveInt = Field(
        1, description="Expert parallelism: split the experts over this many ranks."
    )
    sp: bool = Field(
        False, description="Sequence parallelism: with tp, split the tokens between matmuls."
    )

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.ep


class ServingSettings(Settings):
    """Serving"""

    served: bool = Field(False, description="Requests come from clients: `stepscope serve`.")
    model_defaults: tuple[str, ...] = Field(
        (), description="The sampling settings that were not given, and so follow the model's own."
    )
    max_queue: NonNegativeInt = Field(
        1024, description="Most requests that wait beyond a full batch. More are answered with 429."
    )
    private: bool = Field(
        False, description="Record lengths and times, but nothing of the prompts and answers."
    )


class RepeatSettings(Settings):
    """Repeat"""

    repeat_of: str | None = Field(
        None,
        pattern=f"^{ID_PATTERN}$",
        description="Until it begins: the run whose recorded input and starting state it takes.",
    )
    reread: tuple[Literal["workload", "image"], ...] = Field(
        (), description="Inputs to read from their files, and not from the record."
    )
    url_unconfirmed: bool = Field(
        False, description="The url came in a saved run, and the user has not given it yet."
    )


class MirrorSettings(Settings):
    """Weights & Biases"""

    wandb_project: str | None = Field(
        None, description="Mirror step metrics to this project: NAME or ENTITY/NAME."
    )
    wandb_every: PositiveInt = Field(10, description="Mirror every k-th step.")
    wandb_run: str | None = Field(
        None, description="The id of a W&B run to resume; its step axis continues."
    )


class LabelSettings(Settings):
    """Labels"""

    name: str | None = Field(None, description="A name for the run.")
    tag: Annotated[Texts, AfterValidator(lambda tags: tuple(clean_tags(tags)))] = Field(
        (), description="A tag; repeats that share one can be compared as a group."
    )


# Those that any run takes. ServingSettings are for `serve` alone, RepeatSettings for `again`.
SETTING_GROUPS: tuple[type[Settings], ...] = (
    ModelSettings,
    InputSettings,
    SamplingSettings,
    ChatSettings,
    CacheSettings,
    SchedulingSettings,
    SpeculationSettings,
    ExecutionSettings,
    ShardingSettings,
    SloSettings,
    SimulationSettings,
    RemoteSettings,
    MirrorSettings,
    LabelSettings,
)

_ENGINE_GROUPS = (
    *(ModelSettings, CacheSettings, SchedulingSettings, SpeculationSettings, ExecutionSettings),
    *(ShardingSettings, SimulationSettings, ServingSettings, MirrorSettings),
)
ENGINE_SETTINGS = (
    *(
        name
        for group in _ENGINE_GROUPS
        for name in group.model_fields
        if name not in ("model", "max_length", "priority")
    ),
    *("logprobs", "prompt_logprobs", "prefill_only"),
)
"""Those that only our own engine can follow, and so no run with a url."""
