"""The tables of the catalog and of a run's file. A change here needs a migration beside it."""

from dataclasses import asdict, fields
from typing import Any

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Dialect,
    Float,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

from stepscope_storage.catalog.labels import clean_tags
from stepscope_storage.run_file.http_rows import ServerSample
from stepscope_storage.run_file.rows import CacheGroup, RunSetup, StepRow

ROLLUP_STEPS = 128
Json = JSON(none_as_null=True)
_SETUP_KEYS = [field.name for field in fields(RunSetup)]
_GROUP_KEYS = [field.name for field in fields(CacheGroup)]


class SetupJson(TypeDecorator[RunSetup]):
    impl = Json
    cache_ok = True

    def process_bind_param(self, value: RunSetup | None, dialect: Dialect) -> Any:
        return value and asdict(value)

    def process_result_value(self, value: Any, dialect: Dialect) -> RunSetup | None:
        """A newer version that shares the folder may have kept more."""
        if not value:
            return None
        if dict(value).get("borrowed"):  # as release 0.1 stored the backend
            value["backend"] = "transformers"
        if groups := value.get("cache_groups"):
            value["cache_groups"] = [
                CacheGroup(*(each[key] for key in _GROUP_KEYS)) for each in groups
            ]
        # Our own keys are interned, unlike the JSON's, and so match the parameters far sooner.
        return RunSetup(**{key: value[key] for key in _SETUP_KEYS if key in value})


class TagsJson(TypeDecorator[list[str]]):
    """Cleaned when read too, since release 0.1 kept the spaces around a tag."""

    impl = Json
    cache_ok = True

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        return clean_tags(value) if value and isinstance(value, list) else value

    process_bind_param = process_result_value


def _key(name: str, kind: Any = Integer) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _columns(**kinds: Any) -> list[Column[Any]]:
    return [Column(name, kind) for name, kind in kinds.items()]


catalog = MetaData()

runs = Table(
    "runs",
    catalog,
    _key("id", Text),
    *_columns(status=Text, error=Text, name=Text, notes=Text, tags=TagsJson, device=Text),
    *_columns(config=Json, environment=Json, setup=SetupJson, summary=Json),
    *_columns(created_at=Float, started_at=Float, ended_at=Float),
    *_columns(experiment_id=Text, combination=Integer, repeat=Integer, warmup=Boolean),
    *_columns(priority=Integer, owner=Text, stage=Text, fraction=Float),
    *_columns(cancel_requested=Boolean, profile_steps=Integer),
)
experiments = Table(
    "experiments",
    catalog,
    _key("id", Text),
    *_columns(name=Text, config=Json, varied=Json, repeats=Integer, created_at=Float),
)
# Beside a row of `runs` with the same id.
trainings = Table(
    "trainings", catalog, _key("id", Text), *_columns(settings=Json, losses=Json, result=Json)
)
# Likewise. `baseline` and `other` are the ids of the runs that it compares.
scorings = Table(
    "scorings", catalog, _key("id", Text), *_columns(baseline=Text, other=Text, result=Json)
)
workers = Table(
    "workers",
    catalog,
    _key("device", Text),
    *_columns(description=Text, memory_total_bytes=Integer, memory_free_bytes=Integer),
    *_columns(model=Text, owner=Text, pid=Integer, heartbeat_at=Float, gpus=Integer),
)

run_file = MetaData()

# One row, a copy of the catalog's: with it the file describes itself.
description = runs.to_metadata(run_file, name="run")
# For a run of an experiment, one row too.
experiment = experiments.to_metadata(run_file, name="experiment")

# Declared after the copies above, which have no use for them.
Index("runs_by_status", runs.c.status)
Index("runs_by_age", runs.c.created_at)
Index("runs_by_experiment", runs.c.experiment_id)

_STEP_KINDS = {int: Integer, float: Float, bool: Boolean}
steps = Table(
    "steps",
    run_file,
    _key("step"),
    *(
        Column(name, _STEP_KINDS.get(kind, Text))
        for name, kind in StepRow.__annotations__.items()
        if name != "step"
    ),
)

# Each measure as SQL over `steps`. Step time is also split by kind, so that a chart of
# rollups can still tell prefill apart. Recomputing is prefill done again.
MEASURES = {
    **{name: name for name in StepRow._fields if name not in ("step", "wait_reason")},
    "prefill_step_ms": "iif(prefill_tokens + recomputed_tokens > 0, step_ms, NULL)",
    "decode_step_ms": "iif(prefill_tokens + recomputed_tokens > 0, NULL, step_ms)",
}
AGGREGATES = ("min", "max", "sum")
rollups = Table(
    "rollups",
    run_file,
    _key("first_step"),
    *_columns(steps=Integer, slowest_step=Integer),
    *(Column(f"{name}_{aggregate}", Float) for name in MEASURES for aggregate in AGGREGATES),
)

