"""The job of a scoring. It loads one side after the other, and records the figures alone."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial

from torch import Tensor

from stepscope.analysis.comparison.outputs.quality import why_unscorable
from stepscope.config import RunConfig
from stepscope.config.requests.spec import RequestSpec
from stepscope.errors import InputError
from stepscope.experiments.scoring import scoring_config
from stepscope.models.loading.checkpoint import Checkpoint, open_checkpoint
from stepscope.models.text.token_text import TokenTexts
from stepscope.models.text.tokenizer import vocabulary_of
from stepscope.worker.executor import Executor
from stepscope.worker.hooks import Cancelled, NullSink, report_or_stop
from stepscope.worker.jobs.job import Job
from stepscope.worker.quality.answers import Answer, choose_answers
from stepscope.worker.quality.divergence import quality_of
from stepscope.workloads.fitting import Room
from stepscope.workloads.prepared import PreparedRequest
from stepscope.workloads.sources.loading import load_dataset
from stepscope.workloads.workload import Workload
from stepscope_storage.catalog.records import RunInfo, Scoring
from stepscope_storage.store import Store


class ScoringJob(Job):
    def __init__(self, store: Store, scoring: Scoring, config: RunConfig) -> None:
        super().__init__(store, scoring.job, config)
        self._runs = store.run(scoring.baseline), store.run(scoring.other)
        self._side = ""

    def _execute(
        self, executor: Executor, config: RunConfig, keep_logits: bool
    ) -> dict[int, Tensor]:
        if refusal := why_unscorable(self._runs):
            raise InputError(refusal)
        with suppress(Cancelled):
            report_or_stop(self, "Reading the models")
            baseline, other = (open_checkpoint(scoring_config(run)) for run in self._runs)
            _refuse_other_vocabulary(baseline, other)
            reader = self._store.reader(self._runs[0].id)
            answers = choose_answers(reader, baseline.model_config.vocab_size)
            logits, other_logits = (self._logits(executor, run, answers) for run in self._runs)
            texts = TokenTexts(baseline.tokenizer.backend_tokenizer if baseline.tokenizer else None)
            quality = quality_of(answers, logits, other_logits, texts.text_of)
            self._store.scorings.keep_result(self._run.id, asdict(quality))
        return {}

    def report(self, stage: str, fraction: float | None = None) -> None:
        super().report(f"{stage}{self._side}", fraction)

    def _logits(self, executor: Executor, run: RunInfo, answers: Sequence[Answer]) -> list[Tensor]:
        self._side = f" (side {self._runs.index(run) + 1} of 2)"
        config = scoring_config(run)
        fed = [RequestSpec(prompt_token_ids=(*each.prompt, *each.tokens[:-1])) for each in answers]
        device = "cpu" if config.device == "cpu" else self._config.device
        self.sink = _Progress(partial(self.report, "Scoring the answers"), len(answers))
        logits = executor.execute(
            config.changed(requests=fed, device=device),
            self,
            keep_logits=True,
            read_requests=partial(_AnswerWorkload, answers),
        )
        if self.cancelled():
            raise Cancelled
        if len(logits) < len(answers):
            raise InputError(
                f"The baseline's requests are too long for the model or the memory of run "
                f"{run.id}. Compare runs with shorter prompts."
            )
        return [logits[index] for index in range(len(answers))]


class _AnswerWorkload(Workload):
    """Keeps only the logits that predict the answers: a long prompt's would take gigabytes."""

    def __init__(self, answers: Sequence[Answer], config: RunConfig, model: Checkpoint) -> None:
        sizes = model.model_config
        dataset = load_dataset(config)
        super().__init__(config, dataset, None, sizes.vocab_size, None, sizes.max_positions)
        self._answers = answers

    def prepare(self, index: int, plan: Room, arrival_s: float) -> PreparedRequest:
        request = super().prepare(index, plan, arrival_s)
        return replace(request, logits_from=len(self._answers[index].prompt) - 1)


class _Progress(NullSink):
    def __init__(self, report: Callable[[float], None], requests: int) -> None:
        self._report, self._requests, self._ended = report, requests, 0

    def add_step(self, record: object) -> float:
        self._report(self._ended / self._requests)
        return 0.0

    def end_request(self, *facts: object, **named: object) -> None:
        self._ended += 1


def _refuse_other_vocabulary(*models: Checkpoint) -> None:
    size, other_size = (model.model_config.vocab_size for model in models)
    tokens, other_tokens = (vocabulary_of(model.tokenizer) for model in models)
    if size != other_size:
        cause = f"vocabularies of {size:,} and {other_size:,} tokens"
    elif tokens and other_tokens and tokens != other_tokens:
        cause = "different tokenizers"
    else:
        return
    raise InputError(
        f"{' and '.join(model.model for model in models)} have {cause}, so their predictions "
        "cannot be compared. Use models with the same tokenizer."
    )
