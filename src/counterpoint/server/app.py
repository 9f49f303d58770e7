"""The FastAPI application: the routes, and the way of a request from its body to its response."""

import asyncio
import codecs
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import nullcontext
from dataclasses import replace
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from counterpoint.server.chat import ChatHandler
from counterpoint.server.check import CheckBody, read_check
from counterpoint.server.choices import ChoiceDelta
from counterpoint.server.completions import CompletionHandler
from counterpoint.server.errors import ApiError
from counterpoint.server.guard import Guard
from counterpoint.server.handler import Handler, Json
from counterpoint.server.messages import MessagesHandler
from counterpoint.server.responses import ResponsesHandler
from counterpoint.server.service import RunningRequest, Service

HANDLERS: dict[str, type[Handler[Any]]] = {
    "/v1/chat/completions": ChatHandler,
    "/v1/completions": CompletionHandler,
    "/v1/responses": ResponsesHandler,
    "/v1/messages": MessagesHandler,
}
SCRIPTS = (
    "page",
    "api",
    "answer",
    "tokens",
    "detail",
    "elements",
    "citations",
    "check",
    "drafts",
    "examples",
)
PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in SCRIPTS},
}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
# Parsing and tokenising take many times a body's size in memory, so larger bodies take turns at them.
LARGE_BODY_BYTES = 2**20


def build_app(service: Service) -> FastAPI:
    """The application that serves this service's protocols, checks, health, metrics and page."""
    # FastAPI's own documentation pages load scripts from outside.
    app = FastAPI(title="Counterpoint", version=version("counterpoint"), docs_url=None, redoc_url=None)
    app.add_middleware(Guard, service=service, public={"/health", *PAGE})
    if service.settings.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=service.settings.origins, allow_methods=["*"], allow_headers=["*"]
        )
    started = int(time.time())

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        advice = f"This server has POST {', '.join(HANDLERS)} and /v1/check, and GET /v1/models."
        if request.url.path.startswith(("/v1/responses/", "/v1/conversations")):
            advice = f"This server stores no responses or conversations. {advice}"
        response = ApiError(error.status_code, f"{error.detail}. {advice}").response(request.url.path)
        response.headers.update(error.headers or {})
        return response

    @app.get("/v1/models")
    def models() -> Json:
        cards = [_model_card(service, name, started) for name in service.catalog.model_ids]
        return {"object": "list", "data": cards}

    @app.get("/v1/models/{name:path}")
    def model(name: str) -> Json:
        service.catalog.check_served(name)
        return _model_card(service, name, started)

    @app.get("/health")
    async def health() -> Response:
        if service.healthy:
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "the engine has stopped"}, 503)

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for path, (name, media_type) in PAGE.items():
        app.get(path, include_in_schema=False)(_page_file(name, media_type))

    large_body_turn = asyncio.Lock()
    for path, handler_type in HANDLERS.items():
        route = _completion_route(service, handler_type, large_body_turn)
        app.post(path, openapi_extra=_takes(handler_type.body_type))(route)
    app.post("/v1/check", openapi_extra=_takes(CheckBody))(_check_route(service, large_body_turn))
    # The bodies are read by hand, to bound their size and to parse them away from the event loop.
    body_types: list[type[BaseModel]] = [
        *(handler_type.body_type for handler_type in HANDLERS.values()),
        CheckBody,
    ]
    _, bodies = models_json_schema(
        [(body_type, "validation") for body_type in body_types],
        ref_template="#/components/schemas/{model}",
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(bodies["$defs"])
    return app


def _takes(body_type: type) -> Json:
    schema = {"$ref": f"#/components/schemas/{body_type.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _check_route(service: Service, large_body_turn: asyncio.Lock) -> Callable[[Request], Awaitable[Response]]:
    async def check(request: Request) -> Response:
        raw = await _read_body(request, service.settings.limits.max_body_bytes)
        async with large_body_turn if len(raw) > LARGE_BODY_BYTES else nullcontext():
            item, cache_salt, notes = await asyncio.to_thread(read_check, raw, service.settings)
        work = asyncio.create_task(service.check(item, cache_salt))
        watcher = asyncio.create_task(_cancel_when_gone(request, work.cancel))
        await asyncio.wait([work])
        watcher.cancel()
        if work.cancelled():
            raise ClientDisconnect
        found = work.result()
        return JSONResponse(replace(found, notes=(*notes, *found.notes)).to_dict())

    return check


def _completion_route(
    service: Service, handler_type: type[Handler[Any]], large_body_turn: asyncio.Lock
) -> Callable[[Request], Awaitable[Response]]:
    # The event loop keeps only weak references to its tasks.
    watchers: set[asyncio.Task[None]] = set()

    async def start(request: Request, handler: Handler[Any]) -> RunningRequest:
        raw = await _read_body(request, service.settings.limits.max_body_bytes)
        arrived = time.monotonic()
        async with large_body_turn if len(raw) > LARGE_BODY_BYTES else nullcontext():
            prompts = await asyncio.to_thread(handler.read, raw)
            return await service.start(prompts, handler.n, handler.id, arrived)

    async def complete(request: Request) -> Response:
        handler = handler_type(service)
        running = await start(request, handler)
        watcher = asyncio.create_task(_cancel_when_gone(request, running.cancel))
        watchers.add(watcher)
        watcher.add_done_callback(watchers.discard)
        await asyncio.to_thread(handler.begin, running.choices)
        if handler.streamed:
            events = _events(service, handler, running)
            return StreamingResponse(events, media_type="text/event-stream", headers=STREAM_HEADERS)
        totals = [ChoiceDelta() for _ in running.choices]
        async for index, piece in running:
            totals[index].extend(handler.delta(index, piece))
        return await asyncio.to_thread(lambda: JSONResponse(handler.whole(totals)))

    return complete


async def _read_body(request: Request, limit: int) -> bytes:
    message = f"The body is over this server's limit of {limit} bytes. Send less, or raise --max-body-bytes."
    too_large = ApiError(413, message, code="request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        size += len(chunk)
        if size > limit:
            raise too_large
    # Windows tools save a request file with a byte-order mark.
    return b"".join(chunks).removeprefix(codecs.BOM_UTF8)


async def _cancel_when_gone(request: Request, cancel: Callable[[], object]) -> None:
    """The server also reports a disconnect once the response is complete, so this always ends."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    cancel()


async def _events(service: Service, handler: Handler[Any], running: RunningRequest) -> AsyncIterator[str]:
    try:
        async for index, piece in running:
            for event in handler.events(index, handler.delta(index, piece)):
                yield handler.frame(event)
        for event in handler.last_events():
            yield handler.frame(event)
    except Exception as error:
        yield handler.frame(handler.error_event(service.api_error(error)))
    yield handler.stream_end


def _model_card(service: Service, name: str, created: int) -> Json:
    about = {
        "method": str(service.catalog.choose(name, None).method),
        "chat": bool(service.llm.tokenizer.chat_template),
        "tools": service.tool_format.can_call,
    }
    card = {"id": name, "object": "model", "created": created, "owned_by": "counterpoint"}
    return card | {"max_model_len": service.llm.info.window, "counterpoint": about}


def _page_file(name: str, media_type: str) -> Callable[[], Response]:
    content = (files(__package__) / "page" / name).read_bytes()
    return lambda: Response(content, media_type=media_type, headers=PAGE_HEADERS)
