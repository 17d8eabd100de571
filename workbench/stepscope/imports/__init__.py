"""Other tools' benchmark results, read into runs."""
