"""The Python API. It calls the same code as the commands, and returns what a notebook can show."""
