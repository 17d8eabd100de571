"""What restricts a request's tokens: its settings, checked for a model, and its grammar."""

import re
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from stepscope.config.requests.output import OutputSettings
from stepscope.errors import InputError
from stepscope.formatting import one_line
from stepscope.models.replies.formats import ReplyFormat
from stepscope.models.replies.grammar import Grammar, needs_grammar, reply_grammar
from stepscope.models.text.tokenizer import ModelTokenizer

# All requests wait for the slowest mask. Within these, that was at most a few milliseconds.
MAX_GRAMMAR_BYTES = 256 * 2**10
MAX_GRAMMAR_SYMBOLS = 20_000
CACHED_GRAMMARS = 32
_LIMITS = LLParserLimits(max_grammar_size=MAX_GRAMMAR_SYMBOLS, verbose_errors=False)
# Sets of tokens that a mask takes whole. The short ones serve the end of a string's maxLength.
_IN_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [
    r"[ \n\r\t]+",
    *(f"{_IN_STRING}{{1,{n}}}" for n in (2, 4, 6, 8, 10, 14, 30)),
    f"{_IN_STRING}+",
]
_FAULT = re.compile(r"(?:at (\d+)\(\d+\): )?(?:failed to compile JSON schema: )?(.*)")
_ADVICE = re.compile(r"\. Enable .*|; consider .*|<non-verbose/>")
DEAD_END = "The answer cannot go on under its schema"


def check_token_ids(settings: OutputSettings, vocab_size: int) -> None:
    for name in ("logit_bias", "stop_token_ids"):
        if (highest := max(getattr(settings, name) or [0])) >= vocab_size:
            raise InputError(
                f"{name} has the token id {highest}, which is outside the model's vocabulary. "
                f"Use ids from 0 to {vocab_size - 1}."
            )


class Grammars:
    """Compiles grammars for one model."""

    def __init__(
        self, tokenizer: ModelTokenizer | None, vocab_size: int, eos_tokens: frozenset[int]
    ) -> None:
        self._tokenizer, self._eos_tokens = tokenizer, eos_tokens
        own = tokenizer.backend_tokenizer.get_vocab_size() if tokenizer else 0
        self.vocab_size = max(vocab_size, own)
        """The tokens that a mask has a bit for."""
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)

    def matcher(self, settings: OutputSettings, reply: ReplyFormat | None) -> LLMatcher | None:
        """At the reply's start, and shared: a request takes a copy. None if any text will do."""
        if not needs_grammar(settings, reply):
            return None
        return self._compiled(reply_grammar(settings, reply, self._special_id))

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """Building it holds the GIL, for a second at 128,000 tokens."""
        if not (self._tokenizer and self._eos_tokens):
            lacks = "end-of-sequence token" if self._tokenizer else "tokenizer"
            raise InputError(f"The model has no {lacks}, which a schema or a required call needs.")
        backend = self._tokenizer.backend_tokenizer
        try:
            return LLTokenizer(backend.to_str(), self.vocab_size, sorted(self._eos_tokens), _SLICES)
        except ValueError as error:
            raise InputError(
                f"No grammar can be followed with this model's tokenizer: {one_line(error)}"
            ) from None

    def _special_id(self, marker: str) -> int | None:
        vocabulary, tokenizer = self.vocabulary, self._tokenizer
        token = tokenizer.backend_tokenizer.token_to_id(marker) if tokenizer else None
        return token if token is not None and vocabulary.is_special_token(token) else None

    def _compile(self, grammar: Grammar) -> LLMatcher:
        if len(grammar.lark) > MAX_GRAMMAR_BYTES:
            raise InputError(f"The schema is over {MAX_GRAMMAR_BYTES >> 10} KiB. Shorten it.")
        matcher = LLMatcher(self.vocabulary, grammar.lark, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first takes longest, and shows some faults
        if matcher.is_error():
            line, reason = _fault(matcher)
            subject = grammar.subjects[int(line) - 1] if line else "The schema"
            raise InputError(f"{subject} cannot be enforced: {reason}.")
        return matcher


class AnyModelsGrammars(Grammars):
    """For a preview: it finds a schema's faults at once, with bytes for tokens."""

    def __init__(self) -> None:
        super().__init__(None, 0, frozenset())
        self.vocabulary = LLTokenizer("byte")


def dead_end(matcher: LLMatcher) -> str:
    return f"{DEAD_END}: {_fault(matcher)[1]}. Simplify it."


def _fault(matcher: LLMatcher) -> tuple[str | None, str]:
    """The grammar's line, and the cause without its advice, which is for llguidance's own users."""
    found = _FAULT.match(matcher.get_error())
    assert found, "it matches any text"
    reason = _ADVICE.sub("", found[2]).replace("NoExtensionBias", "no text fits it")
    return found[1], one_line(reason, 200)
