"""The script that Streamlit runs for every view."""

from stepscope.ui.navigation import show_current_page

show_current_page()
