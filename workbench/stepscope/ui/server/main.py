"""The script that Streamlit runs for every view.

It is not in `ui/`, since Streamlit takes a `pages/` folder beside its script for its own.
"""

from stepscope.ui.navigation import show_current_page

show_current_page()
