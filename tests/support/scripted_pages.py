"""Pages run by Streamlit's AppTest, with no browser."""

from functools import cache

from streamlit.components.v2 import manifest_scanner
from streamlit.testing.v1 import AppTest

from waiting import PATIENCE_S

# Each AppTest would otherwise read the metadata of every installed package.
manifest_scanner.scan_component_manifests = cache(manifest_scanner.scan_component_manifests)


def scripted(script, *arguments, **query):
    """`script` is source text, or a function that does its own imports."""
    if callable(script):
        app = AppTest.from_function(script, args=arguments, default_timeout=PATIENCE_S)
    else:
        app = AppTest.from_string(script, default_timeout=PATIENCE_S)
    app.query_params.update(query)
    return app
