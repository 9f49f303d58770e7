"""`counterpoint run`: answers a file of requests."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterpoint.cli import flags
from counterpoint.datasets.source import Reading, Source

if TYPE_CHECKING:
    from counterpoint.batch.run import RunSummary


@flags.with_groups
def run(
    file: Annotated[str, typer.Argument(help="JSON Lines, JSON, CSV, TSV, Parquet, xlsx or a hub data set.")],
    model: flags.Model,
    output: Annotated[Path, typer.Option(help="The JSON Lines file to write, or to resume.")],
    method: flags.MethodSpec = None,
    method_files: flags.MethodFiles = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Stop after this many rows.")] = None,
    retry_errors: Annotated[bool, typer.Option("--retry-errors", help="Run the failed rows again.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Discard an earlier output.")] = False,
    trace: Annotated[
        bool, typer.Option("--trace", help="Record how the method acted at each token.")
    ] = False,
    logprobs: Annotated[
        int | None, typer.Option(help="Record log-probabilities, with this many rivals.")
    ] = None,
    *,
    files: flags.Files,
    wording: flags.Wording,
    decoding: flags.Decoding,
    citing: flags.Citing,
    checking: flags.Checking,
    checkers: flags.Checkers,
    loading: flags.BatchLoading,
    ray: flags.Ray,
) -> None:
    """Answer a file of requests. Run again, it resumes."""
    source = Source(file, Reading(**files.given()))
    defaults = {"method": method, "trace": trace, "logprobs": logprobs, **wording.given(), **decoding.given()}
    defaults |= citing.given() | checking.given() | checkers.given()

    from counterpoint.batch.run import Run, run_file
    from counterpoint.methods import load_methods

    for path in method_files or []:
        load_methods(path)
    job = Run(source, output.expanduser(), model, loading.given(), defaults, limit, ray.cluster())
    show_summary(run_file(job, retry_errors=retry_errors, overwrite=overwrite), output)


def show_summary(summary: "RunSummary", output: Path) -> None:
    """Says what an output holds, and exits with status 1 if any of its rows failed."""
    kept = f", {summary.kept} of them from an earlier run" if summary.kept else ""
    print(f"{output} has {summary.rows} rows{kept}.", file=sys.stderr)
    if summary.failed:
        print(f"Error: {summary.failed} rows failed. The first: {summary.first_error}", file=sys.stderr)
        raise typer.Exit(1)
