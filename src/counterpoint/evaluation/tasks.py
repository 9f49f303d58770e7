"""A data set's task, and what each system is asked for each of its rows."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from counterpoint.batch.identity import digest
from counterpoint.datasets.columns import OPTION_FIELDS
from counterpoint.datasets.rows import Row
from counterpoint.datasets.source import Source
from counterpoint.errors import InputError, warn
from counterpoint.evaluation.choices import Pool, choice_query, pick_examples, with_right_choices
from counterpoint.evaluation.config import DataSettings, Prompting, System, TaskName
from counterpoint.evaluation.runs import Dataset
from counterpoint.methods import parse_method
from counterpoint.planning.planner import check_request, check_scores
from counterpoint.prompts.templates import find_template
from counterpoint.request import Query, Request

MAX_TOKENS: dict[str, int] = {"qa": 32, "summary": 100, "open": 256, "long": 2048}
DEFAULT_SHOTS = 5
SCORING_OPTIONS = ("truncate", "chat_template_kwargs")


@dataclass(frozen=True)
class WholeText:
    """Text to score from its start, in as many windows as it needs."""

    text: str


Ask = Request | Query | WholeText


@dataclass(frozen=True)
class Task:
    dataset: Dataset
    settings: DataSettings
    examples: Pool

    def asks(self, system: System) -> list[Ask | str]:
        """For each row, what to ask, or why it cannot be asked."""
        own = {name: getattr(system, name) for name in Prompting.model_fields}
        prompting = self.settings.model_copy(
            update={key: value for key, value in own.items() if value is not None}
        )
        method = parse_method(system.method)
        if self.dataset.task not in MAX_TOKENS:
            check_scores(method)
        asks: list[Ask | str] = []
        for row in self.dataset.rows:
            try:
                ask = row.error or self._ask(row, system, prompting)
                if not isinstance(ask, str):
                    request = ask.request if isinstance(ask, Query) else ask
                    check_request(
                        replace(
                            request if isinstance(request, Request) else Request(prompt=""), method=method
                        )
                    )
                asks.append(ask)
            except InputError as error:
                asks.append(f"{row.place}: {error}")
        if all(isinstance(ask, str) for ask in asks):
            raise InputError(f"The system {system.name} can run no row of {self.dataset.name}. {asks[0]}")
        return asks

    def _ask(self, row: Row, system: System, prompting: DataSettings) -> Ask:
        task = self.dataset.task
        options = {name: value for name, value in system.options.items() if name in SCORING_OPTIONS}
        if task == "choice":
            shots = (
                (DEFAULT_SHOTS if self.examples.rows else 0) if prompting.shots is None else prompting.shots
            )
            query = choice_query(
                row, pick_examples(row, self.examples, shots), prompting, prompting.by_letter
            )
            return replace(query, request=replace(query.request, **options))
        if task == "likelihood":
            return _likelihood(row, prompting, options)

        options = {"max_tokens": MAX_TOKENS[task], **system.options}
        if options.get("temperature"):
            # One seed for all would give every row the same noise.
            options["seed"] = int(digest([options.get("seed", 0), str(row.id)]), 16)
        if task == "qa" and not (row.answers or row.reference):
            raise InputError("it has no answer to compare with.")
        request = _worded(row, task, prompting, options)
        return request.without_context() if prompting.no_context else request


def _worded(row: Row, task: str, prompting: Prompting, options: dict[str, Any]) -> Request:
    if row.prompt or row.messages:
        if prompting.template:
            raise InputError("it has a prompt or messages, so a template cannot apply. Leave out --template.")
        return row.request(**options)
    topic = row.topic or prompting.topic
    name = prompting.template or (("summary-topic" if topic else "summary") if task == "summary" else None)
    template = find_template(name)
    question = row.question
    if question and task == "qa":
        question += f" (unit: {row.unit})" if row.unit else ""
        question += f"\nOptions: {'; '.join(row.choices)}" if row.choices else ""
    return row.request(
        question=question if template.uses("question") or task != "summary" else None,
        context=row.context or (row.text if task == "summary" else None),
        template=name,
        topic=topic if template.uses("topic") else None,
        chat=prompting.chat,
        **options,
    )


def given_text(row: Row) -> str:
    return row.text or row.reference or ""


def _likelihood(row: Row, prompting: Prompting, options: dict[str, Any]) -> Ask:
    if not (text := given_text(row)):
        raise InputError("it has no text to score.")
    if row.prompt or row.messages or row.question or (row.context and not prompting.no_context):
        request = _worded(row, "long" if row.question else "summary", prompting, options)
    else:
        return WholeText(text)
    return Query(request.without_context() if prompting.no_context else request, [text])


def load_task(settings: DataSettings) -> Task:
    # The systems set the options, so a column that shares an option's name is the user's own.
    reading = replace(settings.reading, columns=dict.fromkeys(OPTION_FIELDS, "") | settings.columns)
    source = Source(settings.path, reading)
    stop = settings.limit and settings.skip + settings.limit
    # By id, so that every run, and every translation of a set, has the same order.
    ordered = (
        sorted(source.checked(), key=lambda row: digest(str(row.id)))
        if settings.shuffle
        else source.checked()
    )
    # Multiple choice needs every row, to tell how the file writes its answers.
    rows = [row for index, row in enumerate(ordered) if not stop or index < stop or row.choices]
    if all(row.error for row in rows):
        raise InputError(f"No row within the limit can run. {rows[0].error}")
    task = settings.task or Counter(_task_of(row) for row in rows if not row.error).most_common(1)[0][0]
    examples: list[Row] = []
    if task == "choice":
        rows = with_right_choices(rows, settings.answer_is)
        if settings.examples:
            pool = list(Source(settings.examples, reading).checked())
            examples = [row for row in with_right_choices(pool, settings.answer_is) if not row.error]
    elif settings.examples or settings.by_letter:
        raise InputError(f"--examples and --by-letter are for multiple choice, and {source.name} is {task}.")
    if settings.shots and not examples:
        raise InputError("--shots needs a file of solved questions. Give it as --examples.")
    if not (rows := list(islice(rows, settings.skip, stop))):
        raise InputError(f"{source.name} has no rows after the first {settings.skip}. Lower --skip.")
    if settings.text_chars:
        if task != "likelihood":
            raise InputError(f"--text-chars is for likelihood, and {source.name} is {task}.")
        rows = [replace(row, text=given_text(row)[: settings.text_chars]) for row in rows]
    if task == "qa":
        _warn_of_joined_answers(rows, settings)
        _warn_of_labels(rows)
    name = settings.name or source.stem
    print(f"{name}: {len(rows)} rows, task {task}, with {source.describe_columns()}", file=sys.stderr)
    return Task(Dataset(name, task, rows), settings, Pool(examples))


def _task_of(row: Row) -> TaskName:
    if row.choices and (row.answer is not None or not row.answers):
        return "choice"
    if row.answers:
        return "qa"
    if row.question or row.messages or row.contrast_prompt is not None:
        return "long"
    if row.prompt:
        return "open"
    return "summary" if row.context or row.reference else "likelihood"


def _warn_of_labels(rows: Sequence[Row]) -> None:
    listing = [row for row in rows if row.choices and row.answers]
    if listing and not any(set(row.answers) & set(row.choices) for row in listing):
        warn(
            f"{listing[0].place}: the answer {listing[0].answers[0]!r} is compared as text, and is none of "
            "the choices. If it is the right one's letter or number, pass --task choice."
        )


def _warn_of_joined_answers(rows: Sequence[Row], settings: DataSettings) -> None:
    def joined(row: Row) -> bool:
        listed = any(isinstance(value, list) for value in row.cells.values())
        return len(row.answers) == 1 and not listed and any(mark in row.answers[0] for mark in ";\n")

    if settings.list_separator == "|" and (row := next(filter(joined, rows), None)):
        warn(
            f"{row.place}: {row.answers[0]!r} is read as one answer. If it lists several, put | between "
            "them, or pass --list-separator."
        )
