"""A job is a claimed run or training. It drives the executor, and keeps the catalog up to date."""
