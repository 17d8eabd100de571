"""The form for a run's settings."""
