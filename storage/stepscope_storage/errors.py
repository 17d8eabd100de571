class StoreError(Exception):
    """The data folder cannot do what was asked. The message names the cause and the remedy."""
