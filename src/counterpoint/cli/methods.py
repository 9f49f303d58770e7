"""The `counterpoint methods` command, which lists the decoding methods."""

import inspect
from dataclasses import MISSING, fields

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from counterpoint.cli import flags


def methods(method_files: flags.MethodFiles = None) -> None:
    """List each method with its purpose, options and defaults."""
    from counterpoint.methods import known_methods, load_methods
    from counterpoint.methods.syntax import write_value

    for path in method_files or []:
        load_methods(path)
    console = Console(highlight=False)
    for name, kind in known_methods().items():
        purpose = (inspect.getdoc(kind) or "").partition("\n")[0]
        console.print(Text.assemble((name, "bold"), ": ", purpose))
        options = Table.grid(padding=(0, 2))
        options.add_column(min_width=22, no_wrap=True)
        for item in fields(kind):
            unset = item.default in (None, "", MISSING)
            label = item.name if unset else f"{item.name}={write_value(item.default)}"
            options.add_row(Text(label), Text(item.metadata.get("help", "")))
        console.print(Padding(options, (0, 0, 1, 2), expand=False))
