"""What Counterpoint raises and warns of."""

import shlex
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from counterpoint.habits import OTHER_NAMES, advice_on

M = TypeVar("M", bound=BaseModel)


class CounterpointError(Exception):
    """The base of every error that Counterpoint raises on purpose."""


class InputError(CounterpointError, ValueError):
    """Something that the user gave is wrong. The message names the cause and the remedy."""


class PromptTooLongError(InputError):
    """A branch does not fit its model's window, or the request does not fit the KV budget."""


class GenerationError(CounterpointError, RuntimeError):
    """A request was accepted but could not be finished."""


class CounterpointWarning(UserWarning):
    """The work was done, but probably not with the effect that the user wanted."""


def invalid_value(name: str, value: object, error: ValidationError) -> InputError:
    """Words pydantic's objection to one value as a message for the user."""
    reasons = dict.fromkeys(item["msg"].removeprefix("Input should be ") for item in error.errors())
    return InputError(f"{name} cannot be {value!r:.80}. Expected: {', or '.join(reasons)}.")


def validated(model: type[M], given: Mapping[str, Any], noun: str) -> M:
    """Makes a pydantic model from a user's keywords, where `None` is unset. An error calls one a `noun`."""
    unknown = sorted(given.keys() - model.model_fields.keys())
    if unknown and unknown[0] in OTHER_NAMES:
        raise InputError(f"Unknown {noun} {unknown[0]!r}. {advice_on(unknown[0], given[unknown[0]])}")
    if unknown:
        raise InputError(f"Unknown {noun} {unknown[0]!r}. The {noun}s are: {', '.join(model.model_fields)}.")
    try:
        return model(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise invalid_value(name, given[name], error) from None


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose message may run to pages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def describe(error: BaseException) -> str:
    """An error's message, with its type if it is not one of ours."""
    return str(error) if isinstance(error, CounterpointError) else f"{type(error).__name__}: {error}"


def warn(message: str) -> None:
    """Gives a `CounterpointWarning`."""
    warnings.warn(message, CounterpointWarning, stacklevel=3)


def warn_of_idle_gate(method: str) -> None:
    """Warns that a method with a gate, such as LGCD, never used its second branch."""
    warn(f"The gate of {method} never opened, so the base had no say. A higher threshold opens it.")


@contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turns a missing import inside the block into an `InputError` that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the {extra} extra, and {error.name} is not installed. Run: {_install(extra)}"
        ) from None


def _install(extra: str) -> str:
    """The command that adds an extra here. pip reads an installed package's extras from its files."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"counterpoint[{extra}]"])


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turns an `OSError` inside the block into an `InputError` that names the path."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
