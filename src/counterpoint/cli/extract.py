"""`counterpoint extract`."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from counterpoint.cli import flags


def extract(
    base: Annotated[str, typer.Option(help="The checkpoint that the fine-tune started from.")],
    adapted: Annotated[str, typer.Option(help="The fine-tune, which the adapter is for.")],
    output: Annotated[Path, typer.Option(help="The folder to write.")],
    rank: Annotated[int, typer.Option(help="The adapter's rank.")] = 32,
    scope: Annotated[
        Literal["ffn", "qv", "all"],
        typer.Option(help="Feed-forward matrices, attention's queries and values, or all linear layers."),
    ] = "ffn",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an adapter in that folder.")
    ] = False,
    base_revision: Annotated[str | None, flags.model_flag("A branch, tag or commit of the base.")] = None,
    revision: Annotated[str | None, flags.model_flag("A branch, tag or commit of the fine-tune.")] = None,
    trust_remote_code: flags.TrustRemoteCode = None,
) -> None:
    """Write LGCD's adapter, which takes a fine-tune back towards its base, as a PEFT folder."""
    from counterpoint.extraction.extract import extract as run
    from counterpoint.methods import LGCD

    result = run(
        base,
        adapted,
        output,
        rank=rank,
        scope=scope,
        base_revision=base_revision,
        adapted_revision=revision,
        trust_remote_code=bool(trust_remote_code),
        overwrite=overwrite,
    )
    Console().print(_shares_by_layer(result.kept_by_matrix))
    if result.kept is not None:
        print(f"Rank {rank} kept {result.kept:.1%} of the squared difference in the {scope} matrices.")
        if result.kept < 0.5:
            print("Most of the difference is lost, so LGCD may restore little. A higher --rank keeps more.")
    print(f"Wrote {output}. Use it on {adapted} as the method {LGCD(adapter=str(output))}")


def _shares_by_layer(shares: dict[str, float | None]) -> Table:
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for name, share in shares.items():
        _, layer, matrix = re.split(r"\.(\d+)\.", name, maxsplit=1)
        layers[layer][matrix] = "same" if share is None else f"{share:.1%}"
    matrices = list(dict.fromkeys(matrix for row in layers.values() for matrix in row))
    table = Table("layer", title="Share of the difference kept", box=box.SIMPLE_HEAD, pad_edge=False)
    for matrix in matrices:
        table.add_column(matrix.replace(".", "\n"), justify="right", overflow="fold")
    for layer, row in layers.items():
        table.add_row(layer, *(row.get(matrix, "") for matrix in matrices))
    return table
