"""Makes command-line flags from the fields of a pydantic model, so that each option is declared once."""

import inspect
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from counterpoint.cli.reading import read_json_object


def flag_name(name: str) -> str:
    """The flag for a name in Python: `max_tokens` gives `--max-tokens`."""
    return f"--{name.replace('_', '-')}"


def flag_for(name: str, field: FieldInfo, panel: str | None) -> inspect.Parameter:
    """A parameter that Typer shows as this field's flag. It is `None` unless the user sets it."""
    kind, help, names = _flag_type(field), field.description or "", []
    if kind is bool:
        flag = flag_name(name)
        names = [f"{flag}/--no-{flag[2:]}" if field.default else flag]
        help += " On by default." if field.default else ""
    elif get_origin(kind) is list:
        help += " Repeatable."
    elif _takes_only_json(field):
        help += " A JSON object."
    elif field.default:
        help += f" Default {field.default}."
    annotation = Annotated[kind | None, typer.Option(*names, help=help, rich_help_panel=panel)]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def read_flag(name: str, field: FieldInfo, value: Any) -> Any:
    """A flag's value as the field takes it: a JSON object is parsed, and anything else stays as it is."""
    may_be_json = any(get_origin(kind) is dict for kind in _alternatives(field.annotation))
    if _takes_only_json(field) or (may_be_json and value.lstrip().startswith("{")):
        return read_json_object(flag_name(name), value)
    return value


def _flag_type(field: FieldInfo) -> Any:
    """What Typer should parse. Whatever it has no type for arrives as text, for the model to check."""
    kind, *others = _alternatives(field.annotation)
    if others:
        return str
    if get_origin(kind) is tuple:
        return list[_alternatives(get_args(kind)[0])[0]]  # type: ignore[misc]
    return kind if kind in (bool, int, float) or get_origin(kind) is Literal else str


def _takes_only_json(field: FieldInfo) -> bool:
    return all(get_origin(kind) is dict for kind in _alternatives(field.annotation))


def _alternatives(annotation: Any) -> list[Any]:
    """The types that an annotation allows, apart from `None`."""
    if get_origin(annotation) is Annotated:
        return _alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for part in get_args(annotation) for kind in _alternatives(part)]
    return [] if annotation is NoneType else [annotation]
