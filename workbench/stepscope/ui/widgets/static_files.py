"""The page's own styles, scripts and icon."""

from pathlib import Path

import streamlit as st
from streamlit.components.v2.types import ComponentRenderer

STATIC = Path(__file__).parents[1] / "static"


def static_text(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")


def component(
    script: str, element: str, css: str | None = None, isolate: bool = False
) -> ComponentRenderer:
    """A component that runs static/SCRIPT.js on a div of the class `element`."""
    html, js = f'<div class="{element}"></div>', static_text(f"{script}.js")
    return st.components.v2.component(script, html=html, css=css, js=js, isolate_styles=isolate)
