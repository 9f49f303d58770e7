"""The generated reference is current, and leaves nothing out."""

import runpy
from pathlib import Path

import typer

from counterpoint.cli.app import app

WRITER = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "write_reference.py"))


def test_the_page_is_what_the_code_gives():
    assert WRITER["PAGE"].read_text(encoding="utf-8") == WRITER["page"](), "Run `make reference`."


def test_every_flag_is_on_the_page():
    page = WRITER["page"]()
    for _, command in WRITER["commands"](typer.main.get_command(app), "counterpoint"):
        for parameter in command.params:
            assert any(
                f"`{name}`" in page for name in (*parameter.opts, parameter.name, parameter.name.upper())
            )
