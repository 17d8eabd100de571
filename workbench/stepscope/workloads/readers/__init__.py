"""Workload files: one reader for each family of layouts."""
