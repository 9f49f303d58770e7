"""The insides of an `LLM`, for tests that watch or disturb them."""


def engine_of(llm):
    return llm._dispatcher.engine


def models_of(llm):
    """The main model, and then the others that methods have loaded."""
    return list(llm._dispatcher.backend.models.values())


def runner_of(llm):
    return models_of(llm)[0].runner


def module_of(llm):
    return models_of(llm)[0].module
