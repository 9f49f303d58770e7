"""Shows a completion's trace in a terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from counterpoint.completion import TraceStep

# The least effect for each shade, strongest first.
SHADES = ((0.5, "bold white on red3"), (0.2, "black on orange1"), (0.05, "black on khaki1"))


def _shade(effect: float) -> str:
    return next((style for least, style in SHADES if effect >= least), "")


def shaded(steps: Iterable[TraceStep]) -> Text:
    """The tokens' text, each shaded by how much the method changed its choice."""
    return Text.assemble(*((step.text, _shade(step.effect)) for step in steps))


def show_trace(console: Console, steps: Iterable[TraceStep]) -> None:
    """Prints a legend, and a table with a row for each token."""
    legend = [Text.assemble(" ", (f" {least:.0%}+ ", style)) for least, style in reversed(SHADES)]
    console.print(Text.assemble("\nEffect is the share of probability that the method moved:", *legend))

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("token")
    for heading in ("weight", "gate", "divergence", "effect"):
        table.add_column(heading, justify="right")
    table.add_column("plain would choose")
    for step in steps:
        table.add_row(
            Text(repr(step.text), _shade(step.effect)),
            "" if step.weight is None else f"{step.weight:.2f}",
            {None: "", True: "open", False: "shut"}[step.gate],
            "" if step.divergence is None else f"{step.divergence:.2f}",
            f"{step.effect:.0%}",
            Text("the same", "dim") if step.plain_token_id == step.token_id else Text(repr(step.plain_text)),
        )
    console.print(table)
