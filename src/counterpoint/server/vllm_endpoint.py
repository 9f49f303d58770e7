"""Adds our routes to a running `vllm serve`, under `/counterpoint`."""

import asyncio
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from counterpoint.backends.vllm.backend import VllmBackend
from counterpoint.backends.vllm.links import ServedLink
from counterpoint.llm import LLM
from counterpoint.models.adapter_folder import RECORD
from counterpoint.scale.vllm.support import check_config
from counterpoint.server.app import build_app
from counterpoint.server.listening import start_log
from counterpoint.server.service import Service
from counterpoint.server.settings import ServerSettings


class Endpoint:
    """The plugin that vLLM finds by its entry point, and loads if `VLLM_PLUGINS` names it."""

    name = "counterpoint"
    required_tasks = ("generate",)
    _app: ASGIApp

    def attach_router(self, app: FastAPI) -> None:
        """Mounts the routes. vLLM calls this before its engine exists."""

        async def forward(scope: Scope, receive: Receive, send: Send) -> None:
            await self._app(scope, receive, send)

        app.mount(f"/{self.name}", forward)

    async def init_state(self, engine_client: Any, state: object, args: Namespace) -> None:
        """Builds the service over vLLM's engine, with the settings of vLLM's command line."""
        check_config(engine_client.vllm_config)
        loras = args.lora_modules or []
        settings = ServerSettings(
            model=args.model,
            names=args.served_model_name or (),
            adapters={lora.name: lora.path for lora in loras if (Path(lora.path) / RECORD).is_file()},
            # vLLM's own check of the key does not cover these routes.
            api_keys=[key for key in args.api_key or [os.environ.get("VLLM_API_KEY")] if key],
            origins=[origin for origin in args.allowed_origins if origin != "*"],
            # vLLM's command line has no place for these two flags of `serve`.
            share_prefixes=os.environ.get("COUNTERPOINT_SHARE_PREFIXES") == "1",
            hosts=os.environ.get("COUNTERPOINT_ALLOW_HOST", "").split(),
        )
        link = ServedLink(engine_client, asyncio.get_running_loop())
        service = await asyncio.to_thread(lambda: Service(LLM.from_backend(VllmBackend(link)), settings))
        start_log()
        self._app = build_app(service)
