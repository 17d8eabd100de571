"""Plotly's JavaScript, cut to a quarter: the browser parses and starts it at each load."""

import re
from functools import cache
from importlib.metadata import version
from importlib.resources import files

KINDS = ("bar", "box", "heatmap")
"""The first kinds of trace that Plotly registers. Scatter is in its core."""
PLOTLY_URL = f"/assets/plotly-{version('plotly')}-{'-'.join(KINDS)}.js"
# The last module: var a=m((b,c)=>{var d=core();d.register([bar(),box(),heatmap(),...]) ...
_INDEX = re.compile(
    rb"(var [\w$]+=[\w$]+\(\([\w$,]+\)=>\{var [\w$]+=[\w$]+\(\);[\w$]+\.register\(\[)([^\]]+)"
)


@cache
def plotly_script() -> bytes:
    """Each module follows those that it needs, so all between KINDS and the index can go."""
    whole = (files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    index = _INDEX.search(whole)
    if index is None:  # a release that was bundled otherwise
        return whole
    kept = index[2].split(b",")[: len(KINDS)]
    last = whole.index(b"var %s=" % kept[-1].removesuffix(b"()"))
    end = whole.index(b"});", last) + len(b"});")
    return whole[:end] + index[1] + b",".join(kept) + whole[index.end() :]
