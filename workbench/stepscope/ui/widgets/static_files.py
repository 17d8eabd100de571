"""The page's own styles, scripts and icon."""

from pathlib import Path

STATIC = Path(__file__).parents[1] / "static"


def static_text(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")
