"""`counterpoint build`: makes test data from the user's questions, or from the papers' sources."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

from counterpoint.cli import flags
from counterpoint.datasets.columns import OPTION_FIELDS
from counterpoint.datasets.rows import Row
from counterpoint.datasets.source import Reading, Source
from counterpoint.errors import needing_extra
from counterpoint.evaluation.builders.rows import Built, read_questions, write_built

build = typer.Typer(no_args_is_help=True, help="Make test data: from your own questions, or the papers'.")

File = Annotated[str, typer.Argument(help="Questions, in any format that `run` reads.")]
Output = Annotated[Path, typer.Option(help="The JSON Lines file to write.")]


@build.command()
@flags.with_groups
def retrieve(
    file: File,
    corpus: Annotated[str, typer.Option(help="Rows with a text column, or a folder of documents.")],
    output: Output,
    passages: Annotated[int, typer.Option(min=1, help="How many to attach to each question.")] = 1,
    passage_words: Annotated[int, typer.Option(min=1, help="Split documents into this many words.")] = 200,
    corpus_column: Annotated[
        str | None, typer.Option(help="The corpus's column of text, if not text.")
    ] = None,
    corpus_encoding: Annotated[str, typer.Option(help="The encoding of the corpus.")] = "utf-8",
    *,
    files: flags.Files,
) -> None:
    """Attach contexts from a corpus, by BM25."""
    with needing_extra("eval", "build"):
        from counterpoint.evaluation.builders import retrieval

    found = retrieval.read_corpus(corpus, corpus_column, corpus_encoding, passage_words)
    _build(file, files, output, lambda rows: retrieval.retrieve(rows, found, passages))


@build.command()
@flags.with_groups
def swap(
    file: File,
    output: Output,
    kind_column: Annotated[str | None, typer.Option(help="A column that gives each answer's kind.")] = None,
    seed: Annotated[int, typer.Option(help="Decides which answers are drawn.")] = 0,
    *,
    files: flags.Files,
) -> None:
    """Swap the answer in each context for another of its kind, so that it conflicts with memory."""
    with needing_extra("eval", "build"):
        from counterpoint.evaluation.builders import swaps

    _build(file, files, output, lambda rows: swaps.swap(rows, seed, kind_column))


@build.command()
@flags.with_groups
def agree(
    file: File, model: flags.Model, output: Output, *, files: flags.Files, loading: flags.BatchLoading
) -> None:
    """Swap the answer in each context for the model's own, so that it agrees with memory."""
    with needing_extra("eval", "build"):
        from counterpoint.evaluation.builders import swaps
    from counterpoint.llm import LLM

    _build(file, files, output, lambda rows: swaps.agree(rows, LLM(model, **loading.given())))


@build.command()
@flags.with_groups
def irrelevant(
    file: File,
    output: Output,
    seed: Annotated[int, typer.Option(help="Decides which contexts are drawn.")] = 0,
    *,
    files: flags.Files,
) -> None:
    """Give each question another row's context, as when retrieval fails."""
    with needing_extra("eval", "build"):
        from counterpoint.evaluation.builders import swaps

    _build(file, files, output, lambda rows: swaps.irrelevant(rows, seed))


@build.command()
def papers(
    output: Annotated[Path, typer.Option(help="The folder to fill. Files that it has already are kept.")],
    names: Annotated[list[str] | None, typer.Argument(help="The sets to build. By default all.")] = None,
    mirror: Annotated[
        Path | None, typer.Option(help="Read copies of the hub's data sets, in folders named OWNER/NAME.")
    ] = None,
) -> None:
    """Build the papers' data sets from public ones on the Hugging Face hub."""
    with needing_extra("eval", "build"):
        from counterpoint.evaluation.builders.papers import build_papers

    build_papers(names or [], output.expanduser(), mirror and mirror.expanduser())


def _build(file: str, files: flags.Files, output: Path, make: Callable[[list[Row]], Iterable[Built]]) -> None:
    source = Source(file, Reading(**files.given()).leaving_unread(OPTION_FIELDS))
    count = write_built(make(read_questions(source, output)), source, output)
    print(f"Wrote {count} rows to {output}.", file=sys.stderr)
