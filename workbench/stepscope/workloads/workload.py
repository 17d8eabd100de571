"""A dataset tokenized for one model: each request's size, and its prompt once it is due."""

import copy
import sys
from bisect import bisect
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

from llguidance import LLMatcher

from stepscope.config import RunConfig
from stepscope.config.requests.output import DEFAULT_MAX_TOKENS, SEEDS, OutputSettings
from stepscope.config.requests.spec import RequestSpec
from stepscope.errors import InputError
from stepscope.models.replies.constraints import Grammars, check_token_ids
from stepscope.models.replies.parser import parse_reply
from stepscope.models.vision.images import ImageReader
from stepscope.scheduler.sizing import RequestSize
from stepscope.workloads.arrivals import Arrivals, arrival_times
from stepscope.workloads.clipping import clip_prompt
from stepscope.workloads.encoding import (
    NO_PROMPT,
    ByteTokenizer,
    KnownPrompts,
    Prompt,
    PromptEncoder,
    Tokenizer,
)
from stepscope.workloads.fitting import Fit, Room, answer_room, fit, fits, rejection, wanted_output
from stepscope.workloads.prepared import Cut, PreparedRequest, continued
from stepscope.workloads.random_prompts import RandomPrompts, Segment
from stepscope.workloads.sources.builtin import BUILTINS
from stepscope.workloads.sources.dataset import Dataset, errors_at
from stepscope_storage.run_file.rows import LengthLimit

# 2**63 over the golden ratio. Runs whose seeds are near each other then share no request's seed.
SEED_STRIDE = 0x4F1BBCDCBFA53E0B
# Read back as text, an answer can take a few more tokens. That should not cost a chat a turn.
SPARE_TOKENS_PER_ANSWER = 16


class Turn(NamedTuple):
    spec: RequestSpec
    prompt: Prompt
    """For a later turn, its message alone: the rest depends on the model's answers."""
    is_later: bool = False
    matcher: LLMatcher | None = None
    error: str | None = None
    """Why its grammar cannot be followed, for which it alone is rejected."""


