"""The rules for a run's tags and notes, which several tabs and commands may edit at once."""

from collections.abc import Iterable


def clean_tags(tags: Iterable[str]) -> list[str]:
    """Each tag once, without the spaces around it. A blank one is dropped."""
    return list(dict.fromkeys(filter(None, map(str.strip, tags))))


def merged_notes(before: str, edited: str, stored: str) -> str:
    """The notes after an edit of `before`, when someone else may have made them `stored`."""
    if stored in (before, edited):
        return edited
    if edited == before:
        return stored
    added = stored.removeprefix(f"{before}\n") if before else stored
    return "\n\n".join(filter(None, (edited, added.strip("\n"))))
