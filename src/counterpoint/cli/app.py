"""The `counterpoint` command, and how its errors and warnings reach the user."""

import io
import os
import sys
import warnings
from importlib.metadata import version
from typing import Annotated

import typer

from counterpoint.cli.bench import bench
from counterpoint.cli.build import build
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

COMMANDS = (
    demo, generate, run, check, probe, extract, evaluate, tune, harness, sheet, ratings, serve, methods,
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


def main() -> None:
    """Runs a command. A `CounterpointError` becomes a message and an exit status, with no traceback."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a model can write any character, whatever the locale
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="counterpoint")
    except CounterpointError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
