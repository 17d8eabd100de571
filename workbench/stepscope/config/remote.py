"""The settings of a run that another engine answers: over HTTP now, or in an imported result."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field

from stepscope.config.base import Settings

KEY_VARIABLE = "OPENAI_API_KEY"
EXAMPLE_URL = "http://127.0.0.1:8000/v1"
UNCONFIRMED = f"Its url came in a saved run, and would get any key in ${KEY_VARIABLE}."

Tool = Literal["vllm bench serve", "GuideLLM", "AIPerf"]


def is_url_given(url: object) -> bool:
    return url is not None and str(url).strip() not in ("", "none")


def _base_url(given: Any) -> str | None:
    """No message quotes it, since a faulty one may hold a key."""
    if not is_url_given(given):
        return None
    text = str(given).strip()
    try:
        url = urlsplit(text)
        is_sound = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_sound = False
    if not (is_sound and text.isprintable() and " " not in text):
        raise ValueError(f"url is not the address of a server. Write it like {EXAMPLE_URL}.")
    if "@" in url.netloc or url.query or url.fragment:
        raise ValueError(
            "url is stored with the run, so it cannot hold a password or a query. "
            f"Put a key in ${KEY_VARIABLE}."
        )
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{url.scheme}://{url.netloc}{path or '/v1'}"


class RemoteSettings(Settings):
    """Remote server"""

    url: Annotated[str | None, BeforeValidator(_base_url)] = Field(
        None,
        description=f"Send the requests to this OpenAI-compatible server, such as {EXAMPLE_URL}. "
        f"The model is by default the first that it lists. The key comes from ${KEY_VARIABLE}.",
    )
    request_timeout: float = Field(
        300,
        gt=0,
        le=86_400,
        description="With url, the seconds that a request may go without output before it fails.",
    )


class ImportSettings(Settings):
    """Import"""

    imported: Tool | None = Field(None, description="The tool whose result file the run holds.")
