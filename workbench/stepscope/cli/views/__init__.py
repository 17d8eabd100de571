"""The text and JSON that commands print. These modules may be slow to load."""
