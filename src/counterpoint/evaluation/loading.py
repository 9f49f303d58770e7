"""Reads a data set's rows, and tells its task from their columns."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from counterpoint.batch.identity import digest
from counterpoint.datasets.columns import OPTION_FIELDS
from counterpoint.datasets.rows import Row
from counterpoint.datasets.source import CSV_SUFFIXES, XLSX_SUFFIXES, Reading, Source
from counterpoint.datasets.values import tidy
from counterpoint.errors import InputError
from counterpoint.evaluation.choices import ExamplePool, names_a_choice, with_right_choices
from counterpoint.evaluation.config import DataSettings, TaskName
from counterpoint.evaluation.runs import Dataset
from counterpoint.evaluation.tasks import Task, given_text

_DESCRIPTIONS = {
    "qa": "a short answer",
    "choice": "multiple choice",
    "long": "a question with a long reference or none",
    "open": "a prompt to continue",
    "summary": "a document to summarise",
    "likelihood": "a text to score",
}


def load_task(settings: DataSettings, *, released_defaults: bool = False) -> Task:
    """Reads the rows that `settings` select. Raises for a file whose task or answers are ambiguous.

    With `released_defaults`, as in format 1, an empty list of answers does not mark the task, and neither
    an unused long column nor answers that may be a list are refused.
    """
    # The systems set the options, so a column that shares an option's name is the user's own.
    reading = settings.reading.leaving_unread(OPTION_FIELDS)
    source = Source(settings.path, reading)
    rows = source.checked()
    if settings.shuffle:
        # By id, so that every run, and every translation of a set, has the same order.
        rows = iter(sorted(rows, key=lambda row: digest(str(row.id))))
    stop = settings.limit and settings.skip + settings.limit
    # Multiple choice needs every row, to tell how the file writes its answers.
    read = [row for index, row in enumerate(rows) if not stop or index < stop or row.choices]
    if all(row.error for row in read):
        raise InputError(f"No row within the limit can run. {read[0].error}")
    if not (settings.no_context or released_defaults):
        source.check_context_was_found([] if settings.task in ("summary", "likelihood") else ["text"])
    if "answer" not in reading.columns:
        read = _without_outputs_as_gold(read)

    usable = [replace(row, unanswerable=False) if released_defaults else row for row in read if not row.error]
    task = settings.task or _shared_task(usable)
    if task == "choice":
        read = with_right_choices(read, settings.answer_is)
    elif settings.examples or settings.by_letter:
        raise InputError(f"--examples and --by-letter are for multiple choice, and {source.name} is {task}.")
    chosen = read[settings.skip : stop]
    if not chosen:
        raise InputError(f"{source.name} has no rows after the first {settings.skip}. Lower --skip.")
    if settings.text_chars:
        if task != "likelihood":
            raise InputError(f"--text-chars is for likelihood, and {source.name} is {task}.")
        chosen = [replace(row, text=given_text(row)[: settings.text_chars]) for row in chosen]
    is_spreadsheet = source.path.suffix.lower() in (*CSV_SUFFIXES, *XLSX_SUFFIXES)
    if task == "qa" and is_spreadsheet and settings.list_separator is None and not released_defaults:
        _refuse_unsplit_answers(read)

    dataset = Dataset(settings.name or source.stem, task, chosen, settings.prompting())
    print(
        f"{dataset.name}: {len(chosen)} rows, task {task}, with {source.describe_columns()}", file=sys.stderr
    )
    return Task(dataset, settings, ExamplePool(_examples(settings, reading)))


def _examples(settings: DataSettings, reading: Reading) -> list[Row]:
    rows: list[Row] = []
    if settings.examples:
        reading = replace(reading, encoding=settings.examples_encoding, encoding_flag="--examples-encoding")
        rows = with_right_choices(list(Source(settings.examples, reading).checked()), settings.answer_is)
    solved = [row for row in rows if not row.error]
    if settings.shots and not solved:
        raise InputError("--shots needs a file of solved questions. Give it as --examples.")
    return solved


def _without_outputs_as_gold(rows: list[Row]) -> list[Row]:
    """Where one row has a system's `answer` beside its gold `reference`, fail each row that has only that."""
    outputs = [row for row in rows if row.reference and row.label("answer") not in (None, "", *row.answers)]
    if not any(row.answers == (tidy(row.reference or ""),) for row in outputs):
        return rows
    problem = (
        "it has no reference, and in other rows answer is a system's output. If answer is the gold, pass "
        "--column answer=answer."
    )
    return [
        replace(row, error=f"{row.place}: {problem}")
        if not row.reference and row.answers == (row.label("answer"),)
        else row
        for row in rows
    ]


def _task_of(row: Row) -> TaskName:
    is_graded = row.answers or (row.unanswerable and (row.question or row.messages or row.prompt))
    if row.choices and (row.answer is not None or not is_graded):
        return "choice"
    if is_graded:
        return "qa"
    if row.question or row.messages or row.contrast_prompt is not None:
        return "long"
    if row.prompt:
        return "open"
    return "summary" if row.context or row.reference else "likelihood"


def _shared_task(rows: Sequence[Row]) -> TaskName:
    """The task of most rows. A row that only lacks a part fails alone, and one of another task is refused."""
    if all(names_a_choice(row) and row.answers[0] not in row.choices for row in rows):
        return "choice"
    task = Counter(map(_task_of, rows)).most_common(1)[0][0]
    if task in ("choice", "likelihood"):
        return task
    for row in rows:
        other = _task_of(row)
        has_gold = other == "qa" or row.answers or row.reference
        # Written answers can be scored against the text of the right choice.
        fits = other == task or (task == "qa" and row.answers and row.answers[0] in row.choices)
        if not fits and (has_gold or (task == "summary" and other != "likelihood")):
            usual = next(usual for usual in rows if _task_of(usual) == task)
            raise InputError(
                f"{row.place} is {_DESCRIPTIONS[other]}, but {usual.place} is {_DESCRIPTIONS[task]}, and the "
                "two are not scored alike. Put each kind in its own file, or treat all as one with "
                f"--task {task} or --task {other}."
            )
    return task


def _refuse_unsplit_answers(rows: Sequence[Row]) -> None:
    """A column of `answers` that has semicolons or line breaks, and never a |, may be a list or may not."""
    if any(len(row.answers) > 1 for row in rows):
        return
    for row in rows:
        is_plural = row.answers and row.answer is None and row.answers[0] != row.reference
        if is_plural and any(mark in row.answers[0] for mark in ";\n") and _is_a_whole_cell(row):
            raise InputError(
                f"{row.place}: {row.answers[0]!r:.80} could be one answer or several. If several, name what "
                "parts them, as in --list-separator ';'. If one, pass --list-separator '|'."
            )


def _is_a_whole_cell(row: Row) -> bool:
    """Whether the row's answer was written bare, and not inside a list."""
    return any(row.answers[0].split() == str(cell).split() for cell in row.cells.values())
