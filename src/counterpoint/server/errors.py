"""Failures as OpenAI's error objects, and the server's log."""

import logging
import re
import traceback
from typing import Any

from pydantic import ValidationError
from starlette.responses import JSONResponse

from counterpoint.errors import GenerationError, InputError, PromptTooLongError

logger = logging.getLogger("counterpoint.server")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
# pydantic puts these in a fault's path, but the client never wrote them.
_UNION_MEMBER = re.compile(
    r"(constrained-)?str|(list|dict|literal|function-\w+)\[.*|\[key\]|Tool|AllowedTools|DocumentObject"
)


class ApiError(Exception):
    """A failure with its HTTP status. `param` is the field at fault, and `code` a name that clients match."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        """OpenAI's error object."""
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        # A message may quote half of a surrogate pair, which UTF-8 cannot hold.
        message = str(self).encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        """The error object as a response, with the headers that its status calls for."""
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


def refusal(param: str, reason: str) -> ApiError:
    """The 400 for a field that cannot be honoured. `reason` continues a sentence that starts with `param`."""
    return ApiError(400, f"{param} {reason}", param=param, code="unsupported_parameter")


def check_limit(param: str, size: int, limit: int, flag: str) -> None:
    """Raises a 400 if `size` is over `limit`. The message names the operator's `flag` that raises it."""
    if size > limit:
        message = f"{param} is {size}, and this server's limit is {limit}. Lower it, or raise {flag}."
        raise ApiError(400, message, param=param, code="limit_exceeded")


def invalid_body(error: ValidationError) -> ApiError:
    """The 400 for a body that does not fit its schema, naming one field."""
    # Among the members of a union, the one that got furthest knows best what is wrong.
    fault = max(error.errors(), key=lambda item: len(item["loc"]))
    steps = [str(step) for step in fault["loc"] if not _UNION_MEMBER.fullmatch(str(step))]
    if not steps:
        return ApiError(400, f"The body must be a JSON object. {fault['msg']}.")
    param = ".".join(steps)[:200]
    if fault["type"] == "extra_forbidden":
        return refusal(param, "is not a field that this server knows, and might change the answer. Drop it.")
    return ApiError(400, f"{param}: {fault['msg']}.", param=param)


def as_api_error(error: BaseException) -> ApiError:
    """A 400 for a fault in the request. Anything else is logged, and is a 500 that shows no detail."""
    match error:
        case ApiError():
            return error
        case PromptTooLongError():
            return ApiError(400, str(error), code="context_length_exceeded")
        case InputError():
            return ApiError(400, str(error))
        case GenerationError() if error.__cause__ is None:
            # The request's own numbers left no token to choose, so a retry would fail again.
            return ApiError(400, str(error), code="generation_failed")
    log_failure(error)
    return ApiError(500, f"The request failed with {type(error.__cause__ or error).__name__}. See the log.")


def log_failure(error: BaseException) -> None:
    """Logs the traceback without the exception's message, which may quote a prompt."""
    cause = error.__cause__ or error
    logger.error("%s at:\n%s", type(cause).__name__, "".join(traceback.format_tb(cause.__traceback__)))
