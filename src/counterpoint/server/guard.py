"""Decides who may call, and turns whatever a route raises into an error object."""

import hmac
from collections.abc import Collection
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterpoint.server.errors import ApiError, as_api_error, logger
from counterpoint.server.metrics import Metrics
from counterpoint.server.settings import Settings


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics, public: Collection[str]) -> None:
        self._app, self._settings, self._metrics, self._public = app, settings, metrics, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        begun = False

        async def noting(message: Message) -> None:
            nonlocal begun
            if message["type"] == "http.response.start":
                begun = True
                if message["status"] >= 400:
                    self._metrics.errors.labels(message["status"]).inc()
            await send(message)

        try:
            if scope["path"].removeprefix(scope.get("root_path", "")) not in self._public:
                self._check_key(headers := Headers(scope=scope))
                self._check_origin(headers, (scope.get("server") or [""])[0])
            await self._app(scope, receive, noting)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = as_api_error(error)
            logger.info(f"refused: status={failure.status} code={failure.code}")
            if not begun:
                await failure.response()(scope, receive, noting)

    def _check_key(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        sent = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        keys = self._settings.api_keys
        if keys and not any(hmac.compare_digest(sent, key.encode()) for key in keys):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            raise ApiError(401, message, code="invalid_api_key")

    def _check_origin(self, headers: Headers, address: str) -> None:
        """A browser hides the answer from another site's page, but would still send its request."""
        origin, allowed = headers.get("origin"), self._settings.origins
        if origin is None or origin in allowed or "*" in allowed:
            return
        host = headers.get("host", "")
        # A site can point its own name at this machine. Only a key tells that from a proxy.
        rebound = _is_loopback(address) and not _is_loopback(host) and not self._settings.api_keys
        if origin.partition("://")[2] != host or rebound:
            message = (
                f"Pages at {origin!r:.100} may not call this server. The operator can add --allow-origin."
            )
            raise ApiError(403, message, code="origin_not_allowed")


def _is_loopback(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host
    name = name.partition(":")[0] if name.count(":") == 1 else name
    try:
        return ip_address(name).is_loopback or ip_address(name).is_unspecified
    except ValueError:
        return name == "localhost"
