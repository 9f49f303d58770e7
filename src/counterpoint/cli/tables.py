"""Prints tables of results."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Off a terminal there is no width to fit, and a folded name could not be searched for.
UNFOLDED_WIDTH = 1000
STYLES = {"better": "green", "worse": "red"}


def show_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], labels: int) -> None:
    """The first `labels` columns hold names. Empty columns, and repeats in the first, are left out."""
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index in used:
        table.add_column(Text(header[index]), overflow="fold", justify="left" if index < labels else "right")
    for above, row in zip([[None], *rows], rows, strict=False):
        cells = ["" if index == 0 and row[0] == above[0] else row[index] for index in used]
        table.add_row(*(Text(cell, STYLES.get(cell, "")) for cell in cells))
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = UNFOLDED_WIDTH
    console.print(Text(title, "bold"), table)