# Blobs are little-endian int32, unless they say otherwise.
spans = Table("spans", run_file, _key("step"), *_columns(data=LargeBinary))
block_events = Table(
    "block_events", run_file, _key("last_step"), *_columns(first_step=Integer, data=LargeBinary)
)
drafts = Table("drafts", run_file, _key("step"), *_columns(draft_ms=Float, nodes=LargeBinary))
token_texts = Table("spellings", run_file, _key("token_id"), *_columns(text=Text))
state_slots = Table("state_slots", run_file, _key("step"), _key("request"), *_columns(slot=Integer))
images = Table(
    "images",
    run_file,
    _key("image"),
    *_columns(step=Integer, name=Text, tokens=Integer, encoder_ms=Float),
)
rank_steps = Table(
    "rank_steps",
    run_file,
    _key("step"),
    _key("rank"),
    *_columns(compute_ms=Float, communication_ms=Float),
    *_columns(memory_bytes=Integer, memory_free_bytes=Integer),
)
# Simulated replicas are recorded one after the other, and the time of each starts from 0.
replicas = Table("replicas", run_file, _key("replica"), *_columns(first_step=Integer))
# One row, of the run so far. Its blob is little-endian int64, [MoE layers, experts].
expert_tokens = Table("expert_tokens", run_file, _key("experts"), *_columns(totals=LargeBinary))
tokens = Table(
    "tokens",
    run_file,
    _key("request"),
    _key("position"),
    *_columns(step=Integer, token_id=Integer, logprob=Float, gap=Float, text=Text),
    sqlite_with_rowid=False,
)
top_logprobs = Table(
    "alternatives", run_file, _key("request"), _key("position"), *_columns(top_logprobs=Json)
)
prompt_top_logprobs = Table(
    "prompt_top_logprobs", run_file, _key("request"), *_columns(top_logprobs=Json)
)
masks = Table(
    "masks", run_file, _key("step"), *_columns(requests=Integer, mask_ms=Float, waited_ms=Float)
)
prefix_matches = Table(
    "prefix_matches",
    run_file,
    _key("request"),
    *_columns(cached_tokens=Integer, earlier=Integer, shared_tokens=Integer, lost_to=Text),
    *_columns(differs=Boolean, text_before=Text, text=Text, earlier_text=Text),
)
# What the run read from files, so that it can be repeated without them.
input_requests = Table(
    "input_requests", run_file, _key("entry"), *_columns(arrival_s=Float, spec=Text)
)
input_images = Table("input_images", run_file, _key("image"), *_columns(data=LargeBinary))
requests = Table(
    "requests",
    run_file,
    _key("request"),
    *_columns(prompt_tokens=Integer, settings=Json, prompt=Text, messages=Json),
    *_columns(prompt_token_ids=LargeBinary),
)
request_ends = Table(
    "request_ends",
    run_file,
    _key("request"),
    *_columns(finish_reason=Text, error=Text, text=Text, output_tokens=Integer),
    *_columns(arrival_s=Float, first_token_s=Float, last_token_s=Float, prompt_logprobs=Json),
)
request_events = Table(
    "request_events",
    run_file,
    _key("event"),
    *_columns(request=Integer, kind=Text, step=Integer, time_s=Float),
    *_columns(tokens=Integer, because_of=Integer),
    Index("request_events_by_step", "step"),
)

# A run that was timed over HTTP has these, in place of steps and tokens.
chunks = Table(
    "chunks",
    run_file,
    _key("request"),
    _key("position"),
    *_columns(time_s=Float, tokens=Integer, text=Text),
    sqlite_with_rowid=False,
)
responses = Table(
    "responses",
    run_file,
    _key("request"),
    *_columns(late_ms=Float, ended_s=Float, status=Integer, counted=Boolean),
    *_columns(prompt_tokens=Integer, cached_tokens=Integer),
)
server_samples = Table(
    "server_samples",
    run_file,
    _key("sample"),
    *_columns(**dict.fromkeys(ServerSample._fields, Float)),
)
client_lags = Table("client_lags", run_file, _key("sample"), *_columns(time_s=Float, lag_ms=Float))

# No revision has done more than add tables, so an older file can be read as it is.
ADDED_TABLES = {
    "catalog_3": (scorings,),
    "run_file_4": (input_requests, input_images, experiment),
    "run_file_5": (replicas,),
    "run_file_6": (chunks, responses, server_samples, client_lags),
    "run_file_7": (prompt_top_logprobs, masks, prefix_matches),
}
