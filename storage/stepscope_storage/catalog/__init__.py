"""The catalog: the database of runs, experiments, trainings and workers."""
