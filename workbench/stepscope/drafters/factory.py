"""Builds the drafter that `speculate` names. A new drafter is registered here."""

from collections.abc import Callable
from functools import partial

from stepscope.config import RunConfig
from stepscope.config.combinations import NamedModel, refuse_draft_model
from stepscope.config.groups import ShardingSettings
from stepscope.config.plugin_loading import PLUGIN_FAULTS, describe_fault, load
from stepscope.config.requests.output import MAX_TREE_NODES, Lookahead
from stepscope.drafters.draft_model import ModelDrafter
from stepscope.drafters.lookahead import LookaheadDrafter
from stepscope.drafters.medusa.loading import open_medusa
from stepscope.drafters.ngram import NgramDrafter
from stepscope.engine.devices import Device
from stepscope.engine.loaded_model import LoadedModel, Report
from stepscope.engine.runner.execution_path import ExecutionPath
from stepscope.engine.speculation.drafter import Drafter, LastStep
from stepscope.errors import InputError, RunError
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.text.tokenizer import vocabulary_of
from stepscope.scheduler.plan import Plan
from stepscope.workloads.request_source import ExpectedRequests
from stepscope_kernels.inputs import NO_TOKEN

ONE_RANK = ShardingSettings().model_dump()


def open_drafter(
    config: RunConfig,
    target: Checkpoint,
    workload: ExpectedRequests,
    device: Device,
    path: ExecutionPath,
    report: Report,
) -> Drafter | None:
    """Refuses a drafter that does not fit the model, before the model's weights are loaded."""
    match config.speculate:
        case "ngram":
            return NgramDrafter(config.draft_tokens, path.ops)
        case "lookahead":
            sizes = set(workload.values_of("lookahead"))
            return LookaheadDrafter([Lookahead.parse(size) for size in sizes], device, path.ops)
        case "medusa":
            return open_medusa(config, target, device, partial(report, "Downloading the heads"))
        case "draft":
            settings = config.changed(model=config.draft_model, quantize=None, **ONE_RANK)
            draft = LoadedModel(settings, device, report)
            both = (draft.checkpoint, target)
            named = (NamedModel(c.model, c.model_config, vocabulary_of(c.tokenizer)) for c in both)
            refuse_draft_model(*named)
            return ModelDrafter(config, draft.load(report), device, path)
        case str(reference):
            return _user_drafter(reference, config.draft_tokens, target.model_config.vocab_size)
    return None


def _user_drafter(reference: str, draft_tokens: int | None, vocab_size: int) -> Drafter:
    kind = load("speculate", reference)
    if not (isinstance(kind, type) and issubclass(kind, Drafter)):
        raise InputError(
            f"speculate {reference} must be a subclass of {Drafter.__module__}.Drafter."
        )
    build: Callable[[int | None], Drafter] = kind
    try:
        drafter = build(draft_tokens)
    except PLUGIN_FAULTS as error:
        cause = describe_fault(error, reference)
        raise RunError(
            f"The drafter {reference} failed in __init__(draft_tokens). {cause}"
        ) from error
    nodes = getattr(drafter, "max_nodes", None)
    if not (isinstance(nodes, int) and 2 <= nodes <= MAX_TREE_NODES):
        raise InputError(
            f"The drafter {reference} must set max_nodes, from 2 to {MAX_TREE_NODES}. "
            f"It is {nodes!r}."
        )
    own_draft = drafter.draft

    def draft(plan: Plan, last: LastStep) -> None:
        """Kernels read embeddings unchecked, and to refuse an id the host would have to wait."""
        own_draft(plan, last)
        drafter.tables.drafts.clamp_(NO_TOKEN if drafter.leaves_gaps else 0, vocab_size - 1)

    drafter.draft = draft  # type: ignore[method-assign]
    return drafter
