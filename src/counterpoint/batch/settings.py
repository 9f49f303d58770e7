"""The file beside a run's output, which records what decides the answers, so that a resume cannot mix two.

Version 2 has the keys of version 1. They differ in what an option means when it is left out: see
`with_version_1_defaults`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from counterpoint.batch.identity import checkers_identity, method_identity, model_identity
from counterpoint.datasets.output import read_versioned
from counterpoint.errors import InputError
from counterpoint.methods import parse_method
from counterpoint.methods.released import released_spec, with_released_defaults
from counterpoint.options import read_options
from counterpoint.planning.checks import choose_method
from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.released import with_released_delimiters
from counterpoint.prompts.templates import find_template, with_papers_wording
from counterpoint.redaction import without_secrets
from counterpoint.request import Request

FORMAT_VERSION = 2
VERSION_1_MAX_TOKENS = 256
VERSION_1_METHOD = "adacad"
_ROW_METHODS = "methods of the rows"

Settings = dict[str, Any]


def describe_options(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Check a run's options besides its method, and return those that are not at their default."""
    given = {name: value for name, value in defaults.items() if name != "method" and value is not None}
    wording = {name: given.pop(name) for name in ("template", "topic", "chat") if name in given}
    find_template(wording.get("template"))
    return (
        wording
        | read_options(given).model_dump(exclude_defaults=True, mode="json")
        | checkers_identity(given)
    )


def describe_run(
    model: str,
    loading: Mapping[str, Any],
    defaults: Mapping[str, Any],
    input_name: str,
    input_digest: str,
    row_specs: Sequence[str],
) -> Settings:
    """Return the settings to store for a run.

    Args:
        model: The model's name or folder.
        loading: The other arguments of `LLM`.
        defaults: The `Request` fields of the rows that do not set them.
        input_name: The input's name, for messages.
        input_digest: A digest of what the rows ask.
        row_specs: The methods that rows name for themselves.
    """
    method = defaults.get("method")
    return {
        "format_version": FORMAT_VERSION,
        "names": without_secrets({"model": model, "input": input_name}),
        "model": without_secrets(model_identity(model, loading)),
        "method": None if method is None else method_identity(parse_method(method)),
        "options": describe_options(defaults),
        "input": input_digest,
        _ROW_METHODS: [_row_method_identity(spec) for spec in row_specs],
    }


def check_resumable(output: Path, stored_at: Path, settings: Settings) -> int:
    """Refuse to resume `output` unless it was begun with `settings`. Returns the stored format version."""
    remedy = "Choose another --output, or start afresh with --overwrite."
    if not stored_at.exists():
        raise InputError(f"{output} exists, and no {stored_at.name} says that it is a run's output. {remedy}")
    stored = read_versioned(stored_at, FORMAT_VERSION)
    stored["model"] = without_secrets(stored.get("model"))
    version = int(stored["format_version"])
    if version == 1:
        settings = _as_version_1(settings)
    for name in ("model", "method", "options", "input", _ROW_METHODS):
        if stored.get(name) == settings[name]:
            continue
        before = stored.get("names", {}).get(name) or stored.get(name) or "the default"
        if isinstance(before, dict) and "spec" in before:
            before = before["spec"]
        cause = f"its {name} changed since it was begun with {before}."
        if version == 1 and name == "input":
            cause += " If the file did not, then an earlier release misread it, as CHANGELOG.md describes."
        raise InputError(f"{output} cannot be resumed: {cause} {remedy}")
    return version


def with_version_1_defaults(request: Request) -> Request:
    """Return the request as version 1 ran it: with 256 tokens at most, and its wording and defaults."""
    is_sampled = read_options(request.options).temperature > 0
    request = with_papers_wording(with_released_delimiters(request))
    if request.method is None and RequestContext(request).has_context:
        request = replace(request, method=VERSION_1_METHOD)
    method = choose_method(request)
    released = with_released_defaults(method, sampling=is_sampled)
    return replace(
        request,
        method=request.method if released == method else str(released),
        max_tokens=request.max_tokens or VERSION_1_MAX_TOKENS,
    )


def _as_version_1(settings: Settings) -> Settings:
    """Write settings as version 1 did, which left out each option that was at its default of then."""

    def respelled(identity: object) -> object:
        if not isinstance(identity, dict):
            return identity
        return identity | {"spec": released_spec(parse_method(identity["spec"]))}

    options = dict(settings["options"])
    if options.get("max_tokens") == VERSION_1_MAX_TOKENS:
        del options["max_tokens"]
    return settings | {
        "method": respelled(settings["method"]),
        "options": options,
        _ROW_METHODS: [respelled(identity) for identity in settings[_ROW_METHODS]],
    }


def _row_method_identity(spec: str) -> object:
    try:
        return method_identity(parse_method(spec))
    except InputError:
        return spec  # the rows that name it fail alone
