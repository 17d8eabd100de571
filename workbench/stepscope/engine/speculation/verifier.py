"""The host's side of verification: trees go into a plan, and their outcome into the record.

The device accepts drafts by itself. The host finds the same paths a step later, from the samples.
"""

from collections.abc import Callable
from functools import partial

from tokenizers import Tokenizer

from stepscope.engine.devices import Stopwatch
from stepscope.engine.profiling import label
from stepscope.engine.runner.runner import STEPS_IN_FLIGHT, Runner
from stepscope.engine.speculation.drafter import Drafter, LastStep
from stepscope.engine.speculation.switch import AutoSwitch
from stepscope.engine.step import LaunchedStep
from stepscope.models.text.token_text import TokenTexts
from stepscope.scheduler.draft_tree import Tree, TreeShape, chain, present
from stepscope.scheduler.plan import LENGTH, Plan, flat_fields
from stepscope.scheduler.scheduler import Scheduler
from stepscope.scheduler.sequence import Sequence
from stepscope_storage.run_file.rows import Drafts, StepRow

# The fields of `Drafts.nodes`, the record of a step's trees.
DRAFT_FIELDS = 4
DRAFT_REQUEST, DRAFT_PARENT, DRAFT_TOKEN, DRAFT_ACCEPTED = flat_fields(DRAFT_FIELDS)
MAX_CAPTURED_BATCH = 16
"""A larger step takes long enough to hide the launches of its drafting."""


