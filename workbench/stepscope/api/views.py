"""How results show themselves: by attribute, in a line, and as HTML in a notebook."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from pydantic_core import from_json, to_json

_CELL = "text-align: left; padding: 0.15em 1.2em 0.15em 0"


class Document(dict[str, Any]):
    """A command's JSON, whose keys are attributes too, at any depth."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"There is no {name!r}. Use one of {', '.join(self)}.") from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


def as_document(value: Any) -> Any:
    """Through JSON, so that it equals what the command prints."""
    return _wrapped(from_json(to_json(value, inf_nan_mode="null")))


def _wrapped(value: Any) -> Any:
    if isinstance(value, dict):
        return Document({key: _wrapped(each) for key, each in value.items()})
    return list(map(_wrapped, value)) if isinstance(value, list) else value


def html_view(
    title: str,
    sentences: Iterable[str | None],
    table: Sequence[Sequence[str]],
    warnings: Iterable[str],
) -> str:
    """All of it is plain text. The classes keep Jupyter from taking dollars for mathematics."""
    rows = (
        "".join(f'<{tag} style="{_CELL}">{escape(cell)}</{tag}>' for cell in row)
        for index, row in enumerate(table)
        for tag in ["td" if index else "th"]
    )
    parts = [
        f"<b>{escape(title)}</b>",
        *(f"<p>{escape(sentence)}</p>" for sentence in sentences if sentence),
        f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>",
        *(f"<p>⚠ {escape(warning)}</p>" for warning in warnings),
    ]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
