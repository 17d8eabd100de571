"""One model on several ranks. Rank 0 runs the engine; the others do as it orders."""
