"""Writes `reference.md` from the declarations in the code. `make reference` runs this."""

import inspect
from collections.abc import Iterable, Iterator
from enum import EnumType
from pathlib import Path
from typing import Any, get_args

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from counterpoint.cli import flags
from counterpoint.cli.app import app
from counterpoint.config import EngineConfig
from counterpoint.options import DecodingOptions

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

Every loading argument, decoding option, command and flag. `make reference` writes this page from the code,
and `counterpoint methods` lists each method's options. [Usage](usage.md) explains how they work together.
"""
LIMITS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
# Flags that many commands share are listed once, under these headings.
SHARED: dict[str, type[flags.Group]] = {
    "Loading arguments": flags.BatchLoading,
    "Decoding options": flags.Decoding,
    "Prompt flags": flags.Wording,
    "Citation flags": flags.Citing,
    "File flags": flags.Files,
    "Ray flags": flags.Ray,
}


def page() -> str:
    """The whole page, as Markdown."""
    python_only = ", ".join(f"`{name}`" for name in sorted(flags.PYTHON_ONLY))
    sections = [
        INTRODUCTION,
        "## Loading arguments\n",
        "These are the keywords of `LLM`. In the shell each is a flag with hyphens, such as `--kv-memory`, "
        f"and `engine_args` is `--engine-arg NAME=VALUE`. These have no flag: {python_only}.\n",
        model_table(EngineConfig),
        "## Decoding options\n",
        "These are keywords of `Request` and of `LLM`'s calls, fields over HTTP, and flags with hyphens. "
        "In the shell a mapping is a JSON object, and a list is a repeated flag.\n",
        model_table(DecodingOptions),
        "## Commands\n",
    ]
    listed: dict[str, Any] = {}
    for name, command in commands(typer.main.get_command(app), "counterpoint"):
        sections += command_section(name, command, listed)
    for heading, group in list(SHARED.items())[2:]:
        sections += [f"## {heading}\n", flag_table(listed[flag.name] for flag in group.flags())]
    return "\n".join(sections)


def model_table(model: type[BaseModel]) -> str:
    """A row for each field of a pydantic model."""
    rows = [
        (f"`{name}`", default_of(field), allowed_by(field), field.description or "")
        for name, field in model.model_fields.items()
    ]
    return table(("Name", "Default", "Values", "Meaning"), rows)


def default_of(field: FieldInfo) -> str:
    """A field's default, or nothing where it is unset."""
    return "" if field.default_factory or field.default in (None, ()) else f"`{field.default!r}`"


def allowed_by(field: FieldInfo) -> str:
    """A field's choices, or its limits."""
    limits = [
        f"{words} {getattr(constraint, bound)}"
        for constraint in field.metadata
        for bound, words in LIMITS.items()
        if hasattr(constraint, bound)
    ]
    return choices_of(field.annotation) or ", ".join(limits)


def choices_of(annotation: Any) -> str:
    """The values of a `Literal` or an enum, or nothing for any other type."""
    if isinstance(annotation, EnumType):
        members: list[Any] = list(annotation)
        return ", ".join(f"`{member}`" for member in members)
    choices = [f"`{part}`" if isinstance(part, str) else choices_of(part) for part in get_args(annotation)]
    return ", ".join(filter(None, choices))


def commands(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each command that can be run, with its full name."""
    if not hasattr(command, "commands"):
        yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{name} {word}")


def command_section(name: str, command: Any, listed: dict[str, Any]) -> list[str]:
    """A command's own flags, and links to those that it shares. Adds the shared ones to `listed`."""
    parameters = {parameter.name: parameter for parameter in command.params}
    links = []
    for heading, group in SHARED.items():
        names = [flag.name for flag in group.flags()]
        lacking = [name for name in names if name not in parameters]
        if len(lacking) < len(names) / 2:
            listed.update({name: parameters.pop(name) for name in names if name in parameters})
            link = f"[{heading}](#{heading.lower().replace(' ', '-')})"
            links.append(f"{link} (without `{'`, `'.join(lacking)}`)" if lacking else link)
    section = [f"### `{name}`\n", f"{inspect.cleandoc(command.help)}\n"]
    if parameters:
        section.append(flag_table(parameters.values()))
    if links:
        section.append(f"It also takes: {', '.join(links)}.\n")
    return section


def flag_table(parameters: Iterable[Any]) -> str:
    """A row for each of a command's arguments and flags."""
    rows = []
    for parameter in parameters:
        is_flag = parameter.opts[0].startswith("-")
        names = [*parameter.opts, *parameter.secondary_opts] if is_flag else [parameter.name.upper()]
        choices = choices_of(parameter.type_descriptor.annotation)
        meaning = (parameter.help or "") + (f" One of: {choices}." if choices else "")
        default = "required" if parameter.required else f"`{parameter.default}`" if parameter.default else ""
        rows.append((", ".join(f"`{name}`" for name in names), default, meaning.strip()))
    return table(("Flag", "Default", "Meaning"), rows)


def table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    """A Markdown table."""
    lines = []
    for cells in (headings, ("---",) * len(headings), *rows):
        escaped = [cell.replace("|", r"\|").replace("<", "&lt;") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |\n")
    return "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
