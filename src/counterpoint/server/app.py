"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from counterpoint.server.answers import Delta
from counterpoint.server.errors import ApiError, as_api_error
from counterpoint.server.guard import Guard
from counterpoint.server.replies import Json, Reply
from counterpoint.server.schemas import Body, ChatBody, TextBody
from counterpoint.server.service import Service, deltas
from counterpoint.server.worker import Ticket

PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/tokens.js": ("tokens.js", "text/javascript"),
    "/citations.js": ("citations.js", "text/javascript"),
    "/examples.js": ("examples.js", "text/javascript"),
}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def build_app(service: Service) -> FastAPI:
    settings, started = service.settings, int(time.time())
    watchers: set[asyncio.Task[None]] = set()

    # FastAPI's own documentation pages load scripts from outside.
    app = FastAPI(
        title="Counterpoint",
        version=version("counterpoint"),
        docs_url=None,
        redoc_url=None,
    )
    app.add_middleware(Guard, settings=settings, metrics=service.metrics, public={"/health", *PAGE})
    if settings.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.origins, allow_methods=["*"], allow_headers=["*"]
        )

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        advice = "This server has POST /v1/chat/completions, POST /v1/completions and GET /v1/models."
        response = ApiError(error.status_code, f"{error.detail}. {advice}").response()
        response.headers.update(error.headers or {})
        return response

    async def complete(request: Request, kind: type[ChatBody] | type[TextBody]) -> Response:
        raw = await _read_body(request, settings.limits.max_body_bytes)
        body = await asyncio.to_thread(lambda: kind.read(raw, settings.limits.max_documents))
        reply, ticket = await service.start(body)
        watchers.add(watcher := asyncio.create_task(_cancel_when_gone(request, ticket)))
        watcher.add_done_callback(watchers.discard)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(reply, ticket), media_type="text/event-stream", headers=headers)
        totals = [Delta() for _ in reply.answers]
        async for index, delta in deltas(reply, ticket):
            totals[index].extend(delta)
        return await asyncio.to_thread(lambda: JSONResponse(reply.whole(totals)))

    @app.post("/v1/chat/completions", openapi_extra=_takes(ChatBody))
    async def chat_completions(request: Request) -> Response:
        return await complete(request, ChatBody)

    @app.post("/v1/completions", openapi_extra=_takes(TextBody))
    async def completions(request: Request) -> Response:
        return await complete(request, TextBody)

    def card(name: str) -> Json:
        main = service.backend.library.main
        about = {
            "method": str(service.catalog.wish(name, None).method),
            "chat": bool(main.tokenizer.chat_template),
            "tools": service.tools.can_call,
        }
        owner = {"created": started, "owned_by": "counterpoint"}
        return {"id": name, "object": "model", **owner, "max_model_len": main.window, "counterpoint": about}

    @app.get("/v1/models")
    def models() -> Json:
        return {"object": "list", "data": [card(name) for name in service.catalog.model_ids]}

    @app.get("/v1/models/{name:path}")
    def model(name: str) -> Json:
        service.catalog.check_served(name)
        return card(name)

    @app.get("/health")
    async def health() -> Response:
        if service.worker.alive:
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "the engine has stopped"}, 503)

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for path, (name, media_type) in PAGE.items():
        app.get(path, include_in_schema=False)(_page_file(name, media_type))

    # The bodies are read by hand, to bound their size and to parse them away from the event loop.
    _, bodies = models_json_schema(
        [(ChatBody, "validation"), (TextBody, "validation")], ref_template="#/components/schemas/{model}"
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(bodies["$defs"])
    return app


def _takes(kind: type[Body]) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{kind.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _page_file(name: str, media_type: str) -> Callable[[], Response]:
    content = (files(__package__) / "page" / name).read_bytes()
    return lambda: Response(content, media_type=media_type, headers=PAGE_HEADERS)


async def _read_body(request: Request, limit: int) -> bytes:
    message = f"The body is over this server's limit of {limit} bytes. Send less, or raise --max-body-bytes."
    too_large = ApiError(413, message, code="request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    # Windows tools save a request file with a byte-order mark.
    return bytes(body.removeprefix(b"\xef\xbb\xbf"))


async def _cancel_when_gone(request: Request, ticket: Ticket) -> None:
    """The server also reports a disconnect once the response is complete, so this always ends."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    ticket.cancel()


async def _events(reply: Reply, ticket: Ticket) -> AsyncIterator[str]:
    def event(data: Json) -> str:
        # ASCII, because some clients split lines at Unicode's other line separators too.
        return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"

    try:
        async for index, delta in deltas(reply, ticket):
            yield event(reply.chunk(index, delta))
        for chunk in reply.last_chunks():
            yield event(chunk)
    except Exception as error:
        yield event(as_api_error(error).body)
    yield "data: [DONE]\n\n"
