"""The reply to a completion, which may echo its prompt."""

from collections import Counter, deque
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from stepscope.config.requests.openai_bodies import CompletionOptions
from stepscope.engine.detokenizer import HALF_CHARACTER, Detokenizer
from stepscope.models.text.token_text import TokenTexts
from stepscope.serving.api.active_call import Delta
from stepscope.serving.api.replies.base import MIN_LOGPROB, Document, Reply
from stepscope.serving.link import GivenPrompt
from stepscope_storage.run_file.rows import TokenRow


class _Listed(NamedTuple):
    """A token in `logprobs`. A prompt's first has no score."""

    token: int
    offset: int
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] | None = None


class TextOffsets:
    """A completion's `text_offset`. A token's `text` cannot tell: stop strings hold some back."""

    def __init__(self, token_texts: TokenTexts, detokenizer: Detokenizer | None) -> None:
        self._token_texts, self._detokenizer = token_texts, detokenizer
        self._length = 0
        self._waiting: deque[tuple[TokenRow, int]] = deque()

    def resolve(self, tokens: list[TokenRow], sent: int, ended: bool) -> list[tuple[TokenRow, int]]:
        """The tokens so far whose offsets are certain, once `sent` characters have gone out.

        Those that a stop string cut off begin at the end of the text.
        """
        self._waiting += [(token, self._start_of(token.token_id)) for token in tokens]
        resolved = []
        while self._waiting and (ended or self._waiting[0][1] <= sent):
            token, offset = self._waiting.popleft()
            resolved.append((token, min(offset, sent)))
        return resolved

    def _start_of(self, token: int) -> int:
        detokenizer, own = self._detokenizer, self._token_texts.text_of(token)
        begun, text = (detokenizer.pending, detokenizer.push(token)) if detokenizer else ("", own)
        start = self._length + len(begun.rstrip(HALF_CHARACTER))
        self._length += len(text)
        # Invalid bytes before it come out only now.
        return self._length - len(own) if own and text.endswith(own) else start


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    _options: CompletionOptions

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # The characters sent so far for each choice: of its prompt, and of its answer.
        self._echoed, self._answered = Counter[int](), Counter[int]()

    def _fields(self, delta: Delta, text: str) -> Document:
        choice, is_first = delta.choice, delta.choice not in self._begun
        echoed, listed = self._echo(choice) if is_first and self._options.echo else ("", [])
        self._echoed[choice] += len(echoed)
        self._answered[choice] += len(text)
        logprobs = None
        if self._options.logprobs is not None:
            logprobs = self._logprobs([*listed, *self._listed(delta)])
        scores = self._prompt_logprobs(choice) if is_first else {}
        return {"text": echoed + text, "logprobs": logprobs, **scores}

    def _listed(self, delta: Delta) -> Iterator[_Listed]:
        choice, ended = delta.choice, bool(delta.finish_reason)
        sent = self._answered[choice]
        for token, offset in self._offsets[choice].resolve(delta.tokens, sent, ended):
            yield _Listed(
                token.token_id, self._echoed[choice] + offset, token.logprob, token.top_logprobs
            )

    def _echo(self, choice: int) -> tuple[str, list[_Listed]]:
        prompt = self._active.acceptance.prompts[choice]
        text, offsets = self._prompt_text(prompt)
        if self._options.logprobs is None:
            return text, []
        scored = self._active.scored_prompts[choice]
        scores = [None, *scored.logprobs], [None, *scored.top_logprobs]
        return text, list(map(_Listed, prompt.token_ids, offsets, *scores))

    def _prompt_text(self, prompt: GivenPrompt) -> tuple[str, list[int]]:
        """Its text, and where each token begins. A BOS that the text lacks takes no room."""
        tokenizer, pieces, offsets, length = self._tokenizer, [], [], 0
        detokenizer = tokenizer and Detokenizer(tokenizer, ())
        for token in prompt.token_ids:
            piece = detokenizer.push(token) if detokenizer else self._token_texts.text_of(token)
            special = tokenizer.special_texts.get(token, "") if tokenizer else ""
            if prompt.text is None or prompt.text.startswith(special, length):
                piece += special
            pieces.append(piece)
            offsets.append(length)
            length += len(piece)
        text = prompt.text or "".join(pieces) + (detokenizer.pending if detokenizer else "")
        return text, [min(offset, len(text)) for offset in offsets]

    def _logprobs(self, listed: list[_Listed]) -> Document | None:
        if not listed:
            return None
        return {
            "tokens": [self._token_texts.text_of(each.token) for each in listed],
            "token_logprobs": [each.logprob and max(each.logprob, MIN_LOGPROB) for each in listed],
            "top_logprobs": list(map(self._top_logprobs, listed)),
            "text_offset": [each.offset for each in listed],
        }

    def _top_logprobs(self, listed: _Listed) -> dict[str, float] | None:
        """Here the token itself is always among them. Of two with one text, the likelier stays."""
        if listed.logprob is None:
            return None
        top: dict[str, float] = {}
        others = (listed.top_logprobs or [])[: self._options.logprobs]
        for token, score in (*others, (listed.token, listed.logprob)):
            top.setdefault(self._token_texts.text_of(token), max(score, MIN_LOGPROB))
        return top

    @cached_property
    def _offsets(self) -> list[TextOffsets]:
        tokenizer = self._tokenizer
        return [
            TextOffsets(self._token_texts, Detokenizer(tokenizer, context) if tokenizer else None)
            for context in self._active.acceptance.contexts
        ]
