"""Queries on one run's file, the same for a live, a finished and a crashed run."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import groupby, pairwise, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import (
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Executable,
    Float,
    Integer,
    Select,
    Table,
    and_,
    func,
    literal_column,
    select,
)

from stepscope_storage import schema
from stepscope_storage.catalog.records import Experiment, RunInfo
from stepscope_storage.database import RUN_FILE, Database, add_empty_views, missing_file
from stepscope_storage.run_file.http_rows import Response
from stepscope_storage.run_file.rows import (
    PrefixMatch,
    RequestEnd,
    RequestEvent,
    RequestRow,
    RunSetup,
    StepRow,
    TokenRow,
)

if TYPE_CHECKING:
    import pandas as pd

Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]
_DTYPES: dict[type, str] = {Integer: "int64", Float: "float64", Boolean: "bool"}


class RunReader:
    """A missing file is an error, unless `never_had_file()`: such a run reads as empty.

    `first` and `end` choose the steps first <= step < end. Each call sees one consistent state
    of the file; a later call may see more of a live run.
    """

    def __init__(self, path: Path, never_had_file: Callable[[], bool] = lambda: False) -> None:
        self._file = Database(path, RUN_FILE)
        self._never_had_file = never_had_file
        self._missing_revisions: tuple[str, ...] | None = None
        self._connection: Connection | None = None

    @contextmanager
    def connected(self) -> Iterator[RunReader]:
        """A reader for the block and its thread, whose queries share one connection.

        Opening one takes longer than most queries. No transaction stays open between them.
        """
        if self._connection or not self.check_file():
            yield self
            return
        if self._missing_revisions is None:
            self._missing_revisions = self._file.missing_revisions()
        reader = copy(self)
        with self._file.connect(to_read=True) as reader._connection:
            add_empty_views(reader._connection, self._missing_revisions)
            yield reader

    def check_file(self) -> bool:
        """Whether the run has a file. Raises StoreError if it has lost it."""
        if self._file.path.exists():
            return True
        if self._missing_revisions is None and self._never_had_file():
            return False
        if not self._file.path.exists():  # the run may have started since the first look
            raise missing_file(self._file.path)
        return True

    def description(self) -> RunInfo | None:
        """The file's own copy of the run's entry in the catalog."""
        rows = self._rows(select(schema.description))
        return RunInfo(*rows[0]) if rows else None

    def experiment(self) -> Experiment | None:
        """The file's own copy of the entry of the run's experiment."""
        rows = self._rows(select(schema.experiment))
        return Experiment(*rows[0]) if rows else None

    def setup(self) -> RunSetup | None:
        rows = self._rows(select(schema.description.c.setup))
        return rows[0].setup if rows else None

    def step_count(self) -> int:
        last = self.last_step()
        return last.step + 1 if last else 0

    def last_step(self) -> StepRow | None:
        rows = self._rows(select(schema.steps).order_by(schema.steps.c.step.desc()).limit(1))
        return StepRow(*rows[0]) if rows else None

    def duration_s(self) -> float:
        """When the latest step ended, on any replica. Over HTTP, the client's latest time."""
        times = schema.rollups.c.time_s_max, schema.responses.c.ended_s, schema.client_lags.c.time_s
        rows = self._rows(select(*(select(func.max(each)).scalar_subquery() for each in times)))
        return float(max(filter(None, rows[0]), default=0)) if rows else 0.0

    def replicas(self) -> dict[int, range]:
        """The steps of each simulated replica that has run any. Empty for a single engine."""
        firsts = dict(self._rows(select(schema.replicas).order_by("replica")))
        edges = [*firsts.values(), self.step_count()] if firsts else []
        return dict(zip(firsts, starmap(range, pairwise(edges)), strict=True))

    def engine_steps(self, step: int) -> range:
        """The steps of the engine that ran this one. Time only moves forward within them."""
        own = (steps for steps in self.replicas().values() if step in steps)
        return next(own, None) or range(self.step_count())

    def step(self, step: int) -> StepRow | None:
        rows = self._rows(select(schema.steps).where(schema.steps.c.step == int(step)))
        return StepRow(*rows[0]) if rows else None

    def steps(
        self, first: int = 0, end: int | None = None, columns: Sequence[str] = StepRow._fields
    ) -> pd.DataFrame:
        table = schema.steps
        query = select(*(table.c[name] for name in columns))
        return self.frame(query.where(_within(table.c.step, first, end)).order_by(table.c.step))

    def steps_at(
        self, steps: Iterable[int], columns: Sequence[str] = StepRow._fields
    ) -> pd.DataFrame:
        """The given steps, in step order: a sample such as range(0, count, 100), say."""
        table = schema.steps
        query = select(*(table.c[name] for name in columns))
        return self.frame(query.where(_among(table.c.step, steps)).order_by(table.c.step))

    def slowest_steps(self, count: int) -> pd.DataFrame:
        """Slowest first. They can only lie in the `count` rollups with the slowest steps."""
        table, rollups = schema.steps, schema.rollups
        top = select(rollups.c.first_step).order_by(rollups.c.step_ms_max.desc()).limit(count)
        first = top.subquery().c.first_step
        query = select(table).where(table.c.step.between(first, first + schema.ROLLUP_STEPS - 1))
        return self.frame(query.order_by(table.c.step_ms.desc()).limit(count))

    def rollups(
        self,
        first: int = 0,
        end: int | None = None,
        measures: Sequence[str] = tuple(schema.MEASURES),
    ) -> pd.DataFrame:
        """A row for each ROLLUP_STEPS steps that the range touches; the last may hold fewer.

        Columns: first_step, steps, slowest_step, and <measure>_min, _max and _sum.
        """
        table = schema.rollups
        names = [f"{measure}_{how}" for measure in measures for how in schema.AGGREGATES]
        query = select(*(table.c[name] for name in ("first_step", "steps", "slowest_step", *names)))
        touched = _within(table.c.first_step, first - first % schema.ROLLUP_STEPS, end)
        return self.frame(query.where(touched).order_by(table.c.first_step))

    def extremes(self, first: int, end: int, measures: Sequence[str], width: int) -> pd.DataFrame:
        """A row for each `width` steps: steps, slowest_step, and <measure>_min and _max.

        If `width` is a multiple of ROLLUP_STEPS no step is read, and the range is widened to
        whole rollups. Not so with replicas, since a rollup may hold the steps of two.
        """
        names = [(name, how) for name in measures for how in ("min", "max")]
        steps: ColumnElement[int]
        columns: dict[str, ColumnElement[Any]]
        if width % schema.ROLLUP_STEPS or self.replicas():
            step, steps = schema.steps.c.step, func.count()
            slowest = step, func.max(schema.steps.c.step_ms)
            columns = {f"{n}_{how}": literal_column(schema.MEASURES[n], Float) for n, how in names}
        else:
            table, first = schema.rollups.c, first - first % schema.ROLLUP_STEPS
            step, steps = table.first_step, func.sum(table.steps)
            slowest = table.slowest_step, func.max(table.step_ms_max)
            columns = {f"{n}_{how}": table[f"{n}_{how}"] for n, how in names}
        bucket = (step - first) // width
        merged = select().where(_within(step, first, end)).group_by(bucket).order_by(bucket)
        bounds = (getattr(func, name[-3:])(each).label(name) for name, each in columns.items())
        frame = self.frame(merged.add_columns(steps.label("steps"), *bounds))
        # Beside a lone max(), SQLite takes the other columns from the row that has it.
        return frame.assign(
            slowest_step=[row[0] for row in self._rows(merged.add_columns(*slowest))]
        )

    def spans(self, first: int = 0, end: int | None = None) -> Int32s:
        """Rows of (step, request, start, count)."""
        return self._by_step(schema.spans.c.data, 3, _within(schema.spans.c.step, first, end))

    def spans_at(self, steps: Iterable[int]) -> Int32s:
        return self._by_step(schema.spans.c.data, 3, _among(schema.spans.c.step, steps))

    def draft_nodes_at(self, steps: Iterable[int]) -> Int32s:
        """Rows of (step, request, parent, token, on the accepted path), as in `rows.Drafts`."""
        return self._by_step(schema.drafts.c.nodes, 4, _among(schema.drafts.c.step, steps))

    def _by_step(self, blobs: Column[bytes], width: int, chosen: ColumnElement[bool]) -> Int32s:
        """Each step's blob as rows of `width` numbers, with the step before them."""
        step = blobs.table.c.step
        rows = self._rows(select(step, blobs).where(chosen).order_by(step))
        values = _int32s([data for _, data in rows]).reshape(-1, width)
        steps = np.array([step for step, _ in rows], np.int32)
        counts = [len(data) // (4 * width) for _, data in rows]
        return np.column_stack([steps.repeat(counts), values])

    def draft_times_at(self, steps: Iterable[int]) -> pd.DataFrame:
        """Columns step and draft_ms, for those of `steps` in which speculation was on."""
        drafts = schema.drafts.c
        query = select(drafts.step, drafts.draft_ms).where(_among(drafts.step, steps))
        return self.frame(query.order_by(drafts.step))

    def masks_at(self, steps: Iterable[int]) -> pd.DataFrame:
        """Columns step and those of `rows.MaskRow`, for those of `steps` that had a grammar."""
        return self.frame(select(schema.masks).where(_among(schema.masks.c.step, steps)))

    def token_texts(self, token_ids: Iterable[int]) -> dict[int, str]:
        """The text of tokens that were in a draft tree. A model without a tokenizer has none."""
        table = schema.token_texts
        return dict(self._rows(select(table).where(_among(table.c.token_id, token_ids))))

    def block_events(self, first: int = 0, end: int | None = None) -> Int32s:
        """Rows of (step, change, request, index in the request's table, block), in order."""
        table = schema.block_events
        chunks = select(table.c.data).where(
            table.c.last_step >= first, _within(table.c.first_step, 0, end)
        )
        rows = self._rows(chunks.order_by(table.c.last_step))
        events = _int32s([data for (data,) in rows]).reshape(-1, 5)
        stop = None if end is None else np.searchsorted(events[:, 0], end)
        return events[np.searchsorted(events[:, 0], first) : stop]

    def images(self) -> pd.DataFrame:
        """The columns of `rows.ImageRow`."""
        return self.frame(select(schema.images).order_by(schema.images.c.image))

    def rank_steps(self, steps: Iterable[int] | None = None) -> pd.DataFrame:
        """Columns step, those of `rows.RankRow`, and the step's device_ms and profiled."""
        table, step_table = schema.rank_steps, schema.steps
        query = select(table, step_table.c.device_ms, step_table.c.profiled)
        query = query.join_from(table, step_table, table.c.step == step_table.c.step)
        if steps is not None:
            query = query.where(_among(table.c.step, steps))
        return self.frame(query.order_by(table.c.step, table.c.rank))

    def expert_tokens(self) -> Int64s:
        """Tokens routed so far, [MoE layers, experts]. Empty for a dense model."""
        for experts, totals in self._rows(select(schema.expert_tokens)):
            return np.frombuffer(totals, "<i8").reshape(-1, experts)
        return np.zeros((0, 0), np.int64)

    def request_count(self) -> int:
        return self._count(schema.requests)

    def last_request(self) -> int:
        """The highest index so far, or 0. Requests need not arrive in the order of the input."""
        rows = self._rows(select(func.max(schema.requests.c.request)))
        return int(rows[0][0] or 0) if rows else 0

    def ended_request_count(self) -> int:
        return self._count(schema.request_ends)

    def _count(self, table: Table) -> int:
        rows = self._rows(select(func.count()).select_from(table))
        return int(rows[0][0]) if rows else 0

    def requests(self, first: int = 0, end: int | None = None) -> list[RequestRow]:
        """Requests first <= request < end, with their whole prompts."""
        return self._requests(_within(schema.requests.c.request, first, end))

    def requests_with_text(self) -> list[RequestRow]:
        """Requests with both text and tokens. A trace has tokens alone, and they can be huge."""
        request = schema.requests.c
        return self._requests(request.prompt.is_not(None), request.prompt_tokens > 0)

    def _requests(self, *chosen: ColumnElement[bool]) -> list[RequestRow]:
        query = select(*(schema.requests.c[name] for name in RequestRow._fields))
        rows = self._rows(query.where(*chosen).order_by("request"))
        return [
            RequestRow(request, messages, prompt, _int32s([ids]).tolist(), settings)
            for request, messages, prompt, ids, settings in rows
        ]

    def input_requests(self, limit: int | None = None) -> Sequence[tuple[float | None, str]]:
        """The requests of the run's workload file: arrival times, and specs as JSON."""
        table = schema.input_requests
        return self._rows(select(table.c.arrival_s, table.c.spec).order_by("entry").limit(limit))

    def input_images(self) -> list[bytes]:
        """The contents of the run's image files."""
        query = select(schema.input_images.c.data).order_by("image")
        return [data for (data,) in self._rows(query)]

    def prompt_lengths(self) -> dict[int, int]:
        table = schema.requests
        return dict(self._rows(select(table.c.request, table.c.prompt_tokens).order_by("request")))

    def request_ends(self, first: int = 0, end: int | None = None) -> dict[int, RequestEnd]:
        """By request. A request that is in flight, or was when its process died, is absent."""
        table = schema.request_ends
        query = select(table).where(_within(table.c.request, first, end))
        return {row.request: RequestEnd(*row) for row in self._rows(query)}

    def prompt_top_logprobs(self, end: int | None = None) -> dict[int, list[list[Any]]]:
        table = schema.prompt_top_logprobs
        return dict(self._rows(select(table).where(_within(table.c.request, 0, end))))

    def has_prefix_matches(self) -> bool:
        return self._count(schema.prefix_matches) > 0

    def prefix_matches(self, first: int = 0, end: int | None = None) -> list[PrefixMatch]:
        table = schema.prefix_matches
        query = select(table).where(_within(table.c.request, first, end)).order_by("request")
        return list(map(PrefixMatch._make, self._rows(query)))

    def request_events(self, first: int = 0, end: int | None = None) -> list[RequestEvent]:
        """In the order in which they happened."""
        table = schema.request_events
        query = select(*(table.c[name] for name in RequestEvent._fields))
        query = query.where(_within(table.c.step, first, end)).order_by(table.c.event)
        return list(map(RequestEvent._make, self._rows(query)))

    def tokens(self, request: int, first_position: int = 0) -> list[TokenRow]:
        """A log-probability or logit margin that was not a number reads as NaN."""
        token = schema.tokens.c
        return self._tokens(token.request == int(request), token.position >= int(first_position))

    def token_ids(self, request: int) -> list[int]:
        token = schema.tokens.c
        query = select(token.token_id).where(token.request == int(request))
        return [token_id for (token_id,) in self._rows(query.order_by(token.position))]

    def tokens_by_request(self, end: int | None = None) -> dict[int, list[TokenRow]]:
        chosen = self._tokens(_within(schema.tokens.c.request, 0, end))
        groups = groupby(chosen, lambda token: token.request)
        return {request: list(tokens) for request, tokens in groups}

    def _tokens(self, *chosen: ColumnElement[bool]) -> list[TokenRow]:
        table, top = schema.tokens, schema.top_logprobs
        same = and_(table.c.request == top.c.request, table.c.position == top.c.position)
        query = (
            select(table, top.c.top_logprobs)
            .select_from(table.outerjoin(top, same))
            .where(*chosen)
            .order_by(table.c.request, table.c.position)
        )
        return [_token(*row) for row in self._rows(query)]

    def token_table(self, columns: Sequence[str] = ("request", "position", "step")) -> pd.DataFrame:
        """Every token by request and position; any of TokenRow's fields but top_logprobs."""
        table = schema.tokens
        query = select(*(table.c[name] for name in columns))
        return self.frame(query.order_by(table.c.request, table.c.position))

    def text(self, request: int) -> str:
        """The request's answer so far."""
        if ends := self.request_ends(request, request + 1):
            return ends[request].text
        return "".join(self.pieces(request))

    def pieces(self, request: int, first_position: int = 0) -> list[str]:
        """The text of each of its tokens, or over HTTP of each of its chunks."""
        rows: list[Any] = []
        for piece in (schema.tokens.c, schema.chunks.c):
            chosen = piece.request == int(request), piece.position >= first_position
            rows += self._rows(select(piece.text).where(*chosen).order_by(piece.position))
        return [text for (text,) in rows]

    def responses(self) -> list[Response]:
        return list(map(Response._make, self._rows(select(schema.responses).order_by("request"))))

    def frame(self, query: Select[Any]) -> pd.DataFrame:
        """The result of any query on the run tables in `schema`."""
        import pandas as pd  # slow to load, and listing runs has no use for it

        def typed(data: Sequence[Any], kind: type) -> Any:
            # Left to pandas, the type of a column of text would depend on its version.
            return (
                np.array(data, _DTYPES[kind]) if kind in _DTYPES else pd.Series(data, dtype=object)
            )

        columns = query.selected_columns
        values = list(zip(*self._rows(query), strict=True)) or [()] * len(columns)
        return pd.DataFrame(
            {
                column.name: typed(data, type(column.type))
                for column, data in zip(columns, values, strict=True)
            }
        )

    def _rows(self, query: Executable) -> Sequence[Any]:
        with self.connected() as reader:
            return reader._connection.execute(query).all() if reader._connection else []


def _within(column: ColumnElement[int], first: int, end: int | None) -> ColumnElement[bool]:
    return column >= int(first) if end is None else column.between(int(first), int(end) - 1)


def _among(column: ColumnElement[int], values: Iterable[int]) -> ColumnElement[bool]:
    """`column IN values`, as one JSON parameter, since a statement takes only so many."""
    listed = func.json_each(json.dumps(list(map(int, values)))).table_valued("value")
    return column.in_(select(listed.c.value))


def _int32s(blobs: Sequence[bytes]) -> Int32s:
    return np.frombuffer(bytearray().join(blobs), "<i4")


def _token(*row: Any) -> TokenRow:
    request, position, step, token_id, logprob, gap, text, top = row
    logprob, gap = (np.nan if value is None else value for value in (logprob, gap))
    return TokenRow(
        request, position, step, token_id, logprob, gap, text, top and [*map(tuple, top)]
    )