class Workload:
    def __init__(
        self,
        config: RunConfig,
        dataset: Dataset,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        image_reader: ImageReader | None = None,
        max_positions: int = sys.maxsize,
        known: KnownPrompts | None = None,
        grammars: Grammars | None = None,
    ) -> None:
        """Tokenizes the dataset, or raises an InputError that says where it is faulty."""
        self._config, self.source = config, dataset
        self._settings, self._grammars, self._vocab_size = config.output, grammars, vocab_size
        # Not kv_tokens: with sliding windows, a request can be far longer than that.
        max_length = min(max_positions, config.max_length or max_positions)
        self._encoder = PromptEncoder(
            config, tokenizer, vocab_size, max_length, image_reader, dataset.images, known
        )
        self._random_prompts = RandomPrompts(config.seed, vocab_size)
        self._segments: dict[int, tuple[Segment, ...]] = {}
        self._clipped: dict[int, tuple[list[int], Cut | None]] = {}
        self.has_images = dataset.has_images
        self.turns: list[Turn] = []
        self.sizes: list[RequestSize] = []
        """The size of every request, in input order. `max_tokens` is 0 for a prefill-only one."""
        self.times: dict[int, float] = {}
        """The time at which each first turn is due, by its index."""
        for entry, time_s in zip(dataset.entries, arrival_times(config, dataset), strict=True):
            self.times[len(self.turns)] = time_s
            with errors_at(dataset.name, entry.location):
                self._add_conversation(entry.spec)
        if not (tokenizer and tokenizer.makes_text) and any(self.values_of("stop")):
            raise InputError(
                f"{config.model} has no tokenizer, so no text can match stop. Drop it."
            )

    def arrivals(self, plan: Room) -> Arrivals:
        # All at once and in input order, so that the tokens depend on neither plan nor timing.
        self._segments = self._segments or {
            index: self._random_prompts.segments(turn.spec.prefix_ids)
            for index, turn in enumerate(self.turns)
            if turn.spec.prompt_length
        }
        # Here, since clipping tokenizes again, which would hold up the steps.
        self._clipped = {
            index: self._clip(self.turns[index].prompt, lengths)
            for index, lengths in self._fits(plan)
            if lengths.prompt_tokens < len(self.turns[index].prompt.token_ids)
        }
        return Arrivals(self, plan, self._config.concurrency)

    @property
    def processes_logits(self) -> bool:
        each = (
            t.matcher or self._settings.overridden(t.spec.output).adjusts_logits for t in self.turns
        )
        return any(each)

    def values_of(self, setting: str) -> list[Any]:
        """Each request's value of an output setting."""
        return [
            turn.spec.output.get(setting, getattr(self._settings, setting)) for turn in self.turns
        ]

    def why_nothing_fits(self, plan: Room) -> str | None:
        sizes, count = self.sizes, len(self.times)
        sound = [index for index in self.times if not self.turns[index].error]
        if not sound:
            return self.turns[0].error
        if any(fit(sizes[index], plan.max_length, self._may_clip(index)) for index in sound):
            return None
        shortest = min(sound, key=lambda index: sizes[index].tokens)
        reason = rejection(sizes[shortest], plan, self.turns[shortest].prompt)
        return reason if count == 1 else f"None of the {count:,} requests fits. Shortest: {reason}"

    def shortened_answers(self, plan: Room) -> list[int]:
        """The `max_tokens` of each request whose answer gets less room than it wants."""
        rooms = []
        for index, lengths in self._fits(plan):
            size, prompt, room = self.sizes[index], self.turns[index].prompt, lengths.max_tokens
            if room < wanted_output(size) and lengths.prompt_tokens < len(prompt.token_ids):
                room = answer_room(size, len(self._clip(prompt, lengths)[0]), plan.max_length)
            if room < wanted_output(size):
                rooms.append(room)
        return rooms

    def only_prefixes(self, prefixes: Mapping[int, list[int]]) -> "Workload":
        """A workload that only leaves these prefixes, given by request, in the prefix cache."""
        shorter = copy.copy(self)
        shorter.turns, shorter.sizes, shorter._segments = [], [], {}
        shorter.times = dict.fromkeys(range(len(prefixes)), 0.0)
        first_turns = list(self.times)
        for index, token_ids in prefixes.items():
            first = first_turns[bisect(first_turns, index) - 1]  # its images are in later turns too
            spec = RequestSpec(prompt_token_ids=tuple(self._encoder.checked(token_ids)))
            shorter.turns.append(Turn(spec, self.turns[first].prompt._replace(token_ids=token_ids)))
            shorter.sizes.append(RequestSize(len(token_ids), 1, self.sizes[first].image_tokens))
        return shorter

    def continues(self, index: int) -> bool:
        """Whether another turn follows this request."""
        return index + 1 < len(self.turns) and self.turns[index + 1].is_later

    def prepare(self, index: int, plan: Room, arrival_s: float) -> PreparedRequest:
        """Prepare the first turn of a conversation."""
        turn, size = self.turns[index], self.sizes[index]
        if turn.error:
            return self._not_running(index, turn.prompt, arrival_s, turn.error)
        return self._fitted(index, turn.prompt, size, plan, self._may_clip(index), arrival_s)

    def next_turn(
        self, before: PreparedRequest, answer: str, plan: Room, arrival_s: float
    ) -> PreparedRequest:
        index = before.index + 1
        if before.error or before.messages is None:
            error = f"The turn before it, request {before.index}, was rejected."
            return self._not_running(index, self.turns[index].prompt, arrival_s, error)
        answer = parse_reply(answer, before.reply_format, before.settings).remembered
        chat = continued(before.messages, answer, self.turns[index].prompt.text or "")
        prompt = self._encoder.encode_chat(chat, before.settings)
        planned = self.sizes[index]
        # Read back as text, an answer can take more tokens than were generated and planned for.
        clip = (self._config.clip or fits(planned, plan.max_length)) and prompt.may_be_clipped
        size = RequestSize(len(prompt.token_ids), planned.max_tokens)
        return self._fitted(index, prompt, size, plan, clip, arrival_s)

    def unsent(self, index: int) -> Iterator[PreparedRequest]:
        """This request and the turns after it, for the record of a cancelled run."""
        for turn in count(index):
            yield self._not_running(turn, self.turns[turn].prompt, self.times.get(index, 0.0))
            if not self.continues(turn):
                return

    def _add_conversation(self, spec: RequestSpec) -> None:
        settings = self._settings.overridden(spec.output)
        max_tokens = self._max_tokens(spec, settings)
        check_token_ids(settings, self._vocab_size)
        if spec.prompt_length and self._config.image:
            raise InputError("A prompt that is only a length takes no image. Drop image.")
        if spec.prompt_length and (settings.tools or settings.must_call):
            raise InputError("A prompt that is only a length takes no tools. Drop them.")
        if spec.prompt_length:
            self.turns.append(self._first_turn(spec, NO_PROMPT, settings))
            self.sizes.append(RequestSize(spec.prompt_length, max_tokens))
            return
        prompt = self._encoder.encode(spec, settings)
        self.turns.append(first := self._first_turn(spec, prompt, settings))
        image_tokens = tuple(placed.image.tokens for placed in prompt.images)
        self.sizes.append(RequestSize(len(prompt.token_ids), max_tokens, image_tokens))
        answer_tokens = spare = 0
        for message in spec.later_turns[: self._config.turns - 1]:
            if prompt.chat is None:
                raise InputError("Later turns need a chat template. Drop raw, or set turns to 1.")
            if settings.continue_final_message:
                raise InputError("Later turns cannot be continued. Set turns to 1.")
            prompt = self._encoder.encode_chat(continued(prompt.chat, "", message), settings)
            answer_tokens += wanted_output(self.sizes[-1])
            self.turns.append(Turn(spec, Prompt((), message), True, first.matcher))
            spare += SPARE_TOKENS_PER_ANSWER
            length = len(prompt.token_ids) + answer_tokens
            self.sizes.append(RequestSize(length, max_tokens, spare_tokens=spare))

    def _first_turn(self, spec: RequestSpec, prompt: Prompt, settings: OutputSettings) -> Turn:
        if self._grammars is None:
            return Turn(spec, prompt)
        try:
            return Turn(spec, prompt, matcher=self._grammars.matcher(settings, prompt.reply_format))
        except InputError as error:
            return Turn(spec, prompt, error=str(error))

    def _max_tokens(self, spec: RequestSpec, settings: OutputSettings) -> int | None:
        if settings.prefill_only:
            return 0
        if own := spec.output.get("max_tokens"):
            return int(own)
        length = spec.output_length
        if spec.recorded_answer:
            length = self._encoder.count(spec.recorded_answer)
        default = settings.min_tokens if settings.min_tokens > DEFAULT_MAX_TOKENS else None
        max_tokens = settings.max_tokens and max(settings.max_tokens, settings.min_tokens)
        return min(filter(None, (length, max_tokens)), default=default)

    def _may_clip(self, index: int) -> bool:
        return self._config.clip and self.turns[index].prompt.may_be_clipped

    def _fitted(
        self,
        index: int,
        prompt: Prompt,
        size: RequestSize,
        plan: Room,
        clip: bool,
        arrival_s: float,
    ) -> PreparedRequest:
        lengths = fit(size, plan.max_length, clip)
        if lengths is None:
            error = rejection(size, plan, prompt)
            return self._not_running(index, prompt, arrival_s, error)
        is_cut = lengths.prompt_tokens < size.prompt_tokens
        if segments := self._segments.get(index):
            segment_tokens = self.turns[index].spec.prefix_id_tokens
            token_ids = self._random_prompts.tokens(segments, lengths.prompt_tokens, segment_tokens)
            cut = Cut(lengths.prompt_tokens, None) if is_cut else None
        elif is_cut:
            token_ids, cut = self._clipped.get(index) or self._clip(prompt, lengths)
        else:
            token_ids, cut = list(prompt.token_ids), None
        max_tokens = answer_room(size, len(token_ids), plan.max_length)
        has_room = max_tokens == wanted_output(size)
        return PreparedRequest(
            index=index,
            prompt_token_ids=token_ids,
            settings=self._settings_of(index, max_tokens),
            prompt=prompt.text,
            messages=prompt.chat,
            arrival_s=arrival_s,
            error=None,
            clipped=not fits(size, plan.max_length),
            images=prompt.images,
            length_limit=self._own_limit(index) if has_room else plan.limited_by,
            cut=cut,
            reply_format=prompt.reply_format,
            matcher=self.turns[index].matcher,
        )

    def _own_limit(self, index: int) -> LengthLimit:
        spec = self.turns[index].spec
        max_tokens = spec.output.get("max_tokens") or self._settings.max_tokens
        has_set_length = spec.output_length or spec.recorded_answer
        is_capped = self.sizes[index].max_tokens == max_tokens
        return "output_length" if has_set_length and not is_capped else "max_tokens"

    def _clip(self, prompt: Prompt, lengths: Fit) -> tuple[list[int], Cut | None]:
        return clip_prompt(self._encoder, prompt, lengths.prompt_tokens, self._config.clip_side)

    def _fits(self, plan: Room) -> Iterator[tuple[int, Fit]]:
        for index, size in enumerate(self.sizes):
            if lengths := fit(size, plan.max_length, self._may_clip(index)):
                yield index, lengths

    def _not_running(
        self, index: int, prompt: Prompt, arrival_s: float, error: str | None = None
    ) -> PreparedRequest:
        settings = self._settings_of(index, wanted_output(self.sizes[index]))
        token_ids = [] if prompt.abridged else list(prompt.token_ids)
        return PreparedRequest(
            index, token_ids, settings, prompt.text, prompt.chat, arrival_s, error
        )

    def _settings_of(self, index: int, max_tokens: int) -> OutputSettings:
        spec = self.turns[index].spec
        has_set_length = spec.prompt_length or spec.output_length or spec.recorded_answer
        samples = spec.output.get("temperature", self._settings.temperature) > 0
        changes = {
            "ignore_eos": self._settings.ignore_eos or bool(has_set_length),
            "seed": (self._settings.seed + samples * index * SEED_STRIDE) % SEEDS,
            **spec.output,
            "max_tokens": max(max_tokens, 1),
        }
        return self._settings.overridden(changes)


def stand_in_tokenizer(config: RunConfig) -> Tokenizer | None:
    """For a model with no tokenizer: bytes will do where only the text's length matters."""
    return ByteTokenizer() if config.random_weights or config.workload in BUILTINS else None
