"""The insides of an `LLM`, for tests that watch or disturb them."""

from unittest.mock import patch

from counterpoint.runners.transformers import selection


def as_on_an_accelerator():
    """Inside this block, a model that is loaded on the CPU gets the attention that accelerators get."""
    return patch.object(selection, "InPlaceAttention", selection.GatheredAttention)


def engine_of(llm):
    return llm._dispatcher.engine


def models_of(llm):
    """The main model, and then the others that methods have loaded."""
    return list(llm._dispatcher.backend.models.values())


def runner_of(llm):
    return models_of(llm)[0].runner


def module_of(llm):
    return models_of(llm)[0].module
