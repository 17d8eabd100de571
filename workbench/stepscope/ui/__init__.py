"""The web interface, on Streamlit. It reads the store and submits runs, and never loads torch."""
