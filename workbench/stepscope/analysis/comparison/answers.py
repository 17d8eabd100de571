"""A request's answers side by side, with the first differing token marked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stepscope.analysis.comparison.outputs import Difference
from stepscope.analysis.comparison.sides import Side, has_outputs
from stepscope_storage.store import Store


@dataclass(frozen=True)
class MarkedAnswer:
    label: str
    before: str
    marked: str | None
    """The text of the first differing token, or a placeholder; None if nothing differs."""
    after: str
    note: str = ""
    """What the difference means."""


def requests_to_show(
    store: Store, sides: Sequence[Side], differences: Sequence[Difference]
) -> list[int]:
    """Every request, with those that differ first and those to investigate before the rest."""
    ranked = sorted(differences, key=lambda difference: difference.kind != "investigate")
    requests = store.reader(sides[0].first.id).prompt_lengths() if has_outputs(sides) else {}
    return list(dict.fromkeys([*(difference.request for difference in ranked), *requests]))


def marked_answers(
    store: Store, sides: Sequence[Side], differences: Sequence[Difference], request: int
) -> list[MarkedAnswer]:
    """A request's answer on each side. The baseline is marked at the earliest difference."""
    own = [difference for difference in differences if difference.request == request]
    earliest = min((each.position for each in own if not each.in_prompt), default=None)
    answers = [_marked(store, sides[0].label, sides[0].first.id, request, earliest)]
    by_side = {difference.side: difference for difference in own}
    for index, side in enumerate(sides):
        if found := by_side.get(index):
            label = side.label if found.run == side.first.id else f"{side.label}, run {found.run}"
            answer = _marked(
                store, label, found.run, request, None if found.in_prompt else found.position
            )
            answers.append(replace(answer, note=f"{found.place.capitalize()}. {found.explanation}"))
        elif index:
            answers.append(_marked(store, side.label, side.first.id, request, None))
    return answers


def _marked(
    store: Store, label: str, run_id: str, request: int, position: int | None
) -> MarkedAnswer:
    reader = store.reader(run_id)
    if position is None:
        return MarkedAnswer(label, reader.text(request), None, "")
    tokens = reader.tokens(request)
    before = "".join(token.text for token in tokens[:position])
    if position >= len(tokens):
        return MarkedAnswer(label, before, "⟨end⟩", "")
    token, after = tokens[position], "".join(token.text for token in tokens[position + 1 :])
    # An end-of-sequence token, or the first byte of a character, has no text of its own.
    return MarkedAnswer(label, before, token.text or f"⟨token {token.token_id}⟩", after)
