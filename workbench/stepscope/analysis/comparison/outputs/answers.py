"""A request's prompts and answers side by side, with the first differing token marked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from stepscope.analysis.comparison.outputs.differences import Difference
from stepscope.analysis.comparison.sides import Side, any_over_http, has_outputs
from stepscope_storage.run_file.rows import RequestRow
from stepscope_storage.store import Store

_SYMBOLS = {"\n": "↵\n", "\t": "⇥", "\r": "␍"}


@dataclass(frozen=True)
class MarkedAnswer:
    label: str
    run: str
    before: str
    marked: str | None
    """The first differing token, made visible, or a placeholder; None if nothing differs."""
    after: str
    note: str = ""
    """What the difference means."""
    prompt: str = ""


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
    marked = partial(_marked_text if any_over_http(sides) else _marked, store)
    answers = [marked(sides[0].label, sides[0].first.id, request, earliest)]
    by_side = {difference.side: difference for difference in own}
    for index, side in enumerate(sides):
        if found := by_side.get(index):
            label = side.label if found.run == side.first.id else f"{side.label}, run {found.run}"
            answer = marked(label, found.run, request, None if found.in_prompt else found.position)
            answers.append(replace(answer, note=f"{found.place.capitalize()}. {found.explanation}"))
        elif index:
            answers.append(marked(side.label, side.first.id, request, None))
    prompts = _prompts(store, [answer.run for answer in answers], request)
    marks = _visible([answer.marked for answer in answers])
    return [
        replace(answer, marked=mark, prompt=prompt)
        for answer, mark, prompt in zip(answers, marks, prompts, strict=True)
    ]


def shared_prompt(answers: Sequence[MarkedAnswer]) -> str | None:
    """The prompt to show once above the answers. None if each must show its own."""
    return answers[0].prompt if len({answer.prompt for answer in answers}) == 1 else None


def _prompts(store: Store, run_ids: Sequence[str], request: int) -> list[str]:
    """Each run's last message, or its whole chat if only that tells them apart."""
    found = (store.reader(run_id).requests(request, request + 1) for run_id in run_ids)
    rows = [each[0] if each else None for each in found]
    last, whole = list(map(_last_message, rows)), list(map(_whole_chat, rows))
    return whole if len(set(whole)) > len(set(last)) else last


def _last_message(row: RequestRow | None) -> str:
    if row is None:
        return "(no such request)"
    return row.prompt or f"({len(row.prompt_token_ids):,} token ids)"


def _whole_chat(row: RequestRow | None) -> str:
    chat = row.messages if row else None
    return "\n".join(f"{m['role']}: {m['content']}" for m in chat or ()) or _last_message(row)


def _visible(tokens: Sequence[str | None]) -> list[str | None]:
    """With symbols for whitespace. Most words start with a space, so it shows only if it counts."""
    texts = {token for token in tokens if token}
    bare = {text.replace(" ", "") for text in texts}
    spaces_count = len(bare) < len(texts) or not all(map(str.strip, texts))
    symbols = _SYMBOLS | {" ": "␣"} if spaces_count else _SYMBOLS

    def shown(char: str) -> str:
        return symbols.get(char, char if char.isprintable() else f"⟨U+{ord(char):04X}⟩")

    return [token and "".join(map(shown, token)) for token in tokens]


def _marked(
    store: Store, label: str, run_id: str, request: int, position: int | None
) -> MarkedAnswer:
    reader = store.reader(run_id)
    if position is None:
        return MarkedAnswer(label, run_id, reader.text(request), None, "")
    tokens = reader.tokens(request)
    before = "".join(token.text for token in tokens[:position])
    if position >= len(tokens):
        return MarkedAnswer(label, run_id, before, "⟨end⟩", "")
    token, after = tokens[position], "".join(token.text for token in tokens[position + 1 :])
    # An end-of-sequence token, or the first byte of a character, has no text of its own.
    return MarkedAnswer(label, run_id, before, token.text or f"⟨token {token.token_id}⟩", after)


def _marked_text(
    store: Store, label: str, run_id: str, request: int, position: int | None
) -> MarkedAnswer:
    text = store.reader(run_id).text(request)
    if position is None:
        return MarkedAnswer(label, run_id, text, None, "")
    before, rest = text[:position], text[position:]
    return MarkedAnswer(label, run_id, before, rest[:1] or "⟨end⟩", rest[1:])
