"""The names by which methods ask for other weights, for a server that loads nothing on request."""

from collections.abc import Iterable
from typing import NamedTuple

from counterpoint.errors import InputError
from counterpoint.methods.base import AdapterFolder, Branch, ExtractedFrom


class Name(NamedTuple):
    kind: str
    text: str


def name_of(branch: Branch) -> Name | None:
    if branch.model is not None:
        return Name("model", branch.model)
    if isinstance(branch.adapter, AdapterFolder):
        return Name("adapter", branch.adapter.path)
    if isinstance(wanted := branch.adapter, ExtractedFrom):
        return Name("base", f"{wanted.base},rank={wanted.rank},scope={wanted.scope}")
    return None


def unknown_name(name: Name, known: Iterable[Name]) -> InputError:
    others = ", ".join(own.text for own in known if own.kind == name.kind) or "none"
    flag = "--amateur NAME=MODEL" if name.kind == "model" else "--adapter NAME=DIR"
    return InputError(
        f"This server has no {name.kind} named {name.text!r:.80}, and loads none on request. It has: "
        f"{others}. The operator adds one with {flag}."
    )
