"""Runs that a client timed over HTTP: remote and imported ones. They have no steps."""
