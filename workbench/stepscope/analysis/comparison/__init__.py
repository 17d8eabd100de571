"""Comparing runs: whether a change was faster, and whether it altered the output."""
