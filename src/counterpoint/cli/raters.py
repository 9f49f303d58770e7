"""`counterpoint sheet` and `counterpoint ratings`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from counterpoint.cli.tables import show_table
from counterpoint.errors import needing_extra

Folder = Annotated[Path, typer.Argument(help="The output folder of `counterpoint eval`.")]


def sheet(
    folder: Folder,
    output: Annotated[Path, typer.Option(help="The .xlsx or .csv file to write.")],
    items: Annotated[int | None, typer.Option(min=1, help="Take a random sample of this many pairs.")] = None,
    seed: Annotated[int, typer.Option(help="Decides the sample, the order and the sides.")] = 0,
) -> None:
    """Export a blinded, shuffled sheet of answers for your own raters."""
    with needing_extra("eval", "sheet"):
        from counterpoint.evaluation.rater_sheet import export_sheet

    count = export_sheet(folder, output, items, seed)
    print(
        f"Wrote {count} pairs to {output}. Each rater puts A, B or tie under better, in a copy.",
        file=sys.stderr,
    )


def ratings(
    folder: Folder,
    sheets: Annotated[list[Path], typer.Argument(help="One filled sheet from each rater.")],
    encoding: Annotated[str, typer.Option(help="The encoding of CSV sheets.")] = "utf-8",
) -> None:
    """Read filled sheets back into wins, ties and losses, with the raters' agreement."""
    with needing_extra("eval", "ratings"):
        from counterpoint.evaluation.raters import OUTCOMES, read_ratings
        from counterpoint.evaluation.tables import number, span

    def shown(estimate: dict[str, Any], fraction: bool = True) -> str:
        return (
            f"{number(estimate['value'], {'fraction': fraction})} ({span(estimate, {'fraction': fraction})})"
        )

    record = read_ratings(folder, sheets, encoding)
    rows = [
        [
            *(str(entry[key]) for key in ("dataset", "system", "baseline", "items", "split")),
            *(shown(entry[name]) for name in OUTCOMES),
            entry["wins_less_losses"]["verdict"],
        ]
        for entry in record["results"]
    ]
    header = ["data set", "system", "against", "items", "split", *(f"{name}, %" for name in OUTCOMES), ""]
    show_table(f"By the majority of {record['raters']} raters, with 95% intervals", header, rows, 3)
    if record["agreement"]:
        kappa = (
            shown(record["kappa"], fraction=False)
            if record["kappa"]
            else "undefined, as all ratings are alike"
        )
        print(f"Pairs of raters that agree, %: {shown(record['agreement'])}. Fleiss' kappa: {kappa}.")
    else:
        print("No item has two ratings, so agreement is unknown.")
