"""What cost a run the most time, and the change of one setting that would test it."""
