"""Profiler traces: their page, their timeline and their panel on the page of a run."""
