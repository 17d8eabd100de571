"""The errors whose messages are shown to users as they are."""


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""


class RunError(Exception):
    """A failure that is no fault of the input, and that its message explains in full."""
