"""A request's state in the engine: its output so far, and its finish reason."""

from stepscope.engine.detokenizer import TextStream
from stepscope.engine.step import Scores
from stepscope.models.text.tokenizer import ModelTokenizer
from stepscope.scheduler.sequence import Sequence
from stepscope.workloads.prepared import PreparedRequest
from stepscope_storage.run_file.rows import FinishReason, RequestEnd, ScoredPrompt


class RequestState:
    def __init__(
        self, request: PreparedRequest, tokenizer: ModelTokenizer | None, eos_tokens: frozenset[int]
    ) -> None:
        settings = request.settings
        self.request = request
        tokens = list(request.prompt_token_ids)
        self.sequence = Sequence(
            request.index,
            tokens,
            settings,
            images=request.images,
            arrival_s=request.arrival_s,
            cache_salt=request.cache_salt,
            matcher=request.matcher,
        )
        self.finish_reason: FinishReason | None = "rejected" if request.error else None
        self.error = request.error
        self.output_tokens = 0
        self.is_damaged = False
        """Its logits were not numbers, and so its cache may not be."""
        self._scored = ScoredPrompt(request.index, [], [], [])
        self._eos_tokens = frozenset() if settings.ignore_eos else eos_tokens
        self._stop_tokens = settings.stop_token_ids or ()
        self._stream = tokenizer and TextStream(
            tokenizer, tokens, settings.stop, request.reply_format
        )
        self._pieces: list[str] = []
        self._first_token_s: float | None = None
        self._last_token_s: float | None = None

    def accept(self, token: int, time_s: float) -> str | None:
        """Take the next token; return the text that it releases, or None if it is not output."""
        if self._first_token_s is None:
            self._first_token_s = time_s
        self._last_token_s = time_s
        if self.request.settings.prefill_only:
            self.finish_reason = "length"
            return None

        self.sequence.tokens.append(token)
        self.output_tokens += 1
        if token in self._eos_tokens:
            self.finish_reason = "eos"
        elif token in self._stop_tokens:
            self.finish_reason = "stop"
        elif len(self.sequence.tokens) == self.sequence.final_length:
            self.finish_reason = "length"
        return self._detokenize(token, self._stream) if self._stream else ""

    def take_scores(self, start: int, scores: Scores, is_last: bool) -> ScoredPrompt | None:
        """Returns them all, once, if they were asked for. A preempted prompt is scored anew."""
        if self.output_tokens:  # with no cache, a step that was already launched repeats them
            return None
        scored = self._scored
        scored.logprobs[start:] = scores.logprobs.tolist()
        if not scores.ranking:
            return None
        ranks, top_tokens, top_logprobs = (each.tolist() for each in scores.ranking)
        scored.ranks[start:], tops = ranks, zip(top_tokens, top_logprobs, strict=True)
        scored.top_logprobs[start:] = [list(zip(*top, strict=True)) for top in tops]
        return scored if is_last else None

    def fail(self, error: str) -> None:
        self.finish_reason, self.error = "failed", error

    def end(self) -> RequestEnd:
        """The request's outcome. One that has not finished counts as cancelled."""
        succeeded = self.finish_reason and not self.error
        unshown = self._stream.flush() if self._stream and not succeeded else ""
        scored = succeeded and self.request.settings.scores_prompt
        return RequestEnd(
            request=self.request.index,
            finish_reason=self.finish_reason or "cancelled",
            error=self.error,
            text="".join(self._pieces) + unshown,
            output_tokens=self.output_tokens,
            arrival_s=self.request.arrival_s,
            first_token_s=self._first_token_s,
            last_token_s=self._last_token_s,
            prompt_logprobs=self._scored.logprobs if scored else None,
        )

    def _detokenize(self, token: int, stream: TextStream) -> str:
        may_stop = self.output_tokens > self.request.settings.min_tokens
        piece = "" if self.finish_reason in ("eos", "stop") else stream.push(token, may_stop)
        if stream.stopped:
            self.finish_reason = "stop"
        if self.finish_reason:
            piece += stream.flush()
        self._pieces.append(piece)
        return piece
