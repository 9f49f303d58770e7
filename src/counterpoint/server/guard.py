"""Decides who may call the server, and turns whatever a route raises into an error object."""

import asyncio
import hmac
import re
from collections.abc import Collection
from ipaddress import ip_address
from itertools import product

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterpoint.server.errors import ApiError, logger
from counterpoint.server.service import Service


class Guard:
    """ASGI middleware that checks every request's Host, and its key and Origin outside `public` paths."""

    def __init__(self, app: ASGIApp, service: Service, public: Collection[str]) -> None:
        self._app, self._service, self._public = app, service, public
        self._settings = service.settings
        self._hosts = {_host_name(host) for host in service.settings.hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Passes a request on to the app, or answers it with a refusal."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        begun = False

        async def send_and_count(message: Message) -> None:
            nonlocal begun
            if message["type"] == "http.response.start":
                begun = True
                if message["status"] >= 400:
                    self._service.metrics.errors.labels(message["status"]).inc()
            await send(message)

        try:
            self._check(scope)
            await self._app(scope, receive, send_and_count)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            # Only a server that is made to stop cancels a request, and uvicorn would print a traceback.
            if not begun:
                await ApiError(503, "The server was stopped.").response(scope["path"])(scope, receive, send)
        except Exception as error:
            failure = self._service.api_error(error)
            logger.info(f"refused: status={failure.status} code={failure.code}")
            if not begun:
                await failure.response(scope["path"])(scope, receive, send_and_count)

    def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        has_key = self._has_key(headers)
        # The key shows that a foreign Host comes from the operator's proxy.
        if not has_key and is_loopback((scope.get("server") or [""])[0]):
            self._check_host(headers.get("host", "localhost"))
        if scope["path"].removeprefix(scope.get("root_path", "")) in self._public:
            return
        if self._settings.api_keys and not has_key:
            message = (
                "The API key is missing or wrong. Send it as Authorization: Bearer KEY, or as x-api-key."
            )
            raise ApiError(401, message, code="invalid_api_key")
        self._check_origin(headers)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        sent = [given if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        pairs = product(sent, self._settings.api_keys)
        return any(hmac.compare_digest(text.strip().encode("latin-1"), key.encode()) for text, key in pairs)

    def _check_host(self, host: str) -> None:
        """A site can point its own name at 127.0.0.1, and its pages could then read every answer."""
        name = _host_name(host)
        if not (is_loopback(name) or name in ("localhost", "0.0.0.0", "::", *self._hosts)):
            message = (
                f"This server does not answer to the name {host!r:.100}. The operator can add --allow-host."
            )
            raise ApiError(403, message, code="host_not_allowed")

    def _check_origin(self, headers: Headers) -> None:
        """A browser hides the answer from another site's page, but would still send its request."""
        origin, allowed = headers.get("origin"), self._settings.origins
        if origin is None or origin in allowed or "*" in allowed:
            return
        if origin.partition("://")[2] != headers.get("host"):
            message = (
                f"Pages at {origin!r:.100} may not call this server. The operator can add --allow-origin."
            )
            raise ApiError(403, message, code="origin_not_allowed")


def is_loopback(address: str) -> bool:
    """Whether this is an IP address that only this machine can reach. A name is not."""
    try:
        parsed = ip_address(address)
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def _host_name(host: str) -> str:
    """A Host header without its port, or the brackets around an IPv6 address."""
    return re.sub(r":\d*$", "", host).strip("[]").removesuffix(".").lower()
