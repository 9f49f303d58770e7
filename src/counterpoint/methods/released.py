"""Migrates the methods in runs and evaluation folders of format version 1.

Their specs were written when sampling had no mask by default, when `auto` had one rule for every prompt, and
when `cd`'s amateur read the whole prompt at temperature 1. Today the same spec means another method.
"""

from dataclasses import replace

from counterpoint.methods.auto import Auto
from counterpoint.methods.base import Contrast, Method
from counterpoint.methods.cd import CD
from counterpoint.methods.combined import Combined


def with_released_defaults(method: Method, *, sampling: bool = True) -> Method:
    """Return what `method` meant in version 1, by writing the old default of each option that is unset.

    With `sampling=False`, `plausibility` stays unset, because greedy decoding and scoring did not change.
    """
    if isinstance(method, Combined):
        context = with_released_defaults(method.context, sampling=sampling)
        return replace(method, context=context)  # type: ignore[arg-type]
    if isinstance(method, CD) and method.beta is None:
        return replace(
            method,
            amateur_temperature=method.amateur_temperature or 1.0,
            amateur_window=method.amateur_window or "all",
        )
    if isinstance(method, Auto) and method.facts is None:
        method = replace(method, facts=False)
    if isinstance(method, Contrast) and method.plausibility is None and sampling:
        return method.with_plausibility(0.0)
    return method


def released_spec(method: Method) -> str:
    """Return the spec under which version 1 stored `method`. It leaves out what was then a default.

    Unset options count as version 1's defaults, so `released_spec(CD(amateur="x"))` is `cd:amateur=x`.
    """
    if isinstance(method, Combined):
        return f"{released_spec(method.context)} + {method.recall}"
    if isinstance(method, Auto) and method.facts is False:
        method = replace(method, facts=None)
    if isinstance(method, CD):
        temperature = None if method.amateur_temperature == 1 else method.amateur_temperature
        window = None if method.amateur_window == "all" else method.amateur_window
        return str(replace(method, amateur_temperature=temperature, amateur_window=window))
    if isinstance(method, Contrast) and type(method).plausibility is None and method.plausibility == 0:
        return str(method.with_plausibility(None))
    return str(method)
