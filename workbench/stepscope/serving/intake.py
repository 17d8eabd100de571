"""Turns a client's call into the engine's requests: template, tokens, settings and seeds."""

from stepscope.config import RunConfig
from stepscope.config.request import SEEDS, OutputSettings
from stepscope.engine.detokenizer import decoding_context
from stepscope.errors import InputError
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.sizing import RequestSize
from stepscope.serving.link import Accepted, Call, Refused
from stepscope.workloads.clipping import clip_prompt
from stepscope.workloads.encoding import MARGIN_TOKENS, Prompt, PromptEncoder
from stepscope.workloads.fitting import answer_room, fit, fits, rejection, wanted_output
from stepscope.workloads.prepared import PreparedRequest
from stepscope.workloads.workload import stand_in_tokenizer

EXCERPT_CHARACTERS = 1000


class Intake:
    """Numbers the requests as they come. The run's output settings are their defaults."""

    def __init__(self, config: RunConfig, checkpoint: Checkpoint, plan: CachePlan) -> None:
        self._config, self._plan = config, plan
        self._tokenizer = checkpoint.tokenizer
        self._defaults = OutputSettings.parse(
            config.model_dump(include=set(OutputSettings.model_fields))
        )
        tokenizer = checkpoint.tokenizer or stand_in_tokenizer(config)
        vocab_size = checkpoint.model_config.vocab_size
        self._encoder = PromptEncoder(
            config, tokenizer, vocab_size, plan.max_length, checkpoint.vision
        )
        self._count = 0

    def prepare(self, call: Call) -> list[PreparedRequest]:
        """A request for each choice; or, if a prompt does not fit, that one alone, rejected."""
        settings = self._defaults.changed(**call.output)
        if settings.stop and not self._tokenizer:
            raise InputError("The model has no tokenizer, so no text can match stop. Drop it.")
        fitting = []
        for prompt in map(self._encoder.encode, call.prompts):
            size = self._size(call, prompt)
            if not fit(size, self._plan.max_length, self._config.clip):
                return [self._request(call, prompt, size, settings)]
            fitting.append((prompt, size))
        return [
            self._request(call, prompt, size, self._seeded(settings, call, choice))
            for prompt, size in fitting
            for choice in range(call.choices)
        ]

    def response(self, requests: list[PreparedRequest]) -> Accepted | Refused:
        """The message that tells the API whether a prepared call was accepted."""
        if too_long := requests[0].error:
            return Refused(too_long, "context_length_exceeded")
        prompts = {request.index: request.prompt_token_ids for request in requests}
        tokenizer = self._tokenizer
        contexts = [
            decoding_context(tokenizer, ids) if tokenizer else [] for ids in prompts.values()
        ]
        return Accepted({index: len(prompt) for index, prompt in prompts.items()}, contexts)

    def _size(self, call: Call, prompt: Prompt) -> RequestSize:
        """The client's max_tokens must fit. A default shrinks to the space that is left."""
        length = len(prompt.token_ids)
        space = self._plan.max_length - length
        asked = self._max_tokens(call)
        if "max_tokens" in call.output or (space <= 0 and self._config.clip):
            return RequestSize(length, asked)
        return RequestSize(length, min(asked or space, space) if space > 0 else None)

    def _max_tokens(self, call: Call) -> int | None:
        """None if the answer may take whatever room there is."""
        return call.output.get("max_tokens") or self._defaults.max_tokens or call.default_max_tokens

    def _seeded(self, settings: OutputSettings, call: Call, choice: int) -> OutputSettings:
        """Unless the client gives a seed, asking again samples another output."""
        offset = choice if "seed" in call.output else self._count
        return settings.model_copy(update={"seed": (settings.seed + offset) % SEEDS})

    def _request(
        self, call: Call, prompt: Prompt, size: RequestSize, settings: OutputSettings
    ) -> PreparedRequest:
        lengths = fit(size, self._plan.max_length, self._config.clip)
        error = None if lengths else rejection(size, self._plan, prompt.abridged, to_a_client=True)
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
        self._count += 1
        return PreparedRequest(
            index=self._count - 1,
            prompt_token_ids=token_ids,
            settings=settings.model_copy(update={"max_tokens": max_tokens}),
            prompt=prompt.text,
            messages=prompt.chat,
            arrival_s=0.0,
            error=error,
            clipped=bool(lengths) and not fits(size, max_length),
            length_limit=self._plan.limited_by if lacks_room else "max_tokens",
            cut=cut,
            cache_salt=call.cache_salt,
        )
