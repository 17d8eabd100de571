"""`stepscope serve`: the engine behind an OpenAI-compatible API, recorded as a run."""
