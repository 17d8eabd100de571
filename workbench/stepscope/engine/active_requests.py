"""The requests in flight: their arrival, their tokens from each step, and their end."""

import math
import sys

import torch
from torch import Tensor

from stepscope.engine.request_state import RequestState
from stepscope.engine.step import SAMPLE_FIELDS, LaunchedStep
from stepscope.errors import InputError
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.replies.constraints import dead_end
from stepscope.models.text.token_text import TokenTexts
from stepscope.scheduler.plan import Plan
from stepscope.scheduler.prefix_history import PrefixHistory
from stepscope.scheduler.scheduler import Scheduler
from stepscope.workloads.prepared import PreparedRequest
from stepscope.workloads.request_source import RequestSource
from stepscope_storage.run_file.rows import PrefixMatch, RequestEvent, Sink, TokenRow


class ActiveRequests:
    def __init__(
        self,
        checkpoint: Checkpoint,
        request_source: RequestSource,
        scheduler: Scheduler,
        sink: Sink,
    ) -> None:
        self.prompt_logits: dict[int, Tensor] = {}
        self._tokenizer = checkpoint.tokenizer
        self._eos_tokens = checkpoint.eos_tokens
        self._request_source, self._scheduler, self._sink = request_source, scheduler, sink
        self._open: dict[int, RequestState] = {}
        self._finished: list[RequestState] = []
        self._history: PrefixHistory | None = None
        if block_size := scheduler.prefix_block_size:
            texts = TokenTexts(self._tokenizer.backend_tokenizer if self._tokenizer else None)
            self._history = PrefixHistory(scheduler.pool, block_size, texts)
            scheduler.on_release = self._history.extend
        request_source.watch(scheduler.pool)

    def receive(self, now_s: float) -> None:
        """Queue what is due, and drop what is withdrawn. A rejection can make more due at once."""
        while requests := self._request_source.due(now_s):
            for request in requests:
                state, step = self._register(request), self._scheduler.step
                self._sink.add_event(
                    RequestEvent(request.index, "arrived", step, request.arrival_s)
                )
                if request.error:
                    self._end(state, step, now_s)
                else:
                    self._open[request.index] = state
                    self._scheduler.add(state.sequence)
        for index in self._request_source.withdrawn():
            if withdrawn := self._open.pop(index, None):
                self._scheduler.remove(withdrawn.sequence)
                self._end(withdrawn, max(self._scheduler.step - 1, 0), now_s)

    def match_prefixes(self, plan: Plan) -> list[PrefixMatch]:
        """For the requests that the plan admits for the first time."""
        if self._history is None:
            return []
        hits = {e.request: e.tokens for e in plan.request_events if e.kind == "admitted"}
        new = (sequence for sequence in plan.admitted if not sequence.discarded)
        return [self._history.admit(sequence, hits[sequence.index]) for sequence in new]

    def deliver(self, step: LaunchedStep, time_s: float) -> list[TokenRow]:
        """Give each request its samples; return those that are output. Fills in `step.paths`."""
        self._keep_prompt_scores(step)
        plan, rows = step.plan, []
        for index in plan.sampling:
            if (state := self._open.get(plan.sequences[index].index)) is None:
                continue  # it ended while this step was in flight
            tree, taken = step.trees.get(index), []
            for node in tree.accepted_path(step.sampled(index)) if tree else (0,):
                if row := _emit_token(state, step, step.first_samples[index] + node, time_s):
                    rows.append(row)
                    taken.append(node)
                if state.finish_reason:
                    self._finished.append(state)
                    break
            if tree and taken:
                step.paths[index] = taken
        return rows

    def end_finished(self, step: int, time_s: float) -> None:
        """Call it once the step is recorded, so that no request ends before its last token."""
        finished, self._finished = self._finished, []
        for state in finished:
            self._scheduler.remove(state.sequence)
            self._end(self._open.pop(state.request.index), step, time_s)
            if state.is_damaged:
                # NaN spreads to a chunk's earlier tokens too, and a later prompt could share them.
                self._scheduler.pool.forget(state.sequence.keys)
                if not self._request_source.continues_after_failure:
                    raise InputError(state.error)

    def cancel(self, now_s: float) -> None:
        """End every request that has not, sent or unsent."""
        for request in self._request_source.drain():
            self._sink.end_request(self._register(request).end()._replace(arrival_s=None))
        for state in self._open.values():
            self._end(state, max(self._scheduler.step - 1, 0), now_s)
        self._open.clear()

    def _register(self, request: PreparedRequest) -> RequestState:
        self._sink.add_request(request.row)
        return RequestState(request, self._tokenizer, self._eos_tokens)

    def _end(self, state: RequestState, step: int, time_s: float) -> None:
        end = state.end()
        if self._history:
            self._history.end(state.sequence, state.is_damaged)
        self._sink.add_event(RequestEvent(end.request, "finished", step, time_s))
        self._sink.end_request(end)
        self._request_source.ended(end.request, end.text, time_s)

    def _keep_prompt_scores(self, step: LaunchedStep) -> None:
        for sequence, start, scores, logits, is_last in step.prompt_scores:
            state = self._open.get(sequence.index)
            if state and (scored := state.take_scores(start, scores, is_last)):
                step.scored_prompts.append(scored)
            if state and logits is not None:
                row = start - state.request.logits_from
                earlier = self.prompt_logits.get(sequence.index, logits)[: max(row, 0)]
                self.prompt_logits[sequence.index] = torch.cat([earlier, logits[max(-row, 0) :]])


def _emit_token(
    state: RequestState, step: LaunchedStep, sample: int, time_s: float
) -> TokenRow | None:
    sampled, logprob, margin = step.samples[sample][:SAMPLE_FIELDS]
    if math.isnan(logprob):
        state.is_damaged = True
        state.fail(
            f"The model's logits are not numbers in step {step.plan.step}. Its weights are "
            "damaged, or they overflow this dtype: try bfloat16 or float32."
        )
        return None
    if (matcher := state.sequence.matcher) and matcher.is_error():
        state.fail(dead_end(matcher))
        return None
    token, position, request = int(sampled), state.output_tokens, state.request
    if (text := state.accept(token, time_s)) is None:
        return None
    count = request.settings.logprobs
    top = step.top_logprobs_of(sample, count) if count else None
    return TokenRow(request.index, position, step.plan.step, token, logprob, margin, text, top)


def record_rejections(request_source: RequestSource, sink: Sink) -> None:
    """Record at once every request of a workload in which none fits."""
    while requests := request_source.due(sys.float_info.max):
        for request in requests:
            sink.add_request(request.row)
            sink.end_request(RequestState(request, None, frozenset()).end())
            request_source.ended(request.index, "", request.arrival_s)
