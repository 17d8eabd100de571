"""A run's own SQLite file: writing it and reading it."""
