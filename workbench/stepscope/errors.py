class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""


class RunError(Exception):
    """A failure that is no fault of the input, and that its message explains in full."""


def one_line(error: Exception) -> str:
    """Another library's message, short enough to stand inside one of ours."""
    return " ".join(str(error).split())[:300]
