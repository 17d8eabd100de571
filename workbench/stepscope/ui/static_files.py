"""The page's own styles, scripts and icon."""

from pathlib import Path

STATIC = Path(__file__).with_name("static")


def static_text(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")
