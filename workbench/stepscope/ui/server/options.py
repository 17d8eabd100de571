"""Streamlit's options: private by default, with a light and a dark theme."""

from streamlit import config

from stepscope.charts.style import PALETTE

OPTIONS = {
    "browser.gatherUsageStats": False,
    "server.headless": True,
    "server.fileWatcherType": "none",
    "server.maxUploadSize": 2048,  # MB, for profiler traces
    # By default, pages on Streamlit's cloud may control ours with `postMessage`.
    "client.allowedOrigins": [],
    "client.toolbarMode": "viewer",
    "client.showErrorLinks": False,
    # A full garbage collection after each refresh would cost several times the refresh itself.
    "runner.postScriptGC": False,
    "theme.baseFontSize": 15,
    "theme.baseRadius": "0.5rem",
    "theme.headingFontSizes": ["1.75rem", "1.35rem", "1.1rem"],
    "theme.headingFontWeights": [650, 600, 600],
    "theme.metricValueFontSize": "1.6rem",
    "theme.metricValueFontWeight": 600,
    "theme.paddingTop": "0.5rem",
    "theme.paddingBottom": "3rem",
    "theme.chartCategoricalColors": list(PALETTE),
    "theme.light.primaryColor": "#2563eb",
    "theme.light.backgroundColor": "#ffffff",
    "theme.light.secondaryBackgroundColor": "#f3f5f9",
    "theme.light.textColor": "#1c2433",
    "theme.light.borderColor": "#dde2eb",
    "theme.dark.primaryColor": "#3b82f6",
    "theme.dark.backgroundColor": "#0f131a",
    "theme.dark.secondaryBackgroundColor": "#1a212d",
    "theme.dark.textColor": "#e4e9f2",
    "theme.dark.borderColor": "#2b3444",
}


def apply_options() -> None:
    for name, value in OPTIONS.items():
        config.set_option(name, value)
