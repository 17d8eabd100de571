"""Errors in OpenAI's shape."""

from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        status: int = HTTPStatus.BAD_REQUEST,
        *,
        param: str | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def document(self) -> dict[str, Any]:
        default = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _KINDS.get(self.status, default)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def response(self) -> JSONResponse:
        full = self.status == HTTPStatus.TOO_MANY_REQUESTS
        return JSONResponse(self.document, self.status, {"Retry-After": "1"} if full else None)


def stopping() -> ApiError:
    return ApiError("The server is stopping.", HTTPStatus.SERVICE_UNAVAILABLE)