class Speculation:
    def __init__(
        self,
        drafter: Drafter,
        scheduler: Scheduler,
        runner: Runner,
        tokenizer: Tokenizer | None,
        automatic: bool,
    ) -> None:
        self._drafter, self._scheduler, self._runner = drafter, scheduler, runner
        self._token_texts = TokenTexts(tokenizer) if tokenizer else None
        self._switch = AutoSwitch() if automatic else None
        self._tokens_with_text: set[int] = set()
        forward = runner.forward
        self._stopwatches = [forward.device.stopwatch() for _ in range(STEPS_IN_FLIGHT)]
        self._timed: dict[int, Stopwatch] = {}
        """Those in use, by step."""
        self._last = LastStep(Plan(-1, 0.0), forward.spans[:0], forward.hidden)
        self._in_flight: Plan | None = None
        """The last plan, until it is committed."""
        self._unverified: dict[Sequence, int] = {}
        """The depths of its trees that have drafts."""
        batches = range(1, min(forward.largest.spans, MAX_CAPTURED_BATCH) + 1)
        self._captured = {n: self._capture(n) for n in batches if drafter.capturable}

    @property
    def _on(self) -> bool:
        return self._switch is None or self._switch.on

    def may_overlap(self) -> bool:
        """Whether the next step can be planned before the one in flight has been read."""
        return not self._unverified or self._scheduler.has_room_beside(self._unverified)

    def schedule(self, time_s: float) -> Plan:
        return self._scheduler.schedule(
            time_s, self._add_drafts if self._on else None, self._unverified
        )

    def launch(self, plan: Plan) -> LaunchedStep:
        if plan.speculating and self._drafter.needs_blocks:
            self._draft(plan)
        step, forward = self._runner.launch(plan), self._runner.forward
        self._last = LastStep(plan, forward.spans[: len(plan.sequences)], forward.hidden)
        self._in_flight = plan
        trees = ((plan.sequences[index], tree) for index, tree in plan.trees.items())
        self._unverified = {sequence: tree.depth for sequence, tree in trees if tree.depth}
        self._drafter.observe(self._last)
        return step

    def commit(self, step: LaunchedStep) -> Drafts | None:
        """Tell the scheduler and the plans what was accepted. Returns the record of the drafts."""
        plan, following = step.plan, self._in_flight
        if following is plan:
            following, self._in_flight, self._unverified = None, None, {}
        if not plan.speculating:
            return None
        accepted = {plan.sequences[index]: len(path) - 1 for index, path in step.paths.items()}
        later_drafts = {}
        if following:
            following.advance(accepted)
            later_drafts = {
                following.sequences[i]: len(tree) - 1 for i, tree in following.trees.items()
            }
        for sequence, count in accepted.items():
            self._scheduler.accept_drafts(sequence, count, later_drafts.get(sequence, 0))

        nodes: list[int] = []
        for index, tree in step.trees.items():
            # A request that ended while this step was in flight has no path, and no use for drafts.
            path = step.paths.get(index)
            own = _recorded(plan.sequences[index].index, tree, path) if path else []
            if missing := len(tree.tokens) - max(len(own) // DRAFT_FIELDS, 1):
                plan.drop_nodes(index, missing)
            nodes += own
        stopwatch = self._timed.pop(plan.step, None)
        draft_ms = stopwatch.wait_ms() if stopwatch else 0.0
        return Drafts(draft_ms, nodes, self._new_token_texts(nodes[DRAFT_TOKEN]))

    def update_switch(self, plan: Plan, row: StepRow) -> None:
        if self._switch:
            self._switch.observe(row, plan.speculating)

    def _add_drafts(self, plan: Plan) -> None:
        """Divide what is left of the token budget and the cache evenly among the trees."""
        plan.speculating = True
        if self._in_flight and plan.tokens == 1 and not self._drafter.is_promising(*plan.sequences):
            return
        if not self._drafter.needs_blocks:
            self._draft(plan)
        last, lengths = self._last.plan, plan.spans[LENGTH]
        # Drafts are verified against the raw logits.
        sampled = (last.sequences[index] for index in last.sampling)
        drafted_for = {sequence for sequence in sampled if not sequence.processes_logits}
        trees = {index: chain(0) for index in plan.sampling if lengths[index] == 1}
        indices = [index for index in trees if plan.sequences[index] in drafted_for]
        spare = self._runner.draft_budget(plan)
        for served, index in enumerate(indices):
            allowance = min(-(-spare // (len(indices) - served)), self._drafter.max_nodes - 1)
            trees[index] = self._propose(plan, plan.sequences[index], allowance)
            spare -= len(trees[index]) - 1
        plan.attach_trees(trees)

    def _propose(self, plan: Plan, sequence: Sequence, allowance: int) -> TreeShape:
        depth = sequence.final_length - sequence.known
        drafts = self._scheduler.drafts_that_fit(plan, sequence, allowance) if depth > 0 else 0
        if not drafts:
            return chain(0)
        tree = self._drafter.propose(sequence, 1 + drafts, depth)
        if self._drafter.leaves_gaps and not self._in_flight:
            tree = tree.without_gaps(self._drafter.tables.drafts[sequence.row].tolist())
        self._scheduler.allocate_drafts(plan, sequence, len(tree) - 1)
        return tree

    def _capture(self, batch: int) -> Callable[[], None]:
        forward, plan = self._runner.forward, self._last.plan
        last = LastStep(plan, forward.spans[:batch], forward.hidden)
        return forward.captured(partial(self._drafter.draft, plan, last))

    def _draft(self, plan: Plan) -> None:
        stopwatch = self._timed[plan.step] = self._stopwatches[plan.step % STEPS_IN_FLIGHT]
        last = self._last
        with label("draft"):
            stopwatch.start()
            if last.plan.sampling and (replay := self._captured.get(len(last.plan.sequences))):
                replay()
            elif last.plan.sampling or self._drafter.needs_blocks:
                self._drafter.draft(plan, last)
            stopwatch.stop()

    def _new_token_texts(self, tokens: list[int]) -> dict[int, str]:
        new, texts = set(tokens) - self._tokens_with_text, self._token_texts
        self._tokens_with_text |= new
        return {token: texts.text_of(token) for token in new} if texts else {}


def _recorded(request: int, tree: Tree, path: list[int]) -> list[int]:
    """The nodes that have tokens, as `Drafts.nodes`. A root without drafts is not recorded."""
    kept, parents = present(*tree)
    if len(kept) == 1:
        return []
    nodes = [request] * (DRAFT_FIELDS * len(kept))
    nodes[DRAFT_PARENT], nodes[DRAFT_TOKEN] = parents, [tree.tokens[node] for node in kept]
    nodes[DRAFT_ACCEPTED] = [int(node in path) for node in kept]
    return nodes
