"""What Counterpoint raises and warns of."""

from pydantic import ValidationError


class CounterpointError(Exception):
    """The base of every error that Counterpoint raises on purpose."""


class InputError(CounterpointError, ValueError):
    """Something that the user gave is wrong. The message names the cause and the remedy."""


class PromptTooLongError(InputError):
    """A branch does not fit its model's window."""


class GenerationError(CounterpointError, RuntimeError):
    """A request was accepted but could not be finished."""


class CounterpointWarning(UserWarning):
    """The work was done, but probably not with the effect that the user wanted."""


def invalid_value(name: str, value: object, error: ValidationError) -> InputError:
    reasons = dict.fromkeys(item["msg"].removeprefix("Input should be ") for item in error.errors())
    return InputError(f"{name} cannot be {value!r:.80}. Expected: {', or '.join(reasons)}.")


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose message may run to pages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
