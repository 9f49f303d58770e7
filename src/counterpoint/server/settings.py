"""What the operator decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from counterpoint.prompts.inline import Delimiters


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 16 * 2**20
    max_documents: int = 1000
    max_output_tokens: int = 65536
    max_choices: int = 128
    max_beams: int = 16
    max_queue: int = 1024


@dataclass(frozen=True)
class Settings:
    names: Sequence[str]
    """What clients may call the model. The first is its name in responses."""
    method: str | None = None
    adapters: Mapping[str, str] = field(default_factory=dict)
    amateurs: Mapping[str, str] = field(default_factory=dict)
    delimiters: Sequence[Delimiters] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """Decoding options for requests that do not set them."""
    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    limits: Limits = field(default_factory=Limits)
