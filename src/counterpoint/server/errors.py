"""Failures as OpenAI's and Anthropic's error objects, and the server's log."""

import logging
import re
import traceback
from typing import Any

from pydantic import ValidationError
from starlette.responses import JSONResponse

from counterpoint.errors import GenerationError, InputError, PromptTooLongError
from counterpoint.habits import OTHER_NAMES, advice_on

logger = logging.getLogger("counterpoint.server")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
# pydantic puts these in a fault's path, but the client never wrote them.
_UNION_MEMBER = re.compile(r"(constrained-)?str|(list|dict|literal|function-\w+)\[.*|\[key\]|([A-Z][a-z]+)+")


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
        return {"error": {"message": self._message, "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        """Anthropic's error object."""
        kind = (
            "api_error" if self.status >= 500 else _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        )
        return {"type": "error", "error": {"type": kind, "message": self._message}}

    def response(self, path: str) -> JSONResponse:
        """The response in the protocol of `path`, with the headers that the status calls for."""
        body = self.anthropic_body if "/v1/messages" in path else self.body
        return JSONResponse(body, self.status, _HEADERS.get(self.status))

    @property
    def _message(self) -> str:
        # A message may quote half of a surrogate pair, which UTF-8 cannot hold.
        return str(self).encode(errors="backslashreplace").decode()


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
    fault = max(error.errors(), key=lambda item: (len(item["loc"]), not item["type"].endswith("_type")))
    steps = [str(step) for step in fault["loc"] if not _UNION_MEMBER.fullmatch(str(step))]
    if not steps:
        return ApiError(400, f"The body must be a JSON object. {fault['msg']}.")
    param = ".".join(steps)[:200]
    if fault["type"] == "extra_forbidden":
        advice = advice_on(param, fault["input"]) if param in OTHER_NAMES else "Drop it."
        return refusal(param, f"is not a field that this server knows, and might change the answer. {advice}")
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
