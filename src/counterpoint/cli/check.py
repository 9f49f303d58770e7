"""`counterpoint check`: says which sentences of given answers the documents support."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from counterpoint.cli import flags
from counterpoint.cli.citations import check_lines
from counterpoint.cli.reading import read_context
from counterpoint.cli.run import show_summary
from counterpoint.datasets.answers import answers_source
from counterpoint.datasets.source import Reading
from counterpoint.errors import InputError, warn
from counterpoint.options import read_options

one_flag, many_flag = flags.panel("One answer"), flags.panel("A file of answers")


@flags.with_groups
def check(
    model: flags.Model,
    file: Annotated[
        str | None,
        typer.Argument(help="Rows with an answer and its documents, in any format that `run` reads."),
    ] = None,
    answer: Annotated[str | None, one_flag("The text to check.")] = None,
    question: Annotated[str | None, one_flag("What it answers.")] = None,
    context: Annotated[list[str] | None, one_flag("A document. Repeatable.")] = None,
    context_file: Annotated[
        list[Path] | None, one_flag("A file or a folder of documents. Repeatable.")
    ] = None,
    retrieve: Annotated[
        int | None, flags.check_flag("Read only this many passages: those that best fit.")
    ] = None,
    as_json: Annotated[bool, one_flag("Print the whole result as JSON.", "--json")] = False,
    output: Annotated[Path | None, many_flag("The JSON Lines file to write, or to resume.")] = None,
    limit: Annotated[int | None, many_flag("Stop after this many rows.", min=1)] = None,
    retry_errors: Annotated[bool, many_flag("Check the failed rows again.", "--retry-errors")] = False,
    overwrite: Annotated[bool, many_flag("Discard an earlier output.", "--overwrite")] = False,
    *,
    checkers: flags.Checkers,
    files: flags.Files,
    loading: flags.BatchLoading,
) -> None:
    """Say which sentences of an answer, or of a file of answers, the documents support."""
    options: dict[str, Any] = checkers.given() | ({} if retrieve is None else {"retrieve": retrieve})
    read_options(options)
    if file is not None:
        if answer is not None or question or context or context_file or as_json:
            raise InputError("--answer, --question, --context and --json are for one answer, not for a file.")
        if output is None:
            raise InputError("A file of answers needs --output, such as checked.jsonl.")
        source = answers_source(file, Reading(**files.given()))

        from counterpoint.batch.run import CheckRun, run_file

        run = CheckRun(source, output.expanduser(), model, loading.given(), options | {"check": True}, limit)
        show_summary(run_file(run, retry_errors=retry_errors, overwrite=overwrite), output)
        return

    if answer is None or not (context or context_file):
        raise InputError("Give a file of answers, or else --answer with --context or --context-file.")
    if output or limit or retry_errors or overwrite or files.given().keys() - {"encoding"}:
        raise InputError("--output and the flags on rows are for a file of answers. For one, use --json.")
    documents = read_context(context, context_file, files.encoding or Reading.encoding)

    from counterpoint.llm import LLM

    found = LLM(model, **loading.given()).check(answer, context=documents, question=question, **options)
    if as_json:
        print(json.dumps(found.to_dict(), ensure_ascii=False))
        return
    print(*check_lines(found), sep="\n")
    for note in found.notes:
        warn(note)
