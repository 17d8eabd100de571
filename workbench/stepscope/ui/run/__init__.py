"""The components of a run's page, and the feed that updates it live."""
