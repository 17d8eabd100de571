"""A training from start to end: the model answers, heads are fitted, measured and saved."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from stepscope.config import RunConfig
from stepscope.drafters.medusa.training import measuring
from stepscope.drafters.medusa.training.examples import Examples, split_examples
from stepscope.drafters.medusa.training.fitting import fit_heads
from stepscope.drafters.medusa.training.output import check_output
from stepscope.drafters.medusa.training.results import TrainingResult
from stepscope.drafters.medusa.training.saving import save_heads
from stepscope.drafters.medusa.training.settings import TrainingSettings
from stepscope.drafters.medusa.training.transcripts import TranscriptRecorder
from stepscope.errors import InputError
from stepscope.models.decoder import Decoder
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.model_config import ELEMENT_BYTES
from stepscope.worker.executor import CancelledEarly, Executor, advising_on_memory, report_or_stop
from stepscope.worker.training_job import TrainingJob
from stepscope.workloads.workload import Workload

STATE_COPIES = 2  # while the answers' states are joined into one tensor


def train(executor: Executor, config: RunConfig, job: TrainingJob) -> None:
    """Returns when the heads are saved or the job was cancelled. `config` is resolved."""
    settings = TrainingSettings.parse(job.settings)
    check_output(Path(settings.output))
    with suppress(CancelledEarly), advising_on_memory(config.device, "Train fewer heads"):
        _train(executor, config, settings, job)


def _train(
    executor: Executor, config: RunConfig, settings: TrainingSettings, job: TrainingJob
) -> None:
    decoder, training, held_out = _answer(executor, config, settings.heads, job)

    def on_step(done: float, losses: list[float]) -> None:
        report_or_stop(job, "Training the heads", done)
        job.add_losses(done * settings.epochs, losses, done)

    heads = fit_heads(training, decoder.head(), settings, config.seed, on_step)
    progress = partial(report_or_stop, job, "Measuring on held-out prompts")
    ranks = measuring.right_ranks(heads, decoder.head(), held_out, progress)
    accuracies = measuring.rank_accuracies(ranks, held_out)
    choices = measuring.choose_tree(accuracies, settings.drafts)
    result = TrainingResult(
        accuracies=accuracies,
        choices=choices,
        estimated_tokens_per_step=measuring.replayed_tokens_per_step(ranks, held_out, choices),
        training_prompts=training.prompts,
        training_tokens=len(training.states),
        held_out_prompts=held_out.prompts,
        held_out_tokens=len(held_out.states),
    )
    report_or_stop(job, "Saving")
    save_heads(Path(settings.output), heads, config.model, decoder.model_config, result)
    job.conclude(result)


def _answer(
    executor: Executor, config: RunConfig, heads: int, job: TrainingJob
) -> tuple[Decoder, Examples, Examples]:
    listener = TranscriptRecorder(partial(job.report, "Answering the prompts"))

    def listen(
        config: RunConfig, target: Checkpoint, workload: Workload, *_: object
    ) -> TranscriptRecorder:
        listener.expect(workload)
        _check_memory(listener.most_tokens, target.model_config.hidden_size, config)
        return listener

    executor.execute(config, job, make_drafter=listen)
    executor.drop_cached_blocks()
    report_or_stop(job, "Training the heads", 0.0)
    return listener.decoder, *split_examples(listener.take_transcripts(), heads, config.seed)


def _check_memory(tokens: int, hidden_size: int, config: RunConfig) -> None:
    token_bytes = STATE_COPIES * hidden_size * ELEMENT_BYTES[config.dtype or "float32"]
    room = psutil.virtual_memory().available // token_bytes
    if tokens > room:
        raise InputError(
            f"The answers may reach {tokens:,} tokens, and the host's free memory holds the "
            f"hidden states of {room:,}. Lower limit or max_tokens."
        )
