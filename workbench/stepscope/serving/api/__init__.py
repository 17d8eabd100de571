"""The HTTP API, in a process of its own so that it never takes the GIL from the loop."""
