"""The `counterpoint extract` command, and the tables that it prints."""

import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from counterpoint.cli import flags
from counterpoint.cli.tables import show_table
from counterpoint.documents.files import read_text

if TYPE_CHECKING:
    from counterpoint.extraction.check import DivergenceCheck
    from counterpoint.extraction.extract import Extraction


def extract(
    base: Annotated[str, typer.Option(help="The checkpoint that the fine-tune started from.")],
    adapted: Annotated[str, typer.Option(help="The fine-tune, which the adapter is for.")],
    output: Annotated[
        Path, typer.Option(help="The folder to write. With --check, it may hold the adapter already.")
    ],
    rank: Annotated[int | None, typer.Option(help="The adapter's rank. Default 32.")] = None,
    scope: Annotated[
        Literal["ffn", "qv", "all"] | None,
        typer.Option(
            help="Feed-forward matrices (the default), attention's queries and values, or all linear layers."
        ),
    ] = None,
    check: Annotated[
        Path | None,
        typer.Option(
            help="A text file of the base's domain: measures what was forgotten, and what restores it."
        ),
    ] = None,
    check_new: Annotated[
        Path | None,
        typer.Option(help="With --check: a text file of the fine-tune's domain, to get a recommendation."),
    ] = None,
    calibrate: Annotated[
        Path | None, typer.Option(help="A text file on which to train the adapter towards the base.")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="With --calibrate: how many steps. Default 200.")] = None,
    encoding: Annotated[str, typer.Option(help="The encoding of those files.")] = "utf-8",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an adapter in that folder.")
    ] = False,
    base_revision: Annotated[str | None, flags.model_flag("A branch, tag or commit of the base.")] = None,
    revision: Annotated[str | None, flags.model_flag("A branch, tag or commit of the fine-tune.")] = None,
    dtype: flags.Dtype = None,
    device: flags.Device = None,
    trust_remote_code: flags.TrustRemoteCode = None,
) -> None:
    """Write LGCD's adapter, which takes a fine-tune back towards its base, as a PEFT folder."""
    paths = check, check_new, calibrate
    checked, new, calibrated = (read_text(path, encoding) if path else None for path in paths)

    from counterpoint.cli.forgetting import show_forgetting
    from counterpoint.extraction.extract import extract as run
    from counterpoint.methods import LGCD

    result = run(
        base,
        adapted,
        output,
        rank=rank,
        scope=scope,
        check=checked,
        check_new=new,
        calibrate=calibrated,
        steps=steps,
        dtype=dtype,
        device=device,
        base_revision=base_revision,
        adapted_revision=revision,
        trust_remote_code=bool(trust_remote_code),
        overwrite=overwrite,
    )
    if result.written and not calibrate:
        _show_kept(result)
    if result.check:
        _show_check(result.check, str(check or f"a held-out part of {calibrate}"))
    if result.written:
        print(f"Wrote {output}. Use it on {adapted} as the method {LGCD(adapter=str(output))}")
    else:
        print(f"Checked the adapter that was already in {output}. --overwrite extracts it again.")
    if result.forgetting:
        print()
        show_forgetting(result.forgetting, base)


def _show_kept(result: "Extraction") -> None:
    Console().print(_shares_by_layer(result.kept_by_matrix))
    if result.kept is None:
        return
    rank, scope = result.record.rank, result.record.scope
    print(f"Rank {rank} kept {result.kept:.1%} of the squared difference in the {scope} matrices.")
    if result.kept < 0.5 and not result.check:
        print("Most of the difference is lost, so LGCD may restore little. --check TEXT measures that.")


def _show_check(check: "DivergenceCheck", text: str) -> None:
    divergences = {
        "The fine-tune": check.before,
        "With the adapter": check.after,
        "With it before calibration": check.uncalibrated,
        "With this scope at full rank": check.scope_restored,
        "With scope all at full rank": check.all_restored,
    }
    rows = [
        [name, f"{nats:.4f}", f"{check.share(nats):z.0%}"]
        for name, nats in divergences.items()
        if nats is not None
    ]
    show_table(
        f"KL from the base, on {check.tokens} tokens of {text}", ["", "nats a token", "removed"], rows, 1
    )
    margin = "" if check.margin is None else f" (give or take {100 * check.margin:.0f} points)"
    print(f"The adapter removes {check.removed:z.0%} of the divergence{margin}.", *check.advice, sep="\n")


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
