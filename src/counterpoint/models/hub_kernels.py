"""Keeps a load from fetching kernels from the hub, which are remote code, unless the user allows it.

Importing Counterpoint sets `USE_HUB_KERNELS=NO` by default, which stops transformers from swapping layers for
such kernels. Some quantisers, and a config that names an attention kernel, fetch one in spite of it.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from importlib.metadata import distributions
from typing import Any

from transformers import PreTrainedConfig

from counterpoint.errors import InputError

# transformers fetches through the first, and bitsandbytes through the second.
_FETCHERS = (("transformers.integrations.hub_kernels", "get_kernel_hub"), ("kernels", "get_kernel"))
_loaded_model: ContextVar[str | None] = ContextVar("loaded_model", default=None)


@contextmanager
def without_hub_kernels(name: str) -> Iterator[None]:
    """Raise `InputError` where loading the model `name` would fetch a kernel. Other code may still do so."""
    _guard_fetchers()
    token = _loaded_model.set(name)
    try:
        yield
    finally:
        _loaded_model.reset(token)


def check_needs_no_kernel(name: str, config: PreTrainedConfig) -> None:
    """Refuse a loaded model whose weights have stayed in FP8. It would ask for a kernel in its first pass."""
    quantization = getattr(config, "quantization_config", None)
    is_fp8 = getattr(quantization, "quant_method", None) == "fp8"
    if is_fp8 and not getattr(quantization, "dequantize", False) and not _are_allowed():
        raise _refusal(name, "for FP8")


def _guard_fetchers() -> None:
    # By its distribution, because a user's own module may be called `kernels` too.
    if not any(distributions(name="kernels")):
        return
    for module_name, attribute in _FETCHERS:
        try:
            module = import_module(module_name)
        except ImportError:  # what cannot be imported fetches nothing, and most models do not need it
            continue
        fetch = getattr(module, attribute, None)
        if fetch and not hasattr(fetch, "is_guarded"):
            setattr(module, attribute, _guarded(fetch))


def _guarded(fetch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fetch)
    def guarded(repo_id: str, *arguments: Any, **keywords: Any) -> Any:
        name = _loaded_model.get()
        if name is not None and not _are_allowed():
            raise _refusal(name, repo_id)
        return fetch(repo_id, *arguments, **keywords)

    vars(guarded)["is_guarded"] = True
    return guarded


def _are_allowed() -> bool:
    return os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "ON", "Y", "YES", "TRUE")


def _refusal(name: str, kernel: str) -> InputError:
    return InputError(
        f"{name} needs the kernel {kernel}, which is code from the hub. To download and run it, install the "
        "kernels package and set USE_HUB_KERNELS=YES."
    )
