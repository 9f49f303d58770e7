"""Takes passwords and access tokens out of settings that are to be stored or printed."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"
# `tokenizer`, `max_num_batched_tokens` and `eos_token` are no secrets, and `hf_token` is.
_SECRET_NAME = re.compile(
    r"(?<!bos.)(?<!eos.)(?<!pad.)(?<!unk.)token$|secret|passw(or)?d|credential|authorization"
    r"|(api|access|account|private).?key",
    re.IGNORECASE,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_PARAMETER = re.compile(r"([?&][\w-]*(?:token|key|secret|password|signature|sig)=)[^&\s]+", re.IGNORECASE)


def is_secret_name(name: object) -> bool:
    """Whether a setting of this name holds a password, key or access token."""
    return bool(_SECRET_NAME.search(str(name)))


def without_secrets(value: Any) -> Any:
    """Copy a JSON-like value, with `***` for each secret setting and for the credentials in each URL."""
    if isinstance(value, Mapping):
        return {
            name: HIDDEN if is_secret_name(name) and _could_be_secret(item) else without_secrets(item)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [without_secrets(item) for item in value]
    if isinstance(value, str) and "://" in value:
        return _URL_PARAMETER.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, value))
    return value


def _could_be_secret(value: object) -> bool:
    return value is not None and not isinstance(value, bool)
