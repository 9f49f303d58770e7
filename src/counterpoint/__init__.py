"""Contrastive decoding for open-weight language models."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from counterpoint.completion import (
        Citation,
        CitedSpan,
        Completion,
        Piece,
        Score,
        TokenLogprobs,
        TraceStep,
        Usage,
    )
    from counterpoint.errors import (
        CounterpointError,
        CounterpointWarning,
        GenerationError,
        InputError,
        PromptTooLongError,
    )
    from counterpoint.evaluation.tuning.tune import tune as tune
    from counterpoint.extraction.extract import extract
    from counterpoint.llm import LLM
    from counterpoint.methods import (
        ARR,
        CAD,
        CD,
        COIECD,
        LGCD,
        AdaCAD,
        Auto,
        Combined,
        ConfCD,
        ContrastiveSearch,
        DoLa,
        Method,
        Plain,
        Proxy,
        parse_method,
    )
    from counterpoint.output.stream import Stream
    from counterpoint.prompts.templates import Template
    from counterpoint.request import Query, Request, TokenQuery

# Imported on first use, so that `counterpoint --help` does not wait for torch.
_HOMES = ("errors", "completion", "request", "prompts.templates", "methods", "extraction.extract", "llm")

__all__ = [
    "ARR",
    "CAD",
    "CD",
    "COIECD",
    "LGCD",
    "LLM",
    "AdaCAD",
    "Auto",
    "Citation",
    "CitedSpan",
    "Combined",
    "Completion",
    "ConfCD",
    "ContrastiveSearch",
    "CounterpointError",
    "CounterpointWarning",
    "DoLa",
    "GenerationError",
    "InputError",
    "Method",
    "Piece",
    "Plain",
    "PromptTooLongError",
    "Proxy",
    "Query",
    "Request",
    "Score",
    "Stream",
    "Template",
    "TokenLogprobs",
    "TokenQuery",
    "TraceStep",
    "Usage",
    "extract",
    "parse_method",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Not among `__all__`, so that `import *` needs no extra.
        if name == "tune":
            with importlib.import_module(f"{__name__}.errors").needing_extra("eval", "tune"):
                return importlib.import_module(f"{__name__}.evaluation.tuning.tune").tune
        if name in __all__:
            for home in _HOMES:
                if value := getattr(importlib.import_module(f"{__name__}.{home}"), name, None):
                    return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
