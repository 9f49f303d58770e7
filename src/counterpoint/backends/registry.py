"""Finds a backend by its name."""

from collections.abc import Iterable, Mapping
from typing import Any

from counterpoint.backends.base import Backend
from counterpoint.backends.builtin import BuiltinBackend
from counterpoint.backends.vllm.backend import VllmBackend
from counterpoint.config import BackendName, read_engine_config
from counterpoint.methods import Method, parse_method

BACKENDS: dict[BackendName, type[Backend]] = {"counterpoint": BuiltinBackend, "vllm": VllmBackend}


def backend_of(arguments: Mapping[str, Any]) -> type[Backend]:
    """The backend that `LLM` would start with these keywords."""
    return BACKENDS[read_engine_config(arguments).backend]


def loading_for(methods: Iterable[str | Method | None], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`LLM`'s keywords, with whatever their backend must know of these methods before it starts."""
    return backend_of(arguments).arguments_for([parse_method(spec) for spec in methods if spec], arguments)
