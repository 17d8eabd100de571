"""From a queued run to a finished one: the worker processes, their jobs and their executor."""
