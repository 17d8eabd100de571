"""An answer coloured by origin, and a draft tree. Tokens reach the browser as text, not HTML."""

from collections.abc import Sequence

import streamlit as st

from stepscope.analysis.speculation import Node, Origin
from stepscope.charts import style
from stepscope.ui.widgets.static_files import static_text
from stepscope_storage.run_file.rows import WITHHELD_TOKEN

_COLOURS = f":host {{ --own: {style.DECODE}; --drafted: {style.DRAFTED}; }}\n"
_VISIBLE = str.maketrans({" ": "·", "\n": "↵", "\r": "␍", "\t": "⇥"})


_CSS = _COLOURS + static_text("speculation.css")
_answer = st.components.v2.component(
    "token_origins", html='<div class="answer"></div>', css=_CSS, js=static_text("token_origins.js")
)
_tree = st.components.v2.component(
    "draft_tree", html='<div class="tree"></div>', css=_CSS, js=static_text("draft_tree.js")
)


def coloured_answer(origins: Sequence[Origin], step: int, key: str) -> int | None:
    """Show the answer with the tokens of `step` marked. Returns a clicked token's step, once."""
    data = {"tokens": origins, "step": step}
    clicked: int | None = _answer(key=key, data=data, on_step_change=lambda: None).step
    return clicked


def draft_tree(tree: Sequence[Node], show_path: bool, key: str) -> None:
    nodes = [
        {
            "parent": node.parent,
            "label": _label(node),
            "tooltip": _tooltip(node),
            "accepted": show_path and node.accepted,
        }
        for node in tree
    ]
    _tree(key=key, data={"nodes": nodes})


def labelled_tree(parents: Sequence[int], labels: Sequence[tuple[str, str]], key: str) -> None:
    """A tree without tokens: each node has a label and a tooltip."""
    nodes = [
        {"parent": parent, "label": label, "tooltip": tooltip, "accepted": False}
        for parent, (label, tooltip) in zip(parents, labels, strict=True)
    ]
    _tree(key=key, data={"nodes": nodes})


def _tooltip(node: Node) -> str:
    withheld = node.token_id == WITHHELD_TOKEN
    return "Not recorded" if withheld else f"{_label(node)} (token {node.token_id})"


def _label(node: Node) -> str:
    return node.text.translate(_VISIBLE) if node.text else f"#{node.token_id}"
