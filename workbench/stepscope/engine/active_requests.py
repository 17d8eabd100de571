"""The requests in flight: their arrival, their tokens from each step, and their end."""

import math
import sys

import torch
from torch import Tensor

from stepscope.engine.request_state import RequestState
from stepscope.engine.step import SAMPLE_FIELDS, LaunchedStep
from stepscope.errors import InputError
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.scheduler.scheduler import Scheduler
from stepscope.workloads.prepared import PreparedRequest
from stepscope.workloads.request_source import RequestSource
from stepscope_storage.run_file.rows import RequestEvent, Sink, TokenRow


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
            if state.error:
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
        self._sink.add_event(RequestEvent(end.request, "finished", step, time_s))
        self._sink.end_request(end)
        self._request_source.ended(end.request, end.text, time_s)

    def _keep_prompt_scores(self, step: LaunchedStep) -> None:
        # By position, because a preempted prompt is scored again from its start.
        for sequence, start, logprobs, logits in step.prompt_scores:
            if state := self._open.get(sequence.index):
                state.prompt_logprobs[start:] = logprobs.tolist()
            if state and logits is not None:
                row = start - state.request.logits_from
                earlier = self.prompt_logits.get(sequence.index, logits)[: max(row, 0)]
                self.prompt_logits[sequence.index] = torch.cat([earlier, logits[max(-row, 0) :]])


def _emit_token(
    state: RequestState, step: LaunchedStep, sample: int, time_s: float
) -> TokenRow | None:
    sampled, logprob, margin = step.samples[sample][:SAMPLE_FIELDS]
    if math.isnan(logprob):
        state.fail(
            f"The model's logits are not numbers in step {step.plan.step}. Its weights are "
            "damaged, or they overflow this dtype: try bfloat16 or float32."
        )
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
