"""The server's settings and limits, as the operator gives them to `counterpoint serve`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from counterpoint.prompts.layouts import Delimiters


@dataclass(frozen=True)
class Limits:
    """The most that one request may ask for, and how many choices may wait. Each has a flag of its name."""

    max_body_bytes: int = 16 * 2**20
    max_documents: int = 1000
    max_output_tokens: int = 65536
    max_choices: int = 128
    max_beams: int = 16
    max_queue: int = 1024


@dataclass(frozen=True)
class ServerSettings:
    """All that the operator decides, apart from how the model is loaded."""

    model: str
    """The model's hub id or folder. Clients may call it so, but are never shown a folder's path."""
    names: Sequence[str] = ()
    """Other names for the model. The first is its name in responses."""
    method: str | None = None
    """The spec for requests that name no method."""
    adapters: Mapping[str, str] = field(default_factory=dict)
    """Adapter folders, by the names that requests use."""
    amateurs: Mapping[str, str] = field(default_factory=dict)
    """Other models, by the names that requests use."""
    delimiters: Sequence[Delimiters] = ()
    """What encloses context inside a message, beside the stock delimiters."""
    template: str | None = None
    """The wording around `documents`, for requests that name none."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Decoding options for requests that do not set them."""
    checking: Mapping[str, Any] = field(default_factory=dict)
    """The `probe`, `verifier` and `check_threshold` of every check."""
    share_prefixes: bool = False
    """Whether requests with no `cache_salt` share cached prefixes with each other."""
    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    """The sites whose pages may call the server."""
    hosts: Sequence[str] = ()
    """The names, beside localhost, by which the server may be called over loopback with no key."""
    limits: Limits = field(default_factory=Limits)
