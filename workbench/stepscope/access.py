"""Who may reach a Stepscope server: its own page, and beyond this machine only with a token."""

import errno
import ipaddress
import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Self

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stepscope.errors import InputError

DEFAULT_HOST = "127.0.0.1"
TOKEN_VARIABLE = "STEPSCOPE_TOKEN"
NAMES_VARIABLE = "STEPSCOPE_HOST_NAMES"
FOREIGN_HOST = (
    "Stepscope does not answer to this name. Open the address that it printed, "
    f"or start it with the name in {NAMES_VARIABLE}."
)
FOREIGN_ORIGIN = "Stepscope answers only its own page."
NO_TOKEN = (
    "Stepscope needs the token that it printed at start. Open the address with its ?token=, "
    "or give the token as the API key."
)


@dataclass(frozen=True)
class Access:
    host: str
    token: str | None

    @classmethod
    def on(cls, host: str) -> Self:
        """Loopback needs no token, unless the user has set one. Any other address gets one."""
        address = _ip_address(host)
        loopback = address.is_loopback if address else host.lower() == "localhost"
        chosen = os.environ.get(TOKEN_VARIABLE)
        return cls(host, chosen or (None if loopback else secrets.token_hex(24)))

    def listen(self, port: int) -> socket.socket:
        """Port 0 takes any free port."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server((self.host, port), family=family)
        except OverflowError:
            raise InputError(f"There is no port {port}. Give --port one up to 65535.") from None
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InputError(
                    f"Port {port} is in use, perhaps by another Stepscope. "
                    "Stop that program, or choose another port with --port."
                ) from None
            raise InputError(
                f"Cannot listen on {self.host}, port {port}: {error.strerror}. "
                "Check --host and --port."
            ) from None
        # asyncio does this only for sockets of its own. Without it a token can wait 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    def url(self, port: int) -> str:
        """Without the token. "Every address" is no place to go, so the machine is named instead."""
        address = _ip_address(self.host)
        everywhere = address.is_unspecified if address else not self.host
        name = socket.gethostname() if everywhere else self.host
        return f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"

    def answers_to(self, host_header: str) -> bool:
        """Another site can point its own name at this machine, but cannot pose as an IP address."""
        name, _, port = host_header.rpartition(":")
        name = (name if port.isdecimal() else host_header).strip("[]").lower()
        given = os.environ.get(NAMES_VARIABLE, "").replace(",", " ").split()
        ours = ("localhost", self.host, socket.gethostname(), *given)
        return _ip_address(name) is not None or name in map(str.lower, ours)

    def admits(self, token: str) -> bool:
        return self.token is None or secrets.compare_digest(token.encode(), self.token.encode())


class Guard:
    """Refuses other sites, and callers without the token, before the app sees them.

    `refusal` makes the response from a message and a status, for an app with its own error format.
    """

    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        refusal: Callable[[str, int], Response] = PlainTextResponse,
    ) -> None:
        self._app, self._access, self._refusal = app, access, refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = None if scope["type"] == "lifespan" else self._intercept(HTTPConnection(scope))
        if response is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await response(scope, receive, send)

    def _intercept(self, connection: HTTPConnection) -> Response | None:
        """The response that ends the request here, or None to let it through."""
        host = connection.headers.get("host", "")
        if not self._access.answers_to(host):
            return self._refusal(FOREIGN_HOST, HTTPStatus.FORBIDDEN)
        if connection.headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return self._refusal(FOREIGN_ORIGIN, HTTPStatus.FORBIDDEN)
        if self._access.token and self._access.admits(connection.query_params.get("token", "")):
            return _into_cookie(connection)
        bearer = connection.headers.get("authorization", "").removeprefix("Bearer ")
        if any(
            map(self._access.admits, (bearer, connection.cookies.get(_cookie_name(connection), "")))
        ):
            return None
        return self._refusal(NO_TOKEN, HTTPStatus.UNAUTHORIZED)


def _into_cookie(connection: HTTPConnection) -> Response:
    """Moves the token out of the address, which people copy to share a run."""
    query = connection.url.remove_query_params("token").query
    # Relative, to survive a proxy; with one leading slash, so that it never names another site.
    path = connection.url.path.lstrip("/")
    response = RedirectResponse(f"/{path}?{query}".removesuffix("?"))
    response.set_cookie(_cookie_name(connection), connection.query_params["token"], httponly=True)
    return response


def _cookie_name(connection: HTTPConnection) -> str:
    """Browsers share a host's cookies between its ports, and each may be another Stepscope."""
    _, port = connection.scope["server"]
    return f"stepscope-{port}"


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
