"""`counterpoint probe`: fits a probe, with which `check` reads one model's hidden states."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from counterpoint.cli import flags
from counterpoint.cli.tables import show_table
from counterpoint.datasets.answers import answers_source, labelled_answer
from counterpoint.datasets.rows import Row
from counterpoint.datasets.source import Reading
from counterpoint.errors import InputError, warn
from counterpoint.prompts.context import RequestContext
from counterpoint.request import LabelledAnswer


@flags.with_groups
def probe(
    file: Annotated[str, typer.Argument(help="Rows as for `check`, with labels, or else rows of documents.")],
    model: flags.Model,
    output: Annotated[Path, typer.Option(help="The folder to write probe.json into.")],
    limit: Annotated[
        int | None, typer.Option(min=1, help="Learn from this many answers. With no labels, 200 by default.")
    ] = None,
    *,
    files: flags.Files,
    loading: flags.BatchLoading,
) -> None:
    """Fit a probe that makes `check` more accurate on this model."""
    source = answers_source(file, Reading(**files.given()), needs_answers=False)
    rows = list(source.checked())
    answers = _labelled_answers(rows)[:limit]
    made_up = not answers

    from counterpoint.checking.corruption import DEFAULT_COUNT, made_up_answers
    from counterpoint.llm import LLM

    if made_up:
        # A column named `text` is a document, unless it has been taken for the answer.
        has_answers = "text" in source.reading.columns
        documents = [
            RequestContext(row.request()).documents or ([] if has_answers else [row.text or ""])
            for row in rows
        ]
        answers = made_up_answers(documents, limit or DEFAULT_COUNT)
        print(
            f"{file} has no labels, so {len(answers)} answers were made up from its documents.",
            file=sys.stderr,
        )
    report = LLM(model, **loading.given()).fit_probe(answers, output, made_up=made_up)

    kind = "made-up sentences" if made_up else "sentences"
    areas = {
        "Word overlap": report.word_overlap,
        "check": report.without_probe,
        "check --probe": report.with_probe,
    }
    title = f"{report.sentences} {kind}, of which {report.unsupported} are unsupported"
    show_table(
        title,
        ["Judged by", "AUROC, on unseen documents"],
        [[name, f"{area:.3f}"] for name, area in areas.items()],
        1,
    )
    if made_up:
        warn("Made-up faults are easy to find. Expect little gain on real answers until you label some.")
    elif report.with_probe <= report.without_probe:
        warn("On these rows the probe did no better than checking without it. Give it more labelled answers.")
    print(f"Use it with --probe {output}", file=sys.stderr)


def _labelled_answers(rows: list[Row]) -> list[LabelledAnswer]:
    """Every row's answer with its labels, or none if no row has a label. One bad row refuses the file."""
    if error := next((row.error for row in rows if row.error), None):
        raise InputError(error)
    labelled = [labelled_answer(row) for row in rows]
    answers = [answer for answer in labelled if answer]
    if answers and len(answers) < len(rows):
        raise InputError(
            f"{rows[labelled.index(None)].place} has no label, and other rows have. Give it unsupported or "
            "supported. If nothing in it is unsupported, write []."
        )
    return answers
