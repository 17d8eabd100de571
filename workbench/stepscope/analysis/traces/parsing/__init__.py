"""From a trace's events to its summary."""
