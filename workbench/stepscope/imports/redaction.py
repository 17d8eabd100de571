"""Takes credentials out of the addresses and error messages that a result file holds."""

import re

from stepscope.formatting import one_line

_MAX_ERROR_CHARACTERS = 2000
_USER_INFO = re.compile(r"(^|(?<=://))[^/\s]*@")
_QUERY = re.compile(r"""(://[^\s?#'"]*)[?#][^\s'"]*""")
_CREDENTIALS = re.compile(
    r"\b(headers?|authorization|bearer|api[-_ ]?key)\b.*|\bsk-.*", re.IGNORECASE
)


def public_url(url: str) -> str:
    return re.split(r"[?#]", _USER_INFO.sub("", url))[0]


def public_error(error: str) -> str:
    """One line. An HTTP library's error can quote the request's URL and its headers."""
    if error.startswith("Traceback"):
        error = error.strip().splitlines()[-1]
    line = one_line(error, _MAX_ERROR_CHARACTERS)
    return one_line(_CREDENTIALS.sub("…", _QUERY.sub(r"\1", _USER_INFO.sub("", line))))
