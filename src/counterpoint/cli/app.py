"""The `counterpoint` command, and how its errors and warnings reach the user."""

import io
import os
import sys
import warnings
from importlib.metadata import version
from itertools import pairwise
from typing import Annotated

import typer

from counterpoint.cli.bench import bench
from counterpoint.cli.build import build
from counterpoint.cli.chat import chat
from counterpoint.cli.check import check
from counterpoint.cli.demo import demo
from counterpoint.cli.evaluate import evaluate, harness
from counterpoint.cli.extract import extract
from counterpoint.cli.generate import generate
from counterpoint.cli.methods import methods
from counterpoint.cli.probe import probe
from counterpoint.cli.raters import ratings, sheet
from counterpoint.cli.run import run
from counterpoint.cli.serve import serve
from counterpoint.cli.tune import tune
from counterpoint.errors import CounterpointError, InputError
from counterpoint.habits import OTHER_NAMES, advice_on_flag

COMMANDS = (
    demo, generate, chat, run, check, probe, extract, evaluate, tune, harness, sheet, ratings, serve, methods,
    bench,
)  # fmt: skip

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in COMMANDS:
    app.command("eval" if command is evaluate else None)(command)
app.add_typer(build, name="build")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("counterpoint"))
        raise typer.Exit


@app.callback()
def _about(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Contrastive decoding for open-weight language models."""


def _show_warning(message: Warning | str, *details: object, **more: object) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def _refuse_habits(arguments: list[str]) -> None:
    """Answers a flag of transformers' with its replacement, unless the command has a flag of that name."""
    for argument, following in pairwise([*arguments, ""]):
        flag, _, value = argument.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        if flag.startswith("--") and name in OTHER_NAMES and flag not in _flags_of(arguments[0]):
            raise InputError(f"There is no flag {flag}. {advice_on_flag(name, value or following)}")


def _flags_of(command: str) -> set[str]:
    found = getattr(typer.main.get_command(app), "commands", {}).get(command)
    return {flag for parameter in getattr(found, "params", []) for flag in parameter.opts}


def main() -> None:
    """Runs a command. A `CounterpointError` becomes a message and an exit status, with no traceback."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a model can write any character, whatever the locale
    try:
        _refuse_habits(sys.argv[1:])
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="counterpoint")
    except CounterpointError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
