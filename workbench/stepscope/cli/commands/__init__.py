"""One module for each command, with `add_arguments(parser)` and `execute(args)`.

`--help` and a mistyped flag must not wait for torch, pandas or the database. So a command imports
the store, the analysis and its view inside the functions that use them.
"""
