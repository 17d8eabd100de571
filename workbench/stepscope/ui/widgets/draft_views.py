"""An answer coloured by origin, and a draft tree. Tokens reach the browser as text, not HTML."""

from collections.abc import Iterable, Sequence

from stepscope.analysis.speculation import Node, Origin
from stepscope.charts import style
from stepscope.ui.widgets.static_files import component, static_text
from stepscope_storage.run_file.rows import WITHHELD_TOKEN

_COLOURS = f":host {{ --own: {style.DECODE}; --drafted: {style.DRAFTED}; }}\n"
_VISIBLE = str.maketrans({" ": "·", "\n": "↵", "\r": "␍", "\t": "⇥"})
_CSS = _COLOURS + static_text("speculation.css")
_answer = component("token_origins", "answer", _CSS, isolate=True)
_tree = component("draft_tree", "tree", _CSS, isolate=True)


def coloured_answer(origins: Sequence[Origin], step: int, key: str) -> int | None:
    """Show the answer with the tokens of `step` marked. Returns a clicked token's step, once."""
    data = {"tokens": origins, "step": step}
    clicked: int | None = _answer(key=key, data=data, on_step_change=lambda: None).step
    return clicked


def draft_tree(tree: Sequence[Node], show_path: bool, key: str) -> None:
    labelled_tree([(n.parent, _label(n), _tooltip(n), show_path and n.accepted) for n in tree], key)


def labelled_tree(nodes: Iterable[tuple[int, str, str, bool]], key: str) -> None:
    """Each node is its parent's index, a label, a tooltip, and whether it was accepted."""
    fields = "parent", "label", "tooltip", "accepted"
    _tree(key=key, data={"nodes": [dict(zip(fields, node, strict=True)) for node in nodes]})


def _tooltip(node: Node) -> str:
    withheld = node.token_id == WITHHELD_TOKEN
    return "Not recorded" if withheld else f"{_label(node)} (token {node.token_id})"


def _label(node: Node) -> str:
    return node.text.translate(_VISIBLE) if node.text else f"#{node.token_id}"
