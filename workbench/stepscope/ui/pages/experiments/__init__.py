"""Planning an experiment, following it and reading its results."""
