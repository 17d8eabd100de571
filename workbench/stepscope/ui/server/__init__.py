"""The web server around the Streamlit script."""
