"""Past runs, and what can be done with one."""
