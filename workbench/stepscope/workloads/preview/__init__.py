"""Previews: a run's requests, and whether it would fit, without torch or the weights."""
