"""The HTTP client for the model hub. It retries a busy hub, and explains every refusal."""

import time
from collections.abc import Callable
from itertools import count
from typing import Any

from huggingface_hub.utils import httpx, parse_ratelimit_headers

from stepscope.errors import InputError
from stepscope.formatting import one_line

MAX_RETRIES = 4
BUSY_STATUSES = (429, 500, 502, 503, 504)


class HubClient(httpx.Client):
    """Raises InputError, which huggingface_hub lets through. Its own errors it would answer with
    an unbounded sleep, or with whatever part of the model is cached."""

    def __init__(self, model: str, max_wait_s: float, on_reply: Callable[[float], None]) -> None:
        """`on_reply` is given the seconds until the next request."""
        super().__init__(follow_redirects=True, timeout=None)
        self._model, self._max_wait_s, self._on_reply = model, max_wait_s, on_reply

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        retries = count()
        while (response := self._send_once(request, **options)).is_error:
            response.close()
            retry = next(retries)
            wait_s = _retry_after(response, default=2**retry)
            busy = response.status_code in BUSY_STATUSES
            if not busy or retry == MAX_RETRIES or wait_s > self._max_wait_s:
                raise InputError(_refusal(self._model, response))
            self._on_reply(wait_s)
            time.sleep(wait_s)
        self._on_reply(0)
        return response

    def _send_once(self, request: httpx.Request, **options: Any) -> httpx.Response:
        try:
            return super().send(request, **options)
        except httpx.TransportError as error:
            if "/resolve/" in request.url.path or "/api/" not in request.url.path:
                raise  # a file, which huggingface_hub resumes
            raise InputError(
                f"{self._model} is not on this machine, and the model hub could not be reached "
                f"({one_line(error)}). Check the network and HF_ENDPOINT, or give a folder."
            ) from None


def _retry_after(response: httpx.Response, default: int) -> int:
    if (seconds := response.headers.get("Retry-After", "")).isdecimal():
        return int(seconds)
    limit = parse_ratelimit_headers(response.headers)
    return limit.reset_in_seconds if limit and not limit.remaining else default


def _refusal(model: str, response: httpx.Response) -> str:
    status, code = response.status_code, response.headers.get("X-Error-Code")
    detail = f"{status} {response.headers.get('X-Error-Message', response.reason_phrase)[:200]}"
    if status == 401 and "Authorization" in response.request.headers:
        return (
            f"The model hub rejected your token for {model} ({detail}). "
            "Renew HF_TOKEN, or run `hf auth login`; a public model needs no token."
        )
    if code == "GatedRepo":
        return f"{model} is gated. Accept its terms on the model hub, then run `hf auth login`."
    if code == "RevisionNotFound":
        return (
            f"The model hub has no such revision as {model}. "
            "After the @, give one of the model's branches, tags or commits."
        )
    if code == "RepoNotFound" or status == 401:  # the hub hides what is private from strangers
        return (
            f"The model {model!r} is not a folder here, and the model hub has no such model. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    if status == 429:
        wait_s = _retry_after(response, default=0)
        return (
            f"The model hub is limiting the rate of your requests for {model} ({detail}). "
            f"Try again {f'in {wait_s} s' if wait_s else 'later'}; `hf auth login` gives a "
            "higher limit."
        )
    if response.is_server_error:
        return f"The model hub failed while serving {model} ({detail}). Try again later."
    return (
        f"The model hub refused to serve {model} ({detail}). "
        "Check your token's permissions, HF_ENDPOINT and any proxy."
    )
