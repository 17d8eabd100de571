class StoreError(Exception):
    """The data folder cannot do what was asked. The message names the cause and the remedy."""


class DamagedError(StoreError):
    """A file is not, or is no longer, a Stepscope database."""


class DiskError(StoreError):
    """The disk is full, or has failed."""
