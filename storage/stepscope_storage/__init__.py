"""A catalog of runs, and one SQLite file for each run."""
