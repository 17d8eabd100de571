"""An answer coloured by origin, and a draft tree. Tokens reach the browser as text, not HTML."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stepscope.analysis.speculation import Node, Origin
from stepscope.charts import style
from stepscope.ui.widgets.static_files import component, static_text
from stepscope_storage.run_file.rows import WITHHELD_TOKEN

_COLOURS = f":host {{ --own: {style.DECODE}; --drafted: {style.DRAFTED}; }}\n"
_VISIBLE = str.maketrans({" ": "·", "\n": "↵", "\r": "␍", "\t": "⇥"})
_CSS = _COLOURS + static_text("speculation.css")
_answer = component("token_origins", "answer", _CSS, isolate=True)
_tree = component("draft_tree", "tree", _CSS, isolate=True)


class TreeNode(NamedTuple):
    parent: int
    label: str
    tooltip: str
    accepted: bool = False


def coloured_answer(origins: Sequence[Origin], step: int, key: str) -> int | None:
    """Show the answer with the tokens of `step` marked. Returns a clicked token's step, once."""
    data = {"tokens": origins, "step": step}
    clicked: int | None = _answer(key=key, data=data, on_step_change=lambda: None).step
    return clicked


def draft_tree(tree: Sequence[Node], show_path: bool, key: str) -> None:
    nodes = (TreeNode(n.parent, _label(n), _tooltip(n), show_path and n.accepted) for n in tree)
    labelled_tree(nodes, key)


def labelled_tree(nodes: Iterable[TreeNode], key: str) -> None:
    _tree(key=key, data={"nodes": [node._asdict() for node in nodes]})


def _tooltip(node: Node) -> str:
    withheld = node.token_id == WITHHELD_TOKEN
    return "Not recorded" if withheld else f"{_label(node)} (token {node.token_id})"


def _label(node: Node) -> str:
    return node.text.translate(_VISIBLE) if node.text else f"#{node.token_id}"
