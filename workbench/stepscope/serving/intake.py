"""Turns a client's call into the engine's requests: template, tokens, settings and seeds."""

import threading
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher

from stepscope.config import RunConfig
from stepscope.config.requests.json_values import JSON_SETTINGS
from stepscope.config.requests.output import SEEDS, OutputSettings
from stepscope.engine.detokenizer import decoding_context
from stepscope.errors import InputError
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.replies.constraints import check_token_ids
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.sizing import RequestSize
from stepscope.serving.defaults import default_sampling
from stepscope.serving.link import Accepted, Call, GivenPrompt, Refused, Tokenize, Tokenized
from stepscope.workloads.clipping import clip_prompt
from stepscope.workloads.encoding import MARGIN_TOKENS, Prompt, PromptEncoder
from stepscope.workloads.fitting import Fit, answer_room, fit, fits, rejection, wanted_output
from stepscope.workloads.prepared import PreparedRequest
from stepscope.workloads.workload import stand_in_tokenizer

EXCERPT_CHARACTERS = 1000
MAX_SCORES = 1_000_000


class Intake:
    """Numbers the requests as they come. The run's output settings are their defaults."""

    def __init__(self, config: RunConfig, checkpoint: Checkpoint, plan: CachePlan) -> None:
        self._config, self._plan = config, plan
        self._tokenizer = checkpoint.tokenizer
        self._defaults, self._grammars = config.output, checkpoint.grammars
        self._sampling_defaults = self._defaults.overridden(default_sampling(config, checkpoint))
        tokenizer = checkpoint.tokenizer or stand_in_tokenizer(config)
        self._vocab_size = vocab_size = checkpoint.model_config.vocab_size
        self._encoder = PromptEncoder(
            config, tokenizer, vocab_size, plan.max_length, checkpoint.vision
        )
        self._count, self._numbering = 0, threading.Lock()
        check_token_ids(self._defaults, vocab_size)
        self._grammars.matcher(self._defaults, None)
        with suppress(InputError):  # now, since later it would stall every stream
            _ = self._grammars.vocabulary

    def prepare(self, call: Call) -> list[PreparedRequest]:
        """A request for each choice; or, if a prompt does not fit, that one alone, rejected."""
        defaults = self._defaults if "temperature" in call.output else self._sampling_defaults
        settings = defaults.overridden(call.output)
        if settings.stop and not self._tokenizer:
            raise InputError("The model has no tokenizer, so no text can match stop. Drop it.")
        check_token_ids(settings, self._vocab_size)
        fitting = []
        for spec in call.prompts:
            prompt = self._encoder.encode(spec, settings)
            _refuse_unreadable_calls(prompt)
            size = self._size(call, prompt)
            if not self._fit(prompt, size):
                with self._numbering:
                    return [self._request(call, prompt, size, settings)]
            fitting.append((prompt, size, self._grammars.matcher(settings, prompt.reply_format)))
        _check_scores(settings, call.choices * sum(size.prompt_tokens for _, size, _ in fitting))
        with self._numbering:  # a call's requests are neighbours
            return [
                self._request(call, prompt, size, self._seeded(settings, call, choice), matcher)
                for prompt, size, matcher in fitting
                for choice in range(call.choices)
            ]

    def response(self, call: Call, requests: list[PreparedRequest]) -> Accepted | Refused:
        """The message that tells the API whether a prepared call was accepted."""
        if too_long := requests[0].error:
            return Refused(too_long, "context_length_exceeded")
        prompts = {request.index: request.prompt_token_ids for request in requests}
        tokenizer = self._tokenizer
        contexts = [
            decoding_context(tokenizer, ids) if tokenizer else [] for ids in prompts.values()
        ]
        lengths = {index: len(prompt) for index, prompt in prompts.items()}
        given = [
            GivenPrompt(request.prompt_token_ids, None if request.cut else request.prompt)
            for request in (requests if call.wants_prompts else ())
        ]
        return Accepted(lengths, contexts, requests[0].reply_format, given)

    def tokenize(self, asked: Tokenize) -> Tokenized:
        prompt = self._encoder.encode(asked.prompts[0], self._defaults.overridden(asked.output))
        if prompt.abridged:
            raise InputError(f"The chat is far over {self._plan.max_length:,} tokens. Shorten it.")
        return Tokenized(list(prompt.token_ids))

    def _fit(self, prompt: Prompt, size: RequestSize) -> Fit | None:
        return fit(size, self._plan.max_length, self._config.clip and prompt.may_be_clipped)

    def _size(self, call: Call, prompt: Prompt) -> RequestSize:
        """The client's max_tokens must fit. A default shrinks to the space that is left."""
        length = len(prompt.token_ids)
        space = self._plan.max_length - length
        asked = self._max_tokens(call)
        if call.output.get("prefill_only"):
            return RequestSize(length, 0)
        if "max_tokens" in call.output or (space <= 0 and self._config.clip):
            return RequestSize(length, asked)
        return RequestSize(length, min(asked or space, space) if space > 0 else None)

    def _max_tokens(self, call: Call) -> int | None:
        """None if the answer may take whatever room there is."""
        if "max_tokens" in call.output:
            return int(call.output["max_tokens"])
        default = self._defaults.max_tokens or call.default_max_tokens
        return default and max(default, call.output.get("min_tokens", self._defaults.min_tokens))

    def _seeded(self, settings: OutputSettings, call: Call, choice: int) -> OutputSettings:
        """Unless the client gives a seed, asking again samples another output."""
        offset = choice if "seed" in call.output else self._count
        return settings.model_copy(update={"seed": (settings.seed + offset) % SEEDS})

    def _request(
        self,
        call: Call,
        prompt: Prompt,
        size: RequestSize,
        settings: OutputSettings,
        matcher: LLMatcher | None = None,
    ) -> PreparedRequest:
        lengths = self._fit(prompt, size)
        error = None if lengths else rejection(size, self._plan, prompt, to_a_client=True)
        is_huge = size.prompt_tokens >= self._plan.max_length + MARGIN_TOKENS
        token_ids = [] if is_huge else list(prompt.token_ids)
        cut, max_tokens, max_length = None, wanted_output(size), self._plan.max_length
        if lengths:
            if (room := lengths.prompt_tokens) < size.prompt_tokens:
                token_ids, cut = clip_prompt(self._encoder, prompt, room, self._config.clip_side)
            max_tokens = answer_room(size, len(token_ids), max_length)
        lacks_room = max_length - len(token_ids) == max_tokens != self._max_tokens(call)
        if is_huge:  # or a client could fill the disk with requests that cost it nothing
            excerpt = prompt.text and f"{prompt.text[:EXCERPT_CHARACTERS]}…"
            prompt = prompt._replace(text=excerpt, chat=None)
            cut = cut and cut._replace(kept=None)
        if error:
            settings = settings.model_copy(
                update=dict.fromkeys(JSON_SETTINGS) | {"tool_choice": "auto"}
            )
        self._count += 1
        return PreparedRequest(
            index=self._count - 1,
            prompt_token_ids=token_ids,
            settings=settings.model_copy(update={"max_tokens": max(max_tokens, 1)}),
            prompt=prompt.text,
            messages=prompt.chat and list(map(_without_pixels, prompt.chat)),
            arrival_s=0.0,
            error=error,
            clipped=bool(lengths) and not fits(size, max_length),
            length_limit=self._plan.limited_by if lacks_room else "max_tokens",
            cut=cut,
            cache_salt=call.cache_salt,
            images=prompt.images if lengths else (),
            reply_format=prompt.reply_format,
            matcher=matcher,
        )


def _check_scores(settings: OutputSettings, tokens: int) -> None:
    if (
        settings.prompt_logprobs is not None
        and tokens * (1 + settings.prompt_logprobs) > MAX_SCORES
    ):
        raise InputError(
            f"That would be over {MAX_SCORES:,} log-probabilities of prompts. "
            "Ask for fewer, or send the prompts in parts."
        )


def _refuse_unreadable_calls(prompt: Prompt) -> None:
    """An agent would take the text of such a call for the final answer."""
    may_call = prompt.settings.tools and prompt.settings.tool_choice != "none"
    if may_call and not (prompt.reply_format and prompt.reply_format.reads_calls):
        raise InputError(
            "Stepscope cannot read this model's own tool calls. Set tool_choice to required or "
            "none, or use a model that calls as Qwen, Hermes, Llama 3, Mistral or gpt-oss does."
        )


def _without_pixels(message: dict[str, Any]) -> dict[str, Any]:
    """An agent sends all its images with every turn, so the record keeps only their places."""
    images = [{"at": image["at"]} for image in message.get("images", ())]
    return message | {"images": images} if images else message
