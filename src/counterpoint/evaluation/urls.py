"""Checks the judge's URL, and takes its secrets out before it is stored or printed."""

from urllib.parse import urlsplit

from counterpoint.errors import InputError

EXAMPLE = "http://127.0.0.1:8000/v1"


def check_judge_url(url: str) -> None:
    """Raise `InputError` unless this is an HTTP base URL. The message repeats no part of it."""
    try:
        parts = urlsplit(url)
        # An unescaped /, ? or # in a password ends the host early, and leaves the @ behind it.
        is_whole = parts.port != 0 and "@" not in parts.path + parts.query + parts.fragment
        is_valid = is_whole and parts.scheme in ("http", "https") and bool(parts.hostname)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(
            f"--judge-url must be a base URL such as {EXAMPLE}. In a password or key, write / as %2F, "
            "? as %3F, # as %23 and @ as %40."
        )


def public_url(url: str) -> str:
    """Return the URL without its user name, password, query and fragment."""
    try:
        check_judge_url(url)
    except InputError:
        return "(not a valid URL)"
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()
